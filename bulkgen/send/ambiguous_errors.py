"""Finds out whether an error is about one row or about the whole job, from what happens to other rows."""

from typing import NamedTuple

from bulkgen.providers.endpoints import INITIAL_CONCURRENCY
from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.refusals import RefusalRouter
from bulkgen.send.work_item import Refusal, WorkItem

# The number of rows with an ambiguous error that may wait at an endpoint. A run sends as many before its first answer.
MAX_AMBIGUOUS_ERRORS = INITIAL_CONCURRENCY
# Refusals can all come from one bad stretch of the input, so this many rows from its end are tried as well.
MAX_PROBES = 2


class RefusedRow(NamedTuple):
    item: WorkItem
    failure: CallFailure
    refused_at: float


class AmbiguousErrors:
    """Holds the rows that one endpoint refused with an error that could be about either the row or the job.

    A 400, 403 or 404 that reads like a job failure may be caused by a single row. That row waits here, and fails alone
    once a request that was sent after its refusal is answered. The failure is the job's when many rows have been
    refused with no such answer, and probes from elsewhere in the input are refused too.
    """

    def __init__(self, refusal_router: RefusalRouter, endpoint: Endpoint) -> None:
        self._refusal_router = refusal_router
        self._endpoint = endpoint
        self._refused: list[RefusedRow] = []
        self._latest_answered_attempt = 0
        self._probes_sent = 0

    @property
    def needs_probe(self) -> bool:
        if not self._refused:
            return False
        return len(self._refused) >= MAX_AMBIGUOUS_ERRORS or not self._latest_answered_attempt

    def allows_request(self, in_flight: int) -> bool:
        """Return whether another request may be sent, given that it may be refused as well."""
        if not self._refused:
            return True
        if not self._latest_answered_attempt:
            return len(self._refused) + in_flight < MAX_AMBIGUOUS_ERRORS
        if len(self._refused) < MAX_AMBIGUOUS_ERRORS:
            return True
        return not in_flight and self._probes_sent < MAX_PROBES

    def add(self, item: WorkItem, failure: CallFailure, now: float) -> None:
        if item.planned.has_failed and item.retries.earlier_error_code == failure.code:
            # An earlier run has already found that this error belongs to the row.
            self._blame_row(item, with_kind(failure, FailureKind.ROW_FAILURE))
        else:
            self._refused.append(RefusedRow(item, failure, now))

    def record_request(self) -> None:
        if len(self._refused) >= MAX_AMBIGUOUS_ERRORS:
            self._probes_sent += 1

    def record_answer(self, attempt_number: int, sent_at: float) -> None:
        """Fail the rows that were refused before this answered request was sent, since the endpoint still works."""
        self._latest_answered_attempt = max(self._latest_answered_attempt, attempt_number)
        while self._refused and self._refused[0].refused_at <= sent_at:
            refused = self._refused.pop(0)
            self._probes_sent = 0
            self._blame_row(refused.item, with_kind(refused.failure, FailureKind.ROW_FAILURE))

    def resolve(self) -> list[RefusedRow]:
        """Decide about the waiting rows when no other row can be tried.

        Return them if the endpoint is to blame. Otherwise fail them, and return an empty list.
        """
        refused_rows = self._refused
        self._refused = []
        if not refused_rows:
            return []
        first = refused_rows[0]
        later_row_was_answered = self._latest_answered_attempt > first.item.latest_attempt
        is_isolated = len(refused_rows) < MAX_AMBIGUOUS_ERRORS or later_row_was_answered
        endpoint_works = self._latest_answered_attempt and is_isolated and not self._probes_sent
        if not endpoint_works or first.failure.stop_reason == "credit":
            return refused_rows
        for refused in refused_rows:
            # The row is the likely cause, but that is not proved, so the next run tries it again.
            self._blame_row(refused.item, with_kind(refused.failure, FailureKind.TRANSIENT))
        return []

    def _blame_row(self, item: WorkItem, failure: CallFailure) -> None:
        self._refusal_router.reroute_or_fail(item, Refusal(failure), self._endpoint)


def resolve_batch_failure(failure: CallFailure, *, batch_has_answers: bool) -> CallFailure:
    """Turn an ambiguous error into a row failure if other lines of the same batch were answered."""
    if batch_has_answers and may_concern_row(failure):
        return with_kind(failure, FailureKind.ROW_FAILURE)
    return failure


def may_concern_row(failure: CallFailure) -> bool:
    """Return whether a batch line's error may be about the row. Credit can run out partway through a batch."""
    return failure.is_ambiguous and failure.stop_reason != "credit"


def with_kind(failure: CallFailure, kind: FailureKind) -> CallFailure:
    return CallFailure(kind, failure.code, failure.message)
