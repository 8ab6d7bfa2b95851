"""`run` and `retry` for a job with `[publish]`: apply the editors' files, send, and write the files, under one lock."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.apply import FolderPosition, apply_sheet
from bulkgen.commands.export import STDOUT, ExportOptions, export, validate_export
from bulkgen.commands.fill import fill_input, validate_fill
from bulkgen.commands.filling.import_file import FillOptions
from bulkgen.commands.report import write_report
from bulkgen.commands.review import (
    ReviewOptions,
    UnappliedDecisionsError,
    is_sheet_name,
    validate_review,
    write_review,
)
from bulkgen.commands.run import Runner, add_exit_status, run_job
from bulkgen.commands.steps.apply import apply_to_steps
from bulkgen.commands.steps.export import export_steps
from bulkgen.commands.steps.fill import fill_from_steps
from bulkgen.commands.steps.report import write_steps_report
from bulkgen.commands.steps.review import choose_reviewed_steps, write_step_review
from bulkgen.commands.steps.run import open_steps_to_send, run_steps
from bulkgen.commands.steps.support.session import open_steps_to_read
from bulkgen.commands.steps.support.tables import with_tables
from bulkgen.commands.support.files import locate_files, validate_page_name
from bulkgen.commands.support.fixed_input import KeepInput, copy_input
from bulkgen.commands.support.result_tables import OutputTable
from bulkgen.commands.support.run_records import close_run, extend_last_run, record_errors
from bulkgen.commands.support.sending import open_session_to_send
from bulkgen.commands.support.session import Session, open_session_to_read
from bulkgen.commands.support.time_range import TimeRange
from bulkgen.commands.unattended.decision_files import apply_folder
from bulkgen.commands.unattended.outdated_texts import describe_outdated, list_outdated, select_removed
from bulkgen.config.job_files import list_job_files
from bulkgen.config.settings import JobConfig
from bulkgen.config.variables import require_expanded
from bulkgen.errors import BulkgenError, JobError, LockedError, RunError
from bulkgen.io.storage import is_inside, is_remote, is_same_location
from bulkgen.plan.prepare import RetrySelection
from bulkgen.results import EXIT_FAILED_ROWS, ApplyResult, DecisionFile, PublishError, Summary
from bulkgen.runtime import RunContext, StoppedEarlyError
from bulkgen.state.output_rows import record_unwritten_answers
from bulkgen.text import shorten

# The report comes last, so that it can show the failure of any other file.
FILE_KEYS = ("fill", "review", "export", "report")
MAX_NAMED_ROWS = 20
CHANGED_ROWS = FillOptions(only_changed=True)
ALL_ROWS = ExportOptions(statuses=(), time_range=TimeRange(), columns=(), attempts=False, format=None, raw=False)


class OpenJob(NamedTuple):
    """The commands of a locked job, which look the same whether or not it has steps."""

    # There is one for each step, or one for a single job.
    sessions: list[Session]
    validate_destination: Callable[..., None]
    apply: Callable[[str, FolderPosition], ApplyResult]
    # This is a run that sends nothing, and so only writes the outputs from the journals and the input.
    write_outputs: Callable[[], object]
    run: Callable[[KeepInput | None], Summary]
    # The second argument is the local copy of the input to fill.
    fill: Callable[[str, Path | None], None]
    review: Callable[[str], None]
    export: Callable[[str], None]
    report: Callable[[str], object]


def run_and_publish(config: JobConfig, context: RunContext, command: str, retry: RetrySelection | None) -> Summary:
    """Do the three stages of `[publish]`. Raise PublishError at the end if any file could not be written."""
    open_job = _open_steps if config.steps else _open_single_job
    try:
        with record_errors(lambda: config, command, context):
            require_expanded(config.publishing.publish)
        with open_job(config, context, command, retry) as job:
            publisher = _Publisher(job, config, context)
            summary = publisher.run()
    except JobError:
        report_refusal(config, context)
        raise
    # This comes after the block, which would record the error as another run.
    if publisher.failure:
        error = PublishError(publisher.failure)
        error.summary = replace(summary, exit_code=error.exit_code).with_source(summary)
        raise error
    return summary


def report_refusal(config: JobConfig, context: RunContext) -> None:
    """Write the report after a refusal has been recorded, unless there is no output or another run holds it.

    Like the command `report`, this needs no lock, so it also covers a refusal that came before the lock was taken.
    """
    if "report" not in config.publishing.publish:
        return
    # The refusal is the error to show, and it may be about this very file.
    with suppress(BulkgenError, OSError):
        file = config.publishing.publish["report"]
        require_expanded(file)
        _require_separate_files(config)
        if config.steps:
            with open_steps_to_read(config, context) as sessions:
                if not sessions.is_running and any(session.manifest for session in sessions.steps.values()):
                    # The outputs describe the steps, since the config may have nothing but their paths.
                    write_steps_report(replace(sessions, config=None, selected_step=None), file)
        else:
            with open_session_to_read(config, context) as session:
                if not session.is_running and session.manifest:
                    write_report(session, file)


@contextmanager
def _open_single_job(
    config: JobConfig, context: RunContext, command: str, retry: RetrySelection | None
) -> Iterator[OpenJob]:
    with open_session_to_send(config, context, command) as (session, credentials):

        def run(keep_input: KeepInput | None) -> Summary:
            summary = run_job(session, config, credentials, retry, keep_input)
            return summary.with_source(OutputTable(config, session.journal))

        _protect_files_read(session, config)
        yield OpenJob(
            [session],
            session.files.validate_destination,
            apply=partial(apply_sheet, session, config),
            write_outputs=lambda: Runner(session, config, [], command).run(),
            run=run,
            fill=lambda file, input_path: fill_input(session, config, file, CHANGED_ROWS, input_path),
            review=lambda file: write_review(session, file, ReviewOptions(), config),
            export=lambda file: export(session, file, ALL_ROWS),
            report=partial(write_report, session),
        )


@contextmanager
def _open_steps(
    config: JobConfig, context: RunContext, command: str, retry: RetrySelection | None
) -> Iterator[OpenJob]:
    with open_steps_to_send(config, context, command) as (sessions, credentials):
        # `--step` narrows only what is sent. The files stand for the whole job.
        whole_config = replace(config, selected_step=None)
        whole = replace(sessions, config=whole_config, selected_step=None)

        def apply(file: str, position: FolderPosition) -> ApplyResult:
            whole.align_run_numbers()
            return apply_to_steps(whole, whole_config, file, position)

        if "review" in config.publishing.publish:
            choose_reviewed_steps(whole, config.publishing.publish["review"], can_select_step=False)
        for name, session in sessions.steps.items():
            _protect_files_read(session, config.steps[name])
        yield OpenJob(
            list(sessions.steps.values()),
            whole.validate_destination,
            apply=apply,
            write_outputs=lambda: run_steps(whole, {}),
            run=lambda keep_input: with_tables(run_steps(sessions, credentials, retry, keep_input), sessions),
            fill=lambda file, input_path: fill_from_steps(whole, whole_config, file, CHANGED_ROWS, input_path),
            review=lambda file: write_step_review(whole, file, ReviewOptions()),
            export=lambda file: export_steps(whole, file, ALL_ROWS),
            report=partial(write_steps_report, whole),
        )


def _protect_files_read(session: Session, config: JobConfig) -> None:
    """Keep the session from writing over the files that its last run read, such as those that templates include."""
    if session.manifest:
        session.files = locate_files(config, session.output_path, session.manifest)


def _require_separate_files(config: JobConfig) -> None:
    """Raise JobError if two keys name one file, or if the folder of decisions would get in the way of other files."""
    paths = config.publishing.publish
    files = [paths[key] for key in FILE_KEYS if key in paths]
    for index, file in enumerate(files):
        if file == STDOUT:
            raise JobError("[publish] writes files, and not to standard output. Name a file in place of -.")
        if any(is_same_location(file, other) for other in files[:index]):
            raise JobError(f"[publish] names {file} twice. Give each file its own name.")
    folder = paths.get("decisions")
    if folder is None:
        return
    if is_remote(folder) or Path(folder).is_file():
        raise JobError(f"[publish] decisions must be a folder on this machine, and {folder} is not.")
    for job in (config, *config.steps.values()):
        files += [job.files.input, job.files.output, job.files.journal, *list_job_files(job)]
    for file in files:
        if not is_remote(file) and (is_same_location(str(Path(file).parent), folder) or is_same_location(file, folder)):
            raise JobError(f"{file} would be taken for an editor's file. Give [publish] decisions a folder of its own.")
    if is_inside(folder, config.files.input):
        raise JobError(f"{folder} lies in the input folder, and would be read as input. Choose another place.")


def _describe_error(error: BulkgenError | OSError) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} is not a folder."
    return f"{error.strerror or error}." if isinstance(error, OSError) else str(error)


class _Publisher:
    """The three stages of one run."""

    def __init__(self, job: OpenJob, config: JobConfig, context: RunContext) -> None:
        self._job = job
        self._config = config
        self._context = context
        self._paths = config.publishing.publish
        # This is a copy of the input that the guard has passed, since a feed may be replaced during the run.
        self._input_path: Path | None = None
        # This says which files could not be written, if any.
        self.failure = ""

    def run(self) -> Summary:
        self._validate_names()
        decisions = self._apply_decisions()
        # These are listed now, because the run takes the rows that have left the input out of the output.
        outdated = list_outdated(self._job.sessions) if "fill" in self._paths else []
        with ExitStack() as stack:

            def keep_input(path: Path, input_digest: str) -> Path:
                check_cancelled = self._context.interrupts.raise_if_interrupted
                self._input_path = stack.enter_context(
                    copy_input(self._config.files.input, path, input_digest, check_cancelled)
                )
                return self._input_path

            try:
                summary = self._job.run(keep_input if "fill" in self._paths else None)
            except BulkgenError as error:
                self._warn_of_old_import_file(outdated)
                error.outdated_in_shop = outdated
                raise
            result = replace(summary, applied=decisions)
            if not summary.exit_code and (left := [decision.file for decision in decisions if decision.problem]):
                result = replace(result, exit_code=EXIT_FAILED_ROWS)
                self._record_ending(EXIT_FAILED_ROWS, f"Not all decisions could be applied: {', '.join(left)}.")
            published = self._write_files()

        if "fill" in published:
            outdated = select_removed(self._job.sessions, outdated)
            self._warn_of_outdated(
                outdated, "No import file can have a row that has left the input, so check the shop."
            )
        elif "fill" in self._paths:
            outdated = list(dict.fromkeys([*outdated, *list_outdated(self._job.sessions)]))
            self._warn_of_old_import_file(outdated)
        result = replace(result, outdated_in_shop=outdated or None)
        if "review" in published and result.waiting and result.next_step and not (result.errors or result.pending):
            result = replace(result, next_step=self._suggest_review())
        result = add_exit_status(replace(result, published=published), None, None, self._context)
        if result.stopped != summary.stopped and not self.failure:
            self._record_ending(result.exit_code, result.stop_message)
        extend_last_run((session.journal for session in self._job.sessions), result.seconds)
        return result.with_source(summary)

    def _suggest_review(self) -> str:
        folder = self._paths.get("decisions")
        destination = f"put their file into the folder {folder}" if folder else "apply the decisions"
        return f"Have an editor go through {self._paths['review']}, and {destination}."

    def _validate_names(self) -> None:
        """Raise JobError for a name that its command would refuse."""
        _require_separate_files(self._config)
        validators: dict[str, Callable[[str], None]] = {
            "fill": partial(validate_fill, self._config),
            "review": validate_review,
            "export": partial(validate_export, options=ALL_ROWS),
            "report": partial(validate_page_name, is_default=False),
        }
        for key, file in self._list_files():
            try:
                # Storage that fails now may work by the end of the run, and must not hold back the other files.
                with suppress(RunError, OSError):
                    validators[key](file)
                    self._job.validate_destination(file, may_replace_sheet=key == "review" and is_sheet_name(file))
            except JobError as error:
                raise JobError(f"[publish] {key}: {error}") from None

    def _list_files(self) -> list[tuple[str, str]]:
        return [(key, self._paths[key]) for key in FILE_KEYS if key in self._paths]

    def _apply_decisions(self) -> list[DecisionFile]:
        def apply(file: str, position: FolderPosition) -> ApplyResult:
            self._prepare_sessions()
            if any(session.has_lost_output for session in self._job.sessions):
                # Decisions need the output, and the run must not publish a text that an editor has rejected.
                self._job.write_outputs()
                self._prepare_sessions()
            return self._job.apply(file, position)

        if "decisions" not in self._paths:
            return []
        journal = self._job.sessions[0].journal
        decisions = apply_folder(Path(self._paths["decisions"]), apply, journal, self._context.observer)
        if decisions:
            self._prepare_sessions()
        return decisions

    def _prepare_sessions(self) -> None:
        """Make the sessions what they would be if the next command had opened them itself."""
        for session in self._job.sessions:
            session.journal.drop_temporary_tables()
            session.reload_output()
            record_unwritten_answers(session.journal, self._context.clock.wall())

    def _write_files(self) -> dict[str, str]:
        """Write each file, whatever becomes of the others, and return those that were written. A signal ends this."""
        job = self._job
        writers = {
            "fill": lambda file: job.fill(file, self._input_path),
            "review": job.review,
            "export": job.export,
            "report": job.report,
        }
        published = {}
        may_be_outdated = True
        for key, file in self._list_files():
            try:
                self._context.interrupts.raise_if_interrupted()
                if may_be_outdated:
                    self._prepare_sessions()
                # Like the run, `fill` writes the output.
                may_be_outdated = key == "fill"
                if not any(session.output_path.exists() for session in job.sessions):
                    break
                writers[key](file)
                published[key] = file
            except UnappliedDecisionsError as error:
                # No new text reaches an editor until someone deals with the sheet.
                self._context.observer.alert(str(error))
            except StoppedEarlyError:
                break
            except LockedError:
                raise
            except (BulkgenError, OSError) as error:
                earlier = self.failure or "The answers are safe in the output, and the next run writes the files again."
                self.failure = f"Cannot write {file}: {_describe_error(error)} {earlier}"
                self._record_ending(RunError.exit_code, self.failure)
        return published

    def _record_ending(self, exit_code: int, message: str | None) -> None:
        """Correct the ending of the run that has just been closed, for `status`, `runs` and the report."""
        for session in self._job.sessions:
            # The journal may be on the disk that is full.
            with suppress(Exception):
                close_run(session.journal, session.journal.runs()[-1], exit_code, message, self._context.clock.wall())

    def _warn_of_old_import_file(self, outdated: list[str]) -> None:
        advice = "The import file was not written again. Do not import it before the next run has written it."
        self._warn_of_outdated(outdated, advice)

    def _warn_of_outdated(self, base_ids: list[str], advice: str) -> None:
        if base_ids:
            names = [shorten(base_id, 60) for base_id in base_ids[:MAX_NAMED_ROWS]]
            others = " and others" if len(base_ids) > len(names) else ""
            self._context.observer.alert(f"{describe_outdated(len(base_ids))} ({', '.join(names)}{others}). {advice}")
