"""`run` and `retry` for a job with steps.

1. Every step is planned against the outputs as they are, and examined by the guard. Nothing is committed before all
   have passed, unless an output is lost: the steps that need it can be examined only once it has been written again.
2. Each step in turn is planned again if an earlier output has changed, and is then committed, sent and written. A step
   that may not send goes through this too, so that the joined output has its final rows.
3. The joined output is written. Only then are the steps' runs closed, so a kill between two steps shows as one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bulkgen.commands.run import RunPlan, check_retry
from bulkgen.commands.steps.retry import select_for_step
from bulkgen.commands.steps.status import add_awaiting_rows
from bulkgen.commands.steps.support.clusters import require_clusters
from bulkgen.commands.steps.support.joined import write_joined_output
from bulkgen.commands.steps.support.renames import check_for_renames
from bulkgen.commands.steps.support.session import StepSessions, open_steps
from bulkgen.commands.steps.support.step import StepRun
from bulkgen.commands.steps.support.stops import find_holding_stop, refusal_stops_job
from bulkgen.commands.steps.support.summary import add_ending, combine_summaries
from bulkgen.commands.steps.support.update import update_later_steps
from bulkgen.commands.support.files import has_job_files
from bulkgen.commands.support.fixed_input import KeepInput, changed_input_error, copy_input
from bulkgen.commands.support.run_records import record_errors
from bulkgen.commands.support.sending import load_job_credentials, require_readable_input
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import BulkgenError, GuardError, JobError, LockedError
from bulkgen.io.sources import fetch_input, is_local_path
from bulkgen.output.parquet import read_joined_manifest
from bulkgen.plan.input_age import require_recent_input
from bulkgen.plan.planner import PlanCounts
from bulkgen.plan.prepare import CancelOptions, RetrySelection
from bulkgen.providers.endpoints import Credentials
from bulkgen.results import Summary
from bulkgen.runtime import RunContext, Stop, StoppedEarlyError
from bulkgen.send.ray.cluster import require_ray

CredentialsByStep = dict[str, list[Credentials]]


@contextmanager
def open_steps_to_send(
    config: JobConfig, context: RunContext, command: str
) -> Iterator[tuple[StepSessions, CredentialsByStep]]:
    """Load the credentials of the steps that the command covers, and open all steps.

    An error in either, or in the block, is recorded in the journals.
    """
    never_run = JobError(f"No step of {config.files.output} has an output yet. Run the job first.")
    with record_errors(lambda: config, command, context):
        if command == "retry" and not any(has_job_files(step.files) for step in config.steps.values()):
            raise never_run
        require_readable_input(config)
        credentials = {}
        for name in [config.selected_step] if config.selected_step else config.steps:
            with name_step_in_errors(name):
                credentials[name] = load_job_credentials(config.steps[name])
                if ray_address := config.steps[name].cluster.ray:
                    require_ray(ray_address)
        with open_steps(config, context) as sessions:
            last_runs = (session.journal.state().last_run for session in sessions.steps.values())
            if command == "retry" and not any(last_run.request_template for last_run in last_runs):
                raise never_run
            yield sessions, credentials


def run_steps(
    sessions: StepSessions,
    credentials: CredentialsByStep,
    retry: RetrySelection | None = None,
    keep_input: KeepInput | None = None,
) -> Summary:
    """Run the steps that have credentials, or with `retry`, send the rows that it selects again."""
    runner = StepsRunner(sessions, credentials, retry=retry)
    try:
        return runner.run(keep_input)
    except BulkgenError as error:
        if not isinstance(error, LockedError):
            runner.clean_up(error)
        raise


@dataclass
class _Findings:
    """What the first plans of the steps have shown so far."""

    input_digests: set[str] = field(default_factory=set)
    retry_counts: list[PlanCounts] = field(default_factory=list)
    # These steps may get new texts in this run.
    sending: list[str] = field(default_factory=list)
    # Whether a step will write its output, so that the steps after it have to be planned again.
    will_write: bool = False

    def add(self, step: StepRun, planned: RunPlan, *, needs_lost_output: bool) -> None:
        self.input_digests.add(planned.fingerprint.input_digest)
        counts = planned.plan.counts if planned.plan else None
        has_rows = counts is not None and (counts.to_send or counts.in_batches)
        needs_new_texts = needs_lost_output or any(name in self.sending for name in step.needed_steps)
        if step.credentials and (has_rows or needs_new_texts):
            self.sending.append(step.name)
        if step.retry and counts is not None:
            self.retry_counts.append(counts)


class StepsRunner:
    """One run of a job with steps. With `cancel`, it only ends the open batches."""

    def __init__(
        self,
        sessions: StepSessions,
        credentials: CredentialsByStep,
        *,
        retry: RetrySelection | None = None,
        cancel: CancelOptions | None = None,
    ) -> None:
        assert sessions.config
        self._sessions = sessions
        self._config = sessions.config
        self._context = sessions.context
        self._retry = retry
        self._command = "run"
        if retry:
            self._command = "retry"
        if cancel:
            self._command = "cancel"
        sessions.align_run_numbers()
        self._steps = [
            StepRun(sessions, name, credentials.get(name, []), self._command, cancel) for name in sessions.steps
        ]
        self._input_path = Path()
        # The plans that need not be made again, because no step before theirs will write, and what keeps them open.
        self._kept_plans: dict[str, tuple[RunPlan, ExitStack]] = {}
        # The fingerprint of each step's job as the guard has passed it.
        self._passed_jobs: dict[str, str] = {}
        # The guard has refused these steps, which the command does not cover.
        self._refused: set[str] = set()
        # The guard has yet to examine these steps, because they need an output that is lost.
        self._unexamined: list[StepRun] = []

    @property
    def has_started(self) -> bool:
        return any(step.runner.has_started for step in self._steps)

    def run(self, keep_input: KeepInput | None = None) -> Summary:
        early_stop = None
        try:
            update_later_steps(self._sessions)  # A killed command may have left an output behind the others.
            with ExitStack() as stack:
                self._examine_all(stack, keep_input)
                self._restore_lost_outputs()
                self._execute_all()
        except StoppedEarlyError as error:
            early_stop = Stop(error.reason, str(error))
        for step in self._steps:
            if early_stop or not step.runner.has_started:
                step.runner.record_stop(step.stop or (early_stop if step.credentials else None))
        update_later_steps(self._sessions)
        counts = write_joined_output(self._sessions)
        summaries = add_awaiting_rows(self._sessions, {step.name: step.finish() for step in self._steps})
        return add_ending(combine_summaries(self._sessions, summaries, counts), self._sessions)

    def clean_up(self, error: BulkgenError) -> None:
        """After an error, collect the batches that have ended, and put what has been written into the joined output."""
        for step in self._steps:
            if isinstance(error, JobError) and not step.runner.has_started:
                step.runner.collect_ended_batches()
        joined = read_joined_manifest(self._sessions.output_path)
        # A refused run only mends what a kill has left, and does not give the joined output other steps.
        if self.has_started or (joined and [step.name for step in joined.steps] == list(self._sessions.steps)):
            with suppress(BulkgenError):
                for step in self._steps:
                    if step.runner.has_started:
                        step.session.reload_output()
                update_later_steps(self._sessions)
                write_joined_output(self._sessions)

    def _examine_all(self, stack: ExitStack, keep_input: KeepInput | None) -> None:
        """Plan every step, and raise JobError if any must not go ahead. Then fix the input for the rest of the run."""
        if refusal := check_for_renames(self._sessions, self._config):
            raise JobError(refusal)
        files = self._config.files
        check_interrupted = self._context.interrupts.raise_if_interrupted
        self._input_path = stack.enter_context(fetch_input(files.input, files.rows, check_interrupted))
        if self._command == "run":
            require_recent_input(files, self._input_path, self._context)

        findings = _Findings()
        for step in self._steps:
            self._examine(step, findings, stack.enter_context(ExitStack()))
        if self._retry:
            check_retry(self._retry, findings.retry_counts, files.input, self._context.observer)
        if self._command != "cancel":
            require_clusters(self._sessions, findings.sending)
        self._fix_input(findings.input_digests.pop(), stack, keep_input)

    def _examine(self, step: StepRun, findings: _Findings, plan_stack: ExitStack) -> None:
        """Plan one step and apply the guard. `plan_stack` keeps the plan open if it will still hold in its turn."""
        if self._retry and step.credentials:
            step.retry = select_for_step(self._retry, step, self._steps, with_mended_rows=False)
        with name_step_in_errors(step.name):
            planned = plan_stack.enter_context(step.plan(self._input_path, self._context.check_cancelled))
            step.runner.check(planned)
            # Without an earlier step's texts, the plan says nothing about what the run will do.
            earlier_steps = self._steps[: self._steps.index(step)]
            needs_lost_output = any(
                other.name in step.needed_steps and other.session.has_lost_output for other in earlier_steps
            )
            if needs_lost_output:
                self._unexamined.append(step)
            else:
                self._apply_guard(step, planned)

        findings.add(step, planned, needs_lost_output=needs_lost_output)
        if len(findings.input_digests) > 1:
            raise changed_input_error(self._config.files.input)
        if step.name in self._refused:
            plan_stack.close()
        elif findings.will_write or step.session.has_lost_output:
            findings.will_write = True
            plan_stack.close()
        else:
            self._kept_plans[step.name] = (planned, plan_stack)
            findings.will_write = not planned.is_up_to_date

    def _fix_input(self, input_digest: str, stack: ExitStack, keep_input: KeepInput | None) -> None:
        """Copy a local input that will be read again. Any other input has been copied already."""
        name = self._config.files.input
        if keep_input:
            self._input_path = keep_input(self._input_path, input_digest)
        elif is_local_path(name) and len(self._kept_plans) + len(self._refused) < len(self._steps):
            copy = copy_input(name, self._input_path, input_digest, self._context.interrupts.raise_if_interrupted)
            self._input_path = stack.enter_context(copy)

    def _restore_lost_outputs(self) -> None:
        """Write the lost outputs again without sending, so that the guard can examine the steps that need them."""
        for step in self._steps:
            if not self._unexamined:
                return
            if step in self._unexamined:
                self._unexamined.remove(step)
            elif not step.session.has_lost_output:
                continue
            if step.name in self._refused:
                continue
            with name_step_in_errors(step.name), self._plan_again(step) as planned:
                if step.session.has_lost_output and self._unexamined and step.name not in self._refused:
                    step.write_without_sending(planned)

    @contextmanager
    def _plan_again(self, step: StepRun, *, only_collects: bool = False) -> Iterator[RunPlan]:
        """Plan the step against the outputs as they are now, and apply the guard unless it has passed this job."""
        # After the deadline nothing is sent, but the step is still planned and written.
        check_interrupted = self._context.interrupts.raise_if_interrupted
        with step.plan(self._input_path, check_interrupted, only_collects=only_collects) as planned:
            step.runner.check(planned)
            # The input is the same, but a file that the job reads may have been edited since.
            if planned.fingerprint.job_fingerprint != self._passed_jobs.get(step.name):
                self._apply_guard(step, planned)
            yield planned

    def _apply_guard(self, step: StepRun, planned: RunPlan) -> None:
        """Raise JobError if the guard refuses the step, unless the steps that may send can do without it."""
        refusal = step.runner.find_refusal(planned)
        if refusal is None:
            self._passed_jobs[step.name] = planned.fingerprint.job_fingerprint
            return
        sending = [other.name for other in self._steps if other.credentials]
        if refusal_stops_job(self._sessions, step.name, sending, planned.fingerprint.input_digest):
            raise GuardError(refusal)
        self._refused.add(step.name)
        step.session.context.observer.warn(f"This step is left as it was, because the guard refuses it. {refusal}")

    def _execute_all(self) -> None:
        if self._command != "cancel":
            # A batch that has ended is collected first. It would keep its part of the budget from the steps before it,
            # and its results could expire if one of those stopped every run.
            for step in self._steps:
                if step.credentials and step.has_open_batches and step.name not in self._kept_plans:
                    self._execute(step, may_wait=False, only_collects=True)
        for index, step in enumerate(self._steps):
            later_steps = self._steps[index + 1 :]
            # A batch can take a day, so the later steps first do what they can without it.
            looks_ahead = self._command == "run" and any(later.credentials for later in later_steps)
            self._execute(step, may_wait=not looks_ahead)
            if looks_ahead and step.stop and step.stop.reason == "batch" and step.config.batches.wait != 0:
                self._look_ahead(later_steps)
                self._execute(step, may_wait=True)

    def _look_ahead(self, later_steps: list[StepRun]) -> None:
        for step in later_steps:
            self._execute(step, may_wait=False)
        for step in later_steps:
            # The open batches have reserved their worst case, so there may be enough left when the step's turn comes.
            if step.stop and step.stop.reason == "budget":
                step.runner.record_stop(None)

    def _execute(self, step: StepRun, *, may_wait: bool, only_collects: bool = False) -> None:
        """Plan the step unless its first plan still holds, and then commit, send and write it."""
        if step.name in self._refused:
            # The steps after it read its output, which must follow what the steps before it have withdrawn.
            update_later_steps(self._sessions)
            return
        held_by = find_holding_stop(step, self._steps) if step.credentials and self._command != "cancel" else None
        with name_step_in_errors(step.name), ExitStack() as stack:
            if step.name in self._kept_plans:
                planned, plan_stack = self._kept_plans.pop(step.name)
                stack.enter_context(plan_stack)
            else:
                if self._retry and step.credentials:
                    step.retry = select_for_step(self._retry, step, self._steps, with_mended_rows=True)
                planned = stack.enter_context(self._plan_again(step, only_collects=only_collects))
            if step.name not in self._refused:
                step.execute(planned, held_by=held_by, may_wait=may_wait)
