"""One step's part in a `run`, a `retry` or a `cancel`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from bulkgen.cancellation import CancelCheck
from bulkgen.commands.run import Runner, RunPlan
from bulkgen.commands.steps.support.budget import share_budget
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.plan.earlier_steps import EarlierResults
from bulkgen.plan.prepare import CancelOptions, RetrySelection, prepare_job, with_last_run_flags
from bulkgen.providers.endpoints import Credentials
from bulkgen.results import Summary
from bulkgen.runtime import Stop
from bulkgen.state.batches import BatchStore


class StepRun:
    """Plans and executes one step, perhaps several times in one run.

    A step that is given no credentials sends nothing. It is only brought up to date with the input and with the other
    steps, under the flags of its own last run.
    """

    def __init__(
        self,
        sessions: StepSessions,
        name: str,
        credentials: list[Credentials],
        command: str,
        cancel: CancelOptions | None = None,
    ) -> None:
        assert sessions.config
        self._sessions = sessions
        self.name = name
        self.session = sessions.steps[name]
        self.credentials = credentials
        self.config = sessions.config.steps[name]
        if not credentials:
            self.config = with_last_run_flags(self.config, self.session.journal)
        self.runner = Runner(self.session, self.config, credentials, command)
        self.run_number = self.session.journal.next_run_number()
        self._cancel = cancel if credentials else None
        self.retry: RetrySelection | None = None
        # The steps whose texts this one waits for, once it has been planned.
        self.needed_steps: list[str] = []
        # This counts toward `limit`. It is too high if rows took several requests.
        self._rows_sent = 0
        self._seconds = 0.0

    @property
    def stop(self) -> Stop | None:
        return self.runner.result.stop

    @property
    def has_open_batches(self) -> bool:
        return bool(BatchStore(self.session.journal).open_batches())

    @contextmanager
    def plan(self, input_path: Path, check_cancelled: CancelCheck, *, only_collects: bool = False) -> Iterator[RunPlan]:
        """Plan the step against the earlier outputs as they are. With `only_collects`, no row is queued."""
        journal = self.session.journal
        limit = self.config.costs.limit
        if limit is not None:
            limit -= self._rows_sent
        config = self.config.with_settings(limit=0 if only_collects else limit)
        check_interrupted = self.session.context.interrupts.raise_if_interrupted
        with (
            journal.temporary_tables(),
            prepare_job(
                config,
                journal,
                check_interrupted,
                self.retry,
                self._cancel,
                input_path=input_path,
                earlier=EarlierResults(self._sessions.find_usable_outputs(self.name)),
            ) as prepared,
            ExitStack() as stack,
        ):
            journal.continued_run_number = self.run_number
            try:
                planned = stack.enter_context(self.runner.plan(prepared, check_cancelled))
            finally:
                journal.continued_run_number = 0
            self.needed_steps = planned.plan.needed_steps if planned.plan else journal.state().last_run.needed_steps
            yield planned

    def execute(self, planned: RunPlan, *, held_by: Stop | None, may_wait: bool) -> None:
        """Commit the plan, send its rows unless a stop holds them back, and write the step's output."""
        context = self.session.context
        if planned.plan and not may_wait:
            prepared = planned.plan.prepared
            prepared = prepared._replace(config=prepared.config.with_settings(wait=0))
            planned = planned._replace(plan=planned.plan._replace(prepared=prepared))
        if self.credentials and not (held_by or planned.is_up_to_date):
            share_budget(self._sessions, self.name)
            context.already_spent = self.runner.result.totals
        started_at = context.clock.monotonic()
        earlier_attempts = self._count_attempts()
        self.runner.execute(planned, held_by=held_by)
        self._seconds += context.clock.monotonic() - started_at
        if planned.plan and not planned.is_up_to_date:
            self._rows_sent += min(planned.plan.counts.to_send, max(0, self._count_attempts() - earlier_attempts))
            self.session.reload_output()

    def write_without_sending(self, planned: RunPlan) -> None:
        """Commit the plan, and write the step's output from the answers that it has."""
        self.runner.execute(planned, may_send=False)
        self.session.reload_output()

    def finish(self) -> Summary:
        """Close the step's run, and return its summary. Only the rows of a step that may send can fail the command."""
        max_failed = self.config.reruns.max_failed if self.credentials and not self._cancel else None
        return replace(self.runner.finish(max_failed), seconds=round(self._seconds, 3))

    def _count_attempts(self) -> int:
        """Return a count that grows by one for each row in a request, whether that is live or in an open batch."""
        journal = self.session.journal
        return journal.next_attempt_number() + BatchStore(journal).count_answer_lines()
