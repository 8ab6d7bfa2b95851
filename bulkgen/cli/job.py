"""The subclass of `Job` that the command line uses."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from bulkgen.api.job import Job
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.runtime import RunContext

if TYPE_CHECKING:
    from bulkgen.cli.console import Console

T = TypeVar("T")


class CliJob(Job):
    """A job that runs on the main thread, reports to the console, and keeps its paths as they were typed."""

    def __init__(self, console: "Console", target: str, flags: Mapping[str, Any]) -> None:
        # Click gives an empty tuple for a repeatable flag that is absent.
        super().__init__(target, **{name: value for name, value in flags.items() if value != ()})
        self._console = console
        # Whether to stop Arrow from importing NumPy and pandas, which wastes a third of a second and 50 MB. They are
        # still imported if the job runs Ray or the user's own code, or detects a language.
        self.avoid_numpy = True

    def _execute(self, command: Callable[[RunContext], T]) -> T:
        with self._console.open_context() as context:
            return command(context)

    def _load_config(self, options: Mapping[str, Any]) -> JobConfig:
        # `--param` and `--header` are parsed here, so that a mistake in them is recorded like any other in the job.
        keywords = dict(options)
        keywords["params"] = dict(map(_parse_param, keywords.pop("param", ()))) or None
        keywords["headers"] = dict(map(_parse_header, keywords.pop("header", ()))) or None
        config = super()._load_config(keywords)
        if self.avoid_numpy and not any(map(_may_need_numpy, config.steps.values() or [config])):
            # This has an effect only while Arrow has not been imported.
            sys.modules.setdefault("numpy", None)  # type: ignore[arg-type]
        return config

    def _working_folder(self) -> Path:
        return Path()


def _may_need_numpy(config: JobConfig) -> bool:
    runs_other_code = config.prompts.tools or config.validation.runs_user_code or config.cluster.ray
    return bool(runs_other_code) or _detects_language(config.validation.checks)


def _detects_language(checks: Mapping[str, Any]) -> bool:
    return any(
        _detects_language(setting) if isinstance(setting, Mapping) else key == "language"
        for key, setting in checks.items()
    )


def _parse_param(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is read as JSON if that is possible, and otherwise as text."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise JobError(f'--param takes KEY=VALUE, such as temperature=0.2, not "{text}".')
    try:
        return name, json.loads(value)
    except RecursionError:
        raise JobError(f"--param {name} is nested too deeply. Make it simpler.") from None
    except ValueError:
        return name, value


def _parse_header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise JobError("--header takes NAME=VALUE, such as X-Team=catalogue.")
    return name.strip(), value
