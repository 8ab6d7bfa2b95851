"""Make the warnings and progress of a step say which step they come from."""

from copy import copy

from bulkgen.config.steps import name_step
from bulkgen.runtime import Observer, Progress, RunContext


def create_step_context(context: RunContext, name: str, names: list[str]) -> RunContext:
    """Return the context for one of these steps. It shares the command's interrupts, clock and deadline."""
    step_context = copy(context)
    step_context.observer = StepObserver(context.observer, name, names, context.input_warnings)
    return step_context


class StepObserver(Observer):
    """Passes a step's events on to the command's observer."""

    def __init__(self, observer: Observer, name: str, names: list[str], input_warnings: set[str]) -> None:
        self._observer = observer
        self._name = name
        self._position = f"step {names.index(name) + 1} of {len(names)}"
        # A run may plan a step twice, which would repeat its warnings.
        self._warnings: set[str] = set()
        self._input_warnings = input_warnings

    def info(self, message: str) -> None:
        self._observer.info(message)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self._observer.warn(name_step(self._name, message))

    def warn_of_input(self, message: str) -> None:
        if message not in self._input_warnings:
            self._input_warnings.add(message)
            self._observer.warn(message)

    def alert(self, message: str) -> None:
        self._observer.alert(name_step(self._name, message))

    def on_retry(self, message: str) -> None:
        self._observer.on_retry(name_step(self._name, message))

    def on_progress(self, progress: Progress) -> None:
        progress.step = f"{self._name}, {self._position}"
        self._observer.on_progress(progress)

    def on_migration(self, fraction_done: float) -> None:
        self._observer.on_migration(fraction_done)
