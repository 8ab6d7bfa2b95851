"""Plan the steps of a job in order without running them, each against the texts that the earlier ones will have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bulkgen.commands.plan import open_plan
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.steps import name_step_in_errors
from bulkgen.plan.earlier_steps import EarlierResults
from bulkgen.plan.forecast import ExpectedResults, StepForecast
from bulkgen.plan.planner import Plan
from bulkgen.plan.prepare import with_last_run_flags
from bulkgen.results import Projection
from bulkgen.state.journal import Journal
from bulkgen.text import format_count


class Lookahead:
    """Opens the plans of a job's steps. `scratch` is a temporary journal that holds their forecasts."""

    def __init__(self, sessions: StepSessions, input_path: Path, scratch: Journal) -> None:
        assert sessions.config
        self._sessions = sessions
        self._configs = sessions.config.steps
        self._input_path = input_path
        self._scratch = scratch
        self.paths = sessions.find_usable_outputs()
        names = list(sessions.steps)
        # These are the steps that the command covers, and those before them.
        self.names = names[: names.index(list(sessions.selected)[-1]) + 1]

    @contextmanager
    def open(self, name: str, earlier: EarlierResults, *, render_all: bool = False) -> Iterator[Plan]:
        """Plan a step. One that the command leaves out keeps the flags of its last run, as it does in a run."""
        session = self._sessions.steps[name]
        config = self._configs[name]
        is_selected = name in self._sessions.selected
        if not is_selected:
            config = with_last_run_flags(config, session.journal)
        with (
            name_step_in_errors(name),
            open_plan(
                session, config, render_all=render_all, warn=is_selected, input_path=self._input_path, earlier=earlier
            ) as plan,
        ):
            yield plan

    def add_forecast(self, name: str, plan: Plan, results: ExpectedResults) -> StepForecast:
        """Add what a step's plan will make of its rows to the results that the later steps are given."""
        session = self._sessions.steps[name]
        manifest = results.manifest(name)
        current_version = session.journal.state().output_versions.current
        forecast = StepForecast(
            plan,
            session.journal,
            self._scratch,
            next(reversed(results.forecasts.values()), None),
            session.context.interrupts.raise_if_interrupted,
            will_send=name in self._sessions.selected,
            has_current_output=manifest is not None and manifest.version == current_version,
        )
        results.forecasts[name] = forecast
        return forecast


def describe_placeholders(plan: Plan, results: ExpectedResults) -> list[str]:
    """Return a sentence for each earlier step whose missing texts the plan has estimated."""
    return [results.forecasts[name].placeholders.basis for name in plan.needed_steps if name in results.estimated_steps]


def describe_unknown_rows(plan: Plan, results: ExpectedResults) -> list[str]:
    """Return a sentence for each reason why a step's number of rows depends on answers that do not exist yet."""
    notes = plan.read_notes.estimates
    sentences = []
    if notes.guessed_lists:
        estimated = [results.forecasts[name] for name in plan.needed_steps if name in results.estimated_steps]
        guess = ", and ".join(dict.fromkeys(forecast.placeholders.list_basis for forecast in estimated))
        sentences.append(
            f"The number of rows is not known yet, because [each] takes {' and '.join(sorted(notes.guessed_lists))} "
            f"from answers that are still to come. This assumes {guess}."
        )
    if notes.unfiltered_rows:
        sentences.append(
            "The number of rows is not known yet, because where reads answers that are still to come. This assumes "
            f"that it keeps {format_count(notes.unfiltered_rows, 'such row')}, which is the most that it can."
        )
    if notes.unrendered_rows:
        sentences.append(
            f"The estimate leaves out {format_count(notes.unrendered_rows, 'row')} that cannot be rendered without "
            f"the real answers. With a placeholder, {notes.first_problem}."
        )
    return sentences


def add_sentences(projection: Projection, sentences: list[str]) -> Projection:
    return replace(projection, basis=" ".join([projection.basis, *sentences]))


def total_projections(steps: Mapping[str, Projection]) -> Projection:
    """Add up the steps' estimates. The cost and the time are unknown if they are for any step."""
    costs = [step.cost_usd for step in steps.values()]
    times = [step.seconds for step in steps.values()]
    bases = [f"Step {name}: {step.basis}" for name, step in steps.items() if step.to_send]
    return Projection(
        to_send=sum(step.to_send for step in steps.values()),
        requests=sum(step.requests for step in steps.values()),
        prompt_tokens=sum(step.prompt_tokens for step in steps.values()),
        completion_tokens=sum(step.completion_tokens for step in steps.values()),
        cost_usd=None if None in costs else sum(filter(None, costs), 0.0),
        seconds=None if None in times else sum(filter(None, times), 0.0),
        basis=" ".join(bases) or "There is nothing to send.",
    )
