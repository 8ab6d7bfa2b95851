"""Chooses between the commands for a single job and those for a job with steps. Both classes have the same methods.

Each method opens the job in the way that its command needs, and calls the command's function. It imports them only
then, because the commands are slow to load.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import check_selected_step
from bulkgen.results import (
    ApplyResult,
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

if TYPE_CHECKING:
    from bulkgen.commands.export import ExportOptions
    from bulkgen.commands.filling.import_file import FillOptions
    from bulkgen.commands.review import ReviewOptions
    from bulkgen.commands.steps.support.session import StepFiles
    from bulkgen.commands.support.time_range import TimeRange
    from bulkgen.plan.prepare import RetrySelection


def choose_commands(
    job: JobConfig | str, context: RunContext, step: str | None = None, *, whole_job: bool = False
) -> "Commands":
    """Return the commands for a job, which is given as its config or as the path of an output.

    `step` selects a step of such an output. With `whole_job`, a step's own output means that step of its job. That is
    for the commands that withdraw or publish texts, which depend on the other steps.
    """
    if isinstance(job, JobConfig):
        return StepCommands(job, context) if job.steps else SingleJobCommands(job, context)

    from bulkgen.commands.support.files import find_joined_output, find_step_outputs

    found = find_joined_output(job) if whole_job and step is None else None
    output, step = found or (job, step)
    step_outputs = find_step_outputs(output)
    if step is not None:
        check_selected_step(step, list(step_outputs))
    if not step_outputs:
        return SingleJobCommands(job, context)

    from bulkgen.commands.steps.support.session import StepFiles

    return StepCommands(StepFiles(output, step_outputs, step), context)


@dataclass(frozen=True)
class SingleJobCommands:
    """The commands for a job without steps."""

    job: JobConfig | str
    context: RunContext

    def plan(self) -> PlanResult:
        from bulkgen.commands.plan import plan_job
        from bulkgen.commands.support.session import open_session_to_plan

        with open_session_to_plan(self._config, self.context) as session:
            return plan_job(session, self._config)

    def preview(self, count: int) -> Preview:
        from bulkgen.commands.preview import preview_job
        from bulkgen.commands.support.sending import open_session_to_send

        self.context.set_deadline(self._config.stopping.deadline)
        with open_session_to_send(self._config, self.context, "preview") as (session, credentials):
            return preview_job(session, self._config, credentials, count).result

    def run(self, command: str, retry: "RetrySelection | None") -> Summary:
        from bulkgen.commands.run import run_job
        from bulkgen.commands.support.result_tables import OutputTable
        from bulkgen.commands.support.sending import open_session_to_send

        self.context.set_deadline(self._config.stopping.deadline)
        with open_session_to_send(self._config, self.context, command) as (session, credentials):
            summary = run_job(session, self._config, credentials, retry)
            return summary.with_source(OutputTable(self._config, session.journal))

    def cancel(self, *, forget: bool) -> Summary:
        from bulkgen.commands.cancel import cancel_batches
        from bulkgen.commands.support.result_tables import OutputTable
        from bulkgen.commands.support.session import open_session_to_amend

        with open_session_to_amend(self.job, self.context) as session:
            summary = cancel_batches(session, self._config, forget=forget)
            return summary.with_source(OutputTable(self._config, session.journal))

    def status(self, keys: Sequence[str], time_range: "TimeRange") -> Status:
        from bulkgen.commands.status import load_status
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context) as session:
            return load_status(session, keys, time_range)

    def show(self, row_id: str) -> RowDetails:
        from bulkgen.commands.show import show_row
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context) as session:
            return show_row(session, row_id)

    def export(self, file: str, options: "ExportOptions") -> None:
        from bulkgen.commands.export import export
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context, with_journal=options.needs_journal) as session:
            export(session, file, options)

    def report(self, file: str | None) -> str:
        from bulkgen.commands.report import write_report
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context) as session:
            return write_report(session, file)

    def review(self, file: str, options: "ReviewOptions") -> None:
        from bulkgen.commands.review import write_review
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context) as session:
            write_review(session, file, options, self.job if isinstance(self.job, JobConfig) else None)

    def apply(self, file: str) -> ApplyResult:
        from bulkgen.commands.apply import apply_sheet
        from bulkgen.commands.support.session import open_session_to_amend

        with open_session_to_amend(self.job, self.context) as session:
            return apply_sheet(session, self._config, file)

    def fill(self, file: str, options: "FillOptions") -> None:
        from bulkgen.commands.fill import fill_input
        from bulkgen.commands.support.session import open_session_to_amend

        with open_session_to_amend(self.job, self.context) as session:
            fill_input(session, self._config, file, options)

    def runs(self) -> list[RunInfo]:
        from bulkgen.commands.runs import list_runs
        from bulkgen.commands.support.session import open_session_to_read

        with open_session_to_read(self.job, self.context) as session:
            return list_runs(session)

    def undo(self, run_number: int | None) -> UndoResult:
        from bulkgen.commands.support.session import open_session_to_amend
        from bulkgen.commands.undo import undo_run

        with open_session_to_amend(self.job, self.context) as session:
            return undo_run(session, run_number)

    def prune(self, keep_s: float) -> PruneResult:
        from bulkgen.commands.prune import prune_journal
        from bulkgen.commands.support.session import open_session_to_amend

        with open_session_to_amend(self.job, self.context) as session:
            return prune_journal(session, keep_s)

    @property
    def _config(self) -> JobConfig:
        assert isinstance(self.job, JobConfig), "This command needs more than the output."
        return self.job


@dataclass(frozen=True)
class StepCommands:
    """The commands for a job with steps."""

    job: "JobConfig | StepFiles"
    context: RunContext

    def plan(self) -> PlanResult:
        from bulkgen.commands.steps.plan import plan_steps
        from bulkgen.commands.steps.support.session import open_steps_to_plan

        with open_steps_to_plan(self._config, self.context) as sessions:
            return plan_steps(sessions)

    def preview(self, count: int) -> Preview:
        from bulkgen.commands.steps.preview import preview_steps
        from bulkgen.commands.steps.run import open_steps_to_send

        self.context.set_deadline(self._config.stopping.deadline)
        with open_steps_to_send(self._config, self.context, "preview") as (sessions, credentials):
            return preview_steps(sessions, credentials, count)

    def run(self, command: str, retry: "RetrySelection | None") -> Summary:
        from bulkgen.commands.steps.run import open_steps_to_send, run_steps
        from bulkgen.commands.steps.support.tables import with_tables

        self.context.set_deadline(self._config.stopping.deadline)
        with open_steps_to_send(self._config, self.context, command) as (sessions, credentials):
            return with_tables(run_steps(sessions, credentials, retry), sessions)

    def cancel(self, *, forget: bool) -> Summary:
        from bulkgen.commands.steps.cancel import cancel_steps
        from bulkgen.commands.steps.support.session import open_steps_to_amend
        from bulkgen.commands.steps.support.tables import with_tables

        with open_steps_to_amend(self.job, self.context) as sessions:
            return with_tables(cancel_steps(sessions, forget=forget), sessions)

    def status(self, keys: Sequence[str], time_range: "TimeRange") -> Status:
        from bulkgen.commands.steps.status import load_steps_status
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context) as sessions:
            return load_steps_status(sessions, keys, time_range)

    def show(self, row_id: str) -> RowDetails:
        from bulkgen.commands.steps.show import show_steps
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context) as sessions:
            return show_steps(sessions, row_id)

    def export(self, file: str, options: "ExportOptions") -> None:
        from bulkgen.commands.steps.export import export_steps
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context, with_journal=options.needs_journal) as sessions:
            export_steps(sessions, file, options)

    def report(self, file: str | None) -> str:
        from bulkgen.commands.steps.report import write_steps_report
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context) as sessions:
            return write_steps_report(sessions, file)

    def review(self, file: str, options: "ReviewOptions") -> None:
        from bulkgen.commands.steps.review import write_step_review
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context) as sessions:
            write_step_review(sessions, file, options)

    def apply(self, file: str) -> ApplyResult:
        from bulkgen.commands.steps.apply import apply_to_steps
        from bulkgen.commands.steps.support.session import open_steps_to_amend

        with open_steps_to_amend(self.job, self.context) as sessions:
            return apply_to_steps(sessions, self._config, file)

    def fill(self, file: str, options: "FillOptions") -> None:
        from bulkgen.commands.steps.fill import fill_from_steps
        from bulkgen.commands.steps.support.session import open_steps_to_amend

        with open_steps_to_amend(self.job, self.context) as sessions:
            fill_from_steps(sessions, self._config, file, options)

    def runs(self) -> list[RunInfo]:
        from bulkgen.commands.steps.runs import list_step_runs
        from bulkgen.commands.steps.support.session import open_steps_to_read

        with open_steps_to_read(self.job, self.context) as sessions:
            return list_step_runs(sessions)

    def undo(self, run_number: int | None) -> UndoResult:
        from bulkgen.commands.steps.support.session import open_steps_to_amend
        from bulkgen.commands.steps.undo import undo_steps

        with open_steps_to_amend(self.job, self.context) as sessions:
            return undo_steps(sessions, run_number)

    def prune(self, keep_s: float) -> PruneResult:
        from bulkgen.commands.steps.prune import prune_steps
        from bulkgen.commands.steps.support.session import open_steps_to_amend

        with open_steps_to_amend(self.job, self.context) as sessions:
            return prune_steps(sessions, keep_s)

    @property
    def _config(self) -> JobConfig:
        assert isinstance(self.job, JobConfig), "This command needs more than the output."
        return self.job


Commands = SingleJobCommands | StepCommands
