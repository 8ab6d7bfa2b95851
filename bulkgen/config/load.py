"""Builds a `JobConfig` from a job file and from options, which take precedence over the file."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.config.documents import (
    default_journal_path,
    parse_options,
    parse_settings,
    parse_step_options,
    read_job_file,
    read_toml,
    resolve_job_path,
)
from bulkgen.config.inheritance import apply_options, inherit_defaults
from bulkgen.config.invocation import record_invocation
from bulkgen.config.settings import MAX_COMBINATIONS, EarlierStep, JobConfig, StepConfig
from bulkgen.config.steps import (
    STEP_KEYS,
    KeywordSteps,
    check_defaults,
    check_step_options,
    check_steps_together,
    name_step_in_errors,
    path_for_step,
    select_options,
    split_keyword_steps,
)
from bulkgen.config.tables import split_prices, split_routes
from bulkgen.config.variables import require_expanded
from bulkgen.errors import JobError, option_name
from bulkgen.io.globs import WILDCARD, split_glob
from bulkgen.io.sources import IN_MEMORY_NAME, is_rereadable
from bulkgen.io.storage import is_remote
from bulkgen.records import Json


class _Target(NamedTuple):
    """A job file or an input, as the caller named it."""

    name: str
    # Relative paths in the name and in the options start from here.
    working_folder: Path

    @property
    def path(self) -> str:
        return resolve_job_path(self.name, self.working_folder)

    @property
    def job_folder(self) -> Path:
        return Path(self.path).parent if is_job_file(self.path) else self.working_folder


def load_config(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Load the job that `target` names, which is either a job file or an input, and apply `options` to it.

    `options` holds keys and limits under their flat names, and may also hold `max_tokens`, tables, `steps` and `step`.
    An option whose value is None is unset. Relative paths in `target` and `options` start from `folder`.
    """
    job = _Target(target, folder)
    options = {name: value for name, value in options.items() if value is not None}
    settings = read_job_file(Path(job.path)) if is_job_file(job.path) else {"input": job.path}
    if "steps" in settings or "steps" in options:
        return _load_steps(job, settings, options)
    check_step_options(options, [])
    config = _build_config(job, settings, options)
    _check_conflicts(config)
    return config


def load_paths(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Load only the paths of the outputs and the journals, which works even if the rest of the job is invalid."""
    job = _Target(target, folder)
    document = read_toml(Path(job.path)) if is_job_file(target) else {}
    settings = _parse_paths(document, job.job_folder) | _parse_paths(options, folder)
    output = settings.get("output") or _default_output(job.path)
    journal = settings.get("journal") or default_journal_path(output, job.job_folder)

    tables = options.get("steps") or document.get("steps")
    if isinstance(tables, KeywordSteps):
        tables = tables.tables
    steps = {}
    for name, table in tables.items() if isinstance(tables, Mapping) else ():
        if isinstance(table, Mapping):
            with suppress(JobError):
                own = _parse_paths(table, folder if options.get("steps") else job.job_folder)
                steps[name] = JobConfig.from_settings(**_locate_step(job, name, own, output, settings.get("journal")))
    return replace(JobConfig.from_settings(output=output, journal=journal), steps=steps)


def is_job_file(target: str) -> bool:
    return target.lower().endswith(".toml")


def _build_config(job: _Target, file_settings: Json, options: Mapping[str, Any], **files: str) -> JobConfig:
    """Apply the options to the settings of a job or a step. `files` has a step's output and journal."""
    overrides = parse_options(options, job.working_folder)
    flag_params = overrides.pop("params", {})
    if "model" in overrides:
        flag_params["model"] = overrides.pop("model")
    settings = apply_options(file_settings, {**overrides, **files})
    settings |= split_prices(settings["prices"]) | {"flag_params": flag_params, "folder": str(job.job_folder)}
    settings |= split_routes(settings)
    settings["redoes_undone"] = overrides.get("on_change") == "redo"
    if "input" not in settings:
        raise JobError(f'{job.path} names no input. Add a line such as: input = "products.parquet"')
    require_expanded(settings.get("output"), settings.get("journal"))
    settings["output"] = settings.get("output") or _default_output(job.path)
    settings.setdefault("journal", default_journal_path(settings["output"], job.job_folder))
    if "rows" in settings:
        options = {**options, "input": IN_MEMORY_NAME}
    invocation = record_invocation(job.name, options, job.working_folder)
    return JobConfig(invocation=invocation).with_settings(**settings)


def _load_steps(job: _Target, file_settings: Json, options: Json) -> JobConfig:
    """Load a job with steps, and an ordinary config for each step."""
    defaults = dict(file_settings)
    steps = defaults.pop("steps", {})
    if "steps" in options:
        if not isinstance(options["steps"], KeywordSteps):
            options = split_keyword_steps(options)
        steps = parse_step_options(options["steps"].tables, job.working_folder)
        defaults = apply_options(defaults, parse_options(options["steps"].defaults, job.working_folder))
    check_defaults(defaults, list(steps), is_file="steps" not in options)
    check_step_options(options, list(steps))
    whole = _build_config(job, defaults, {name: value for name, value in options.items() if name not in STEP_KEYS})
    journal = whole.files.journal if "journal" in defaults or "journal" in options else None

    configs: dict[str, JobConfig] = {}
    earlier: tuple[EarlierStep, ...] = ()
    for name, settings in inherit_defaults(defaults, steps).items():
        files = _locate_step(job, name, steps[name], whole.files.output, journal)
        with name_step_in_errors(name):
            config = _build_config(job, settings, select_options(options, name, settings), **files)
            _check_conflicts(config)
        configs[name] = replace(config, step=StepConfig(name, earlier, tuple(steps)[len(earlier) + 1 :]))
        earlier += (EarlierStep(name, config.files.output, config.reading.dimensions, config.validation.schema),)
    check_steps_together(whole, configs)

    connections = (whole.connection, *(config.connection for config in configs.values()))
    configs = {name: config.with_settings(step_connections=connections) for name, config in configs.items()}
    return replace(whole.with_settings(step_connections=connections), steps=configs, selected_step=options.get("step"))


def _locate_step(job: _Target, name: str, own: Json, job_output: str, job_journal: str | None) -> dict[str, str]:
    """Return a step's output and journal. `job_journal` is None unless the job sets it."""
    output = own.get("output") or path_for_step(job_output, name)
    journal = path_for_step(job_journal, name) if job_journal else default_journal_path(output, job.job_folder)
    return {"output": output, "journal": own.get("journal", journal)}


def _parse_paths(values: Mapping[str, Any], folder: Path) -> Json:
    paths = parse_settings({key: values[key] for key in ("output", "journal") if values.get(key) is not None}, folder)
    require_expanded(paths)
    return paths


def _default_output(target: str) -> str:
    is_glob = WILDCARD.search(target) if is_remote(target) else split_glob(Path(target))
    if is_glob or not is_rereadable(target):
        example = option_name("output", "answers.parquet")
        raise JobError(f"{target} gives no name for the output. Set output, as in {example}.")
    uncompressed = re.sub(r"(?i)\.(gz|bz2|zst)$", "", target.rstrip("/"))
    return os.path.splitext(uncompressed)[0] + ".out.parquet"  # noqa: PTH122  (pathlib would mangle a URL)


def _check_conflicts(config: JobConfig) -> None:
    """Reject settings that are valid separately but not together."""
    reading = config.reading
    if config.cluster.workers and not config.cluster.ray:
        raise JobError(
            f"workers is the number of Ray actors, and this job does not use Ray. Add {option_name('ray', 'auto')}, "
            f"or use {option_name('concurrency')} for requests in flight."
        )
    if reading.id and reading.group:
        raise JobError("A group's value is its id, so id and group do not go together. Remove id.")
    if reading.samples and "sample" in reading.each:
        raise JobError('samples and [each] both make the column "sample". Rename it in [each].')
    if duplicates := config.prompts.data.keys() & reading.dimensions.keys():
        raise JobError(f'"{min(duplicates)}" is both in [data] and in [each]. Rename one of them.')
    # A string is an expression, whose length is known only once a row is read.
    combinations = math.prod(len(values) for values in reading.dimensions.values() if not isinstance(values, str))
    if combinations > MAX_COMBINATIONS:
        raise JobError(
            f"[each] and samples make {combinations:,} rows from each input row. The limit is {MAX_COMBINATIONS:,}."
        )
