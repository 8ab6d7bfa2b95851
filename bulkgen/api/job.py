"""`Job`, which has a method for each command, and the functions `run`, `arun` and `compare`.

Each method checks its arguments, loads the job and calls one command through `commands/dispatch.py`. The commands are
imported only when they are called, because they are slow to load, and because the command line has to act between
loading a job and importing Arrow.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack

from bulkgen.api import background
from bulkgen.api.options import (
    CommonOptions,
    Duration,
    Options,
    PathName,
    Rows,
    Time,
    describe_options,
    format_option,
    merge_options,
    parse_choices,
    parse_count,
    parse_list,
    resolve_path,
    resolve_paths,
)
from bulkgen.commands.dispatch import Commands, choose_commands
from bulkgen.config import parsers
from bulkgen.config.load import is_job_file, load_config, load_paths
from bulkgen.config.notify import expand_webhook_url, load_webhook_urls
from bulkgen.config.settings import MAX_PACK, JobConfig
from bulkgen.errors import JobError, option_name, uses_flags
from bulkgen.io.sources import IN_MEMORY_NAME, STDIN, is_in_memory_data
from bulkgen.io.storage import is_remote
from bulkgen.records import STATUSES, Json
from bulkgen.results import (
    ApplyResult,
    Comparison,
    PlanResult,
    Preview,
    PruneResult,
    RowDetails,
    RunInfo,
    Status,
    Summary,
    UndoResult,
)
from bulkgen.runtime import RunContext

T = TypeVar("T")

MAX_PREVIEW_ROWS = 1000


class Job:
    """A job, with a method for each command of the command line.

    `target` is a job file, an input file, a list of dicts, or a table of pandas, Polars, DuckDB or pyarrow. It can also
    be an output file with no options, for the methods that need no input, such as `status` and `export`.

    Creating a job sends nothing and writes nothing. It fixes the folder that relative paths start from, and each call
    reads the job file and the input again. An option beats the job file's key of the same name, and an option that is
    given to a method holds for that call only.

    Methods raise `JobError` if the job or its input is wrong, `LockedError` if another run holds the output, and
    `BulkgenError` if the machine or the storage fails. Ctrl-C waits for the replies in flight and writes the output
    before it is raised. A second Ctrl-C stops waiting.

    In the types below, a PathName is a str or a path, Rows are a list of dicts or a table, and a Duration is a number
    of seconds or text such as "2h".

    Options
    -------
    """

    def __init__(self, target: PathName | Rows, **options: Unpack[Options]) -> None:
        self._options: dict[str, Any] = dict(options)
        if is_in_memory_data(target):
            self._target = IN_MEMORY_NAME
            self._options["input"] = target
        elif isinstance(target, str | os.PathLike):
            self._target = os.fspath(target)
        else:
            raise JobError(f"The target must be a path, a list of dicts or a table, and not {type(target).__name__}.")
        self._folder = self._working_folder()

    def __repr__(self) -> str:
        arguments = [] if self._target == IN_MEMORY_NAME else [repr(self._target)]
        arguments += [format_option(name, value) for name, value in self._options.items() if value is not None]
        return f"Job({', '.join(arguments)})"

    def plan(self, **options: Unpack[Options]) -> PlanResult:
        """Return what a run would send and cost. This needs no key, sends nothing and writes nothing."""
        merged = self._merge_options(options)
        return self._execute(lambda context: choose_commands(self._load_config(merged), context).plan())

    def preview(self, n: int = 3, **options: Unpack[Options]) -> Preview:
        """Answer `n` rows that are spread over the input, and project the cost of the rest.

        The output stays as it is, and a later run reuses the answers.
        """
        count = parse_count("n", n, MAX_PREVIEW_ROWS)
        merged = self._merge_options(options)
        return self._execute(lambda context: choose_commands(self._load_config(merged), context).preview(count))

    def run(self, **options: Unpack[Options]) -> Summary:
        """Send the requests that have no answer yet, and write the output. This also resumes a run that stopped."""
        return self._execute(partial(self._run_and_notify, self._merge_options(options)))

    async def arun(self, **options: Unpack[Options]) -> Summary:
        """Do what `run` does, in async code. Cancelling the task stops the run as Ctrl-C would."""
        return await background.execute_async(partial(self._run_and_notify, self._merge_options(options)))

    def retry(
        self, *, code: Iterable[str] | None = None, row: Iterable[str] | None = None, **options: Unpack[Options]
    ) -> Summary:
        """Send the failed rows again.

        `code` selects only the rows that failed with these error codes. `row` selects rows by id, even if they are ok.
        """
        merged = self._merge_options(options)
        command = partial(self._run_and_notify, merged, name="retry", codes=parse_list(code), ids=parse_list(row))
        return self._execute(command)

    def cancel(self, *, forget: bool = False, **options: Unpack[Options]) -> Summary:
        """Cancel the open batches, and collect the answers that they have so far.

        With `forget`, give up the batches that the provider does not know.
        """
        merged = self._merge_options(options)

        def command(context: RunContext) -> Summary:
            from bulkgen.commands.support.run_records import record_errors

            config = self._load_config(merged)
            with record_errors(lambda: config, "cancel", context):
                return choose_commands(config, context).cancel(forget=forget)

        return self._execute(command)

    def status(
        self,
        *,
        by: Iterable[str] | None = None,
        since: Time | None = None,
        until: Time | None = None,
        step: str | None = None,
    ) -> Status:
        """Return the counts of rows, the errors and the spend of all runs. This works during a run.

        `by` adds up the spend by "day", "month", "model" or "run". `since` and `until` limit it to a period.
        """

        def command(context: RunContext) -> Status:
            from bulkgen.commands.status import SPEND_KEYS
            from bulkgen.commands.support.time_range import TimeRange

            keys = parse_choices("by", by, list(SPEND_KEYS))
            time_range = TimeRange.parse(since, until, context.clock.wall())
            return self._find_commands(context, step).status(keys, time_range)

        return self._execute(command)

    def show(self, id: str | int, *, step: str | None = None) -> RowDetails:
        """Return one row's request, its whole conversation and every attempt."""
        return self._execute(lambda context: self._find_commands(context, step).show(str(id)))

    def export(
        self,
        file: PathName,
        *,
        status: Iterable[str] | None = None,
        since: Time | None = None,
        until: Time | None = None,
        columns: Iterable[str] | None = None,
        attempts: bool = False,
        format: Literal["openai-batch", "messages"] | None = None,
        raw: bool = False,
        step: str | None = None,
    ) -> Path | str:
        """Write the output's rows to a .csv, .xlsx, .jsonl or .parquet file, and return its path.

        `status`, `since` and `until` select rows, and `columns` selects columns. `attempts` writes the ledger instead,
        with a row for each attempt. `format` writes JSONL for another program. `raw` leaves CSV cells unescaped.
        """
        destination = self._resolve_path(file)

        def command(context: RunContext) -> None:
            from bulkgen.commands.export import JSONL_FORMATS, ExportOptions, validate_export
            from bulkgen.commands.support.time_range import TimeRange

            selection = ExportOptions(
                statuses=parse_choices("status", status, STATUSES),
                time_range=TimeRange.parse(since, until, context.clock.wall()),
                columns=columns if isinstance(columns, str) else parse_list(columns),
                attempts=attempts,
                format=None if format is None else parse_choices("format", str(format), JSONL_FORMATS)[0],
                raw=raw,
            )
            validate_export(destination, selection)
            self._find_commands(context, step, whole_job=True).export(destination, selection)

        self._execute(command)
        return _as_path(destination)

    def report(self, file: PathName | None = None, *, step: str | None = None) -> Path | str:
        """Write one HTML page that works offline, by default beside the output, and return its path."""
        if self._target.lower().endswith((".html", ".htm")):
            example = f"bulkgen report job.toml {self._target}"
            if not uses_flags.get():
                example = f'Job("job.toml").report("{self._target}")'
            raise JobError(f"Name the job file or the output first, as in: {example}")
        destination = self._resolve_path(file) if file else None
        written = self._execute(lambda context: self._find_commands(context, step, whole_job=True).report(destination))
        return _as_path(written)

    def review(
        self,
        file: PathName,
        *,
        all: bool = False,
        sample: int | None = None,
        limit: int | None = None,
        where: str | None = None,
        step: str | None = None,
    ) -> Path | str:
        """Write the texts that await an editor to a .xlsx, .csv or .html file, and return its path.

        Texts that have failed come first. With `all`, write every row that has a text, whether or not it has been
        decided on. `sample` adds that many random published texts that nobody has reviewed. `limit` is the most rows
        to write, and `where` is an expression over the input's columns that a row must satisfy.
        """
        destination = self._resolve_path(file)
        sample_size = 0 if sample is None else parse_count("sample", sample)
        max_rows = None if limit is None else parse_count("limit", limit)
        if not isinstance(where, str | None):
            raise JobError(f'{option_name("where")} must be an expression in a string, such as "stock > 0".')

        def command(context: RunContext) -> None:
            from bulkgen.commands.review import ReviewOptions, validate_review

            validate_review(destination)
            selection = ReviewOptions(all, sample_size, max_rows, where)
            self._find_commands(context, step).review(destination, selection)

        self._execute(command)
        return _as_path(destination)

    def apply(self, file: PathName, **options: Unpack[Options]) -> ApplyResult:
        """Record an editor's decisions from a .xlsx or .csv sheet, and write the output."""
        sheet = self._resolve_path(file)
        merged = self._merge_options(options)

        def command(context: RunContext) -> ApplyResult:
            from bulkgen.commands.apply import validate_apply

            config = self._load_config(merged)
            validate_apply(sheet)
            return choose_commands(config, context).apply(sheet)

        return self._execute(command)

    def fill(
        self,
        file: PathName,
        *,
        changed: bool = False,
        columns: Iterable[str] | None = None,
        all_columns: bool = False,
        raw: bool = False,
        **options: Unpack[Options],
    ) -> Path | str:
        """Write an import file with the answers in the input's cells, and return its path.

        It has the filled rows, with their ids and what the shop's importer needs. `columns` adds columns, and
        `all_columns` makes it a full copy of the input. With `changed`, write only the rows that differ from the input.
        `raw` leaves formulas in a CSV file unescaped.
        """
        destination = self._resolve_path(file)
        merged = self._merge_options(options)

        def command(context: RunContext) -> None:
            from bulkgen.commands.fill import validate_fill
            from bulkgen.commands.filling.import_file import FillOptions

            config = self._load_config(merged)
            validate_fill(config, destination)
            selection = FillOptions(changed, raw, parse_list(columns), all_columns)
            choose_commands(config, context).fill(destination, selection)

        self._execute(command)
        return _as_path(destination)

    def runs(self, *, step: str | None = None) -> list[RunInfo]:
        """List the runs, oldest first, with how each ended and what it cost."""
        return self._execute(lambda context: self._find_commands(context, step).runs())

    def undo(self, *, run: int | None = None, step: str | None = None) -> UndoResult:
        """Withdraw the answers of a run, and go back to the earlier texts.

        `run` is the run's number. By default it is the last run that changed any row.
        """
        number = None if run is None else parse_count("run", run)
        return self._execute(lambda context: self._find_commands(context, step, whole_job=True).undo(number))

    def prune(self, *, keep: Duration = "90d", step: str | None = None) -> PruneResult:
        """Delete the journal's texts that no row has used within the time `keep`, and shrink the file."""
        try:
            keep_s = parsers.parse_duration(keep)
        except ValueError as expected:
            raise JobError(f"{option_name('keep')} must be {expected}, not {keep!r}.") from None

        return self._execute(lambda context: self._find_commands(context, step).prune(keep_s))

    # The command line and the tests override the next three methods.

    def _execute(self, command: Callable[[RunContext], T]) -> T:
        """Give a command its context, and run it on a background thread."""
        return background.execute(command)

    def _load_config(self, options: Mapping[str, Any]) -> JobConfig:
        return load_config(self._target, options, self._folder)

    def _working_folder(self) -> Path:
        """Return the folder that relative paths start from at this moment."""
        return Path.cwd()

    def _resolve_path(self, file: PathName) -> str:
        return resolve_path(file, self._working_folder())

    def _merge_options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options for one call. This comes before `_execute`, since the host may change its folder later."""
        folder = self._working_folder()
        if folder != self._folder:
            overrides = resolve_paths(overrides, folder)
        return merge_options(self._options, overrides)

    def _find_commands(self, context: RunContext, step: str | None, *, whole_job: bool = False) -> Commands:
        """Return the commands that need no input, for a target that may be only an output."""
        has_options = any(value is not None for value in self._options.values())
        if has_options or is_job_file(self._target):
            config = self._load_config(merge_options(self._options, {} if step is None else {"step": step}))
            return choose_commands(config, context)
        return choose_commands(resolve_path(self._target, self._folder), context, step, whole_job=whole_job)

    def _run_and_notify(self, options: Mapping[str, Any], context: RunContext, **arguments: Any) -> Summary:
        run = partial(self._run, options, context, **arguments)
        urls = load_webhook_urls(self._target, options, self._folder)
        if not urls:
            return run()

        from bulkgen.commands.unattended.notify import run_and_notify

        return run_and_notify(run, urls, self._target, context)

    def _run(
        self,
        options: Mapping[str, Any],
        context: RunContext,
        name: Literal["run", "retry"] = "run",
        codes: Iterable[str] = (),
        ids: Iterable[str] = (),
    ) -> Summary:
        from bulkgen.commands.support.run_records import record_errors

        # A mistake in the job is recorded in its journal too, so that `status` shows why the last run did nothing.
        try:
            with record_errors(lambda: load_paths(self._target, options, self._folder), name, context):
                config = self._load_config(options)
                for key, url in config.connection.notify.items():
                    expand_webhook_url(key, url)  # A URL that cannot work must not wait for a failure to show.
        except JobError:
            from bulkgen.config.publish import load_publish_paths

            if paths := load_publish_paths(self._target, options, self._folder):
                from bulkgen.commands.unattended.publish import report_refusal

                report_refusal(paths, context)
            raise

        from bulkgen.plan.prepare import RetrySelection

        retry = RetrySelection(frozenset(codes), frozenset(ids)) if name == "retry" else None
        if config.publishing.publish:
            from bulkgen.commands.unattended.publish import run_and_publish

            context.set_deadline(config.stopping.deadline)
            return run_and_publish(config, context, name, retry)
        return choose_commands(config, context).run(name, retry)


if Job.__doc__:
    # Python 3.13 and later remove the indentation of a docstring, and earlier versions keep it.
    _indentation = Job.__doc__.rpartition("\n")[2]
    Job.__doc__ += f"\n{_indentation}".join(describe_options())


def run(target: PathName | Rows, **options: Unpack[Options]) -> Summary:
    """Run a job. This is short for `Job(target, **options).run()`."""
    return Job(target, **options).run()


async def arun(target: PathName | Rows, **options: Unpack[Options]) -> Summary:
    """Run a job in async code. This is short for `await Job(target, **options).arun()`."""
    return await Job(target, **options).arun()


def compare(
    jobs: Iterable[Job | PathName] | Job | PathName,
    n: int = 20,
    *,
    page: PathName = "compare.html",
    model: Iterable[str] | None = None,
    pack: Iterable[int] | int | None = None,
    gold: str | None = None,
    **options: Unpack[CommonOptions],
) -> Comparison:
    """Answer the same `n` rows with several jobs or models, and write a page that shows the answers side by side.

    Each job is tried with each name in `model` and each size in `pack`, and `options` apply to them all. No output
    changes. A later run of any candidate reuses its answers, unless they were bought to compare pack sizes. With
    `gold`, which is "COLUMN" or "FIELD=COLUMN", each candidate is scored against the known answers in that column.
    """
    count = parse_count("n", n, MAX_PREVIEW_ROWS)
    targets = [jobs] if isinstance(jobs, Job | str | os.PathLike) else jobs
    job_list = [target if isinstance(target, Job) else Job(target) for target in targets]
    models = list(dict.fromkeys(parse_list(model)))
    given_sizes = [] if pack is None else pack if isinstance(pack, Iterable) and not isinstance(pack, str) else [pack]
    sizes = list(dict.fromkeys(parse_count("pack", size, MAX_PACK) for size in given_sizes))
    if not isinstance(gold, str | None):
        raise JobError('gold must be the name of a column, or a text such as "FIELD=COLUMN".')
    if len(job_list) * max(1, len(models)) * max(1, len(sizes)) < (2 if gold is None else 1):
        if uses_flags.get():
            advice = "Name two job files, or repeat --model or --pack"
        else:
            advice = "Give two jobs, two names in model or two sizes in pack"
        raise JobError(
            f"There is only one candidate, so there is nothing to compare. {advice}. With {option_name('gold')}, one "
            "is enough."
        )

    names = []
    loaders = []
    model_options: list[Json] = [{"model": name} for name in models] or [{}]
    pack_options: list[Json] = [{"pack": size} for size in sizes] or [{}]
    for job, model_option, pack_option in product(job_list, model_options, pack_options):
        name_parts = [job._target] if len(job_list) > 1 else []
        if len(models) > 1:
            name_parts.append(model_option["model"])
        if len(sizes) > 1:
            name_parts.append(f"pack {pack_option['pack']}")
        names.append(", ".join(name_parts) or model_option.get("model", job._target))
        loaders.append(partial(job._load_config, job._merge_options({**options, **model_option, **pack_option})))
    destination = job_list[0]._resolve_path(page)

    def command(context: RunContext) -> Comparison:
        from bulkgen.commands.compare import compare_jobs

        configs = [load() for load in loaders]
        deadlines = [config.stopping.deadline for config in configs if config.stopping.deadline is not None]
        context.set_deadline(min(deadlines, default=None))
        candidates = dict(zip(_make_unique(names), configs, strict=True))
        return compare_jobs(candidates, count, destination, context, gold, has_pack_option=bool(sizes))

    return job_list[0]._execute(command)


def _make_unique(names: list[str]) -> list[str]:
    """Add "#1", "#2" and so on to the names that occur more than once."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(f"{name} #{seen[name]}" if names.count(name) > 1 else name)
    return unique


def _as_path(file: str) -> Path | str:
    """Return a local file as a Path. A URL, and "-" for standard output, stay text."""
    return file if is_remote(file) or file == STDIN else Path(file)
