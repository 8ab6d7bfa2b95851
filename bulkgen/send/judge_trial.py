"""Limits what a run spends on a judge that has not given it a usable verdict yet.

Such a judge is billed for each reply, and a row that it fails is asked about again in every run. The rows that it has
failed before are counted apart from the others, because they may be the cause, and must not stop the rest.
"""

from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.runtime import Stop
from bulkgen.send import stops
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem

# This many rows of each kind may get an unusable verdict.
MAX_TRIAL_ROWS = 5


class JudgeTrial:
    """Decides whether the judge is asked about a row. After the run's first usable verdict, it always is."""

    def __init__(
        self, queue: SendQueue, outcomes: OutcomeTracker, stop_controller: StopController, *, has_open_verdicts: bool
    ) -> None:
        self._queue = queue
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._has_verdict = False
        self._last_failure: CallFailure | None = None
        # These two hold the rows that have had an unusable verdict in this run.
        self._new_rows: set[int] = set()
        self._retried_rows: set[int] = set()
        # A batch's replies all come at once, so the rows that have failed before are counted as they go into it.
        self._batched_rows: set[int] = set()
        self._max_batched_rows = 0 if has_open_verdicts else MAX_TRIAL_ROWS
        self._limits_batches = True

    @property
    def has_failed(self) -> bool:
        return not self._has_verdict and len(self._new_rows) >= MAX_TRIAL_ROWS

    def find_stop(self) -> Stop | None:
        """Return the stop for a judge that has given only unusable verdicts, if they were enough to tell."""
        if self._has_verdict or max(len(self._new_rows), len(self._retried_rows)) < MAX_TRIAL_ROWS:
            return None
        assert self._last_failure
        return stops.for_unusable_verdicts(MAX_TRIAL_ROWS, self._last_failure)

    def stop_if_failed(self) -> None:
        if self.has_failed and (stop := self.find_stop()):
            self._stop_controller.request_stop(stop)

    def record_reply(self, item: WorkItem, reply: Reply) -> bool:
        """Count a reply from the judge. Return True if this has failed its row, which must then not be retried."""
        if self._has_verdict:
            return False
        if reply.failure is None:
            self._has_verdict = True
            self._queue.release_untried()
        elif reply.finish_reason:
            self._last_failure = reply.failure
            rows = self._retried_rows if _has_failed_before(item) else self._new_rows
            if len(rows) < MAX_TRIAL_ROWS:
                rows.add(item.planned.row)
            # The rest of a batch may still hold a usable verdict.
            if self.has_failed and not item.is_batched:
                self._outcomes.fail_unjudged(item, reply.failure)
                self.stop_if_failed()
                return True
        elif item.is_batched and reply.failure.kind is FailureKind.ROW_FAILURE and not self._last_failure:
            # A refusal is not billed, and the same rows would otherwise take up the trial of every run.
            self._limits_batches = False
            self._queue.release_untried()
        return False

    def withholds(self, item: WorkItem) -> bool:
        """Fail the row, or hold it until there is a usable verdict, if it must not be sent now. Return whether so."""
        if self._has_verdict:
            return False
        if self.has_failed:
            assert self._last_failure
            self._outcomes.fail_unjudged(item, self._last_failure)
            return True
        if not _has_failed_before(item):
            return False
        has_room = len(self._retried_rows) < MAX_TRIAL_ROWS
        if has_room and item.is_batched and self._limits_batches:
            if len(self._batched_rows) < self._max_batched_rows:
                self._batched_rows.add(item.planned.row)
            has_room = item.planned.row in self._batched_rows
        if not has_room:
            self._queue.hold_untried(item)
        return not has_room


def _has_failed_before(item: WorkItem) -> bool:
    """Return whether an earlier run failed the row as `judge_error`."""
    return bool(item.planned.has_failed) and item.planned.needs_only_verdict
