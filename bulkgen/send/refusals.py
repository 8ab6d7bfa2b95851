"""Tries a row at the job's other endpoints before blaming it for what one endpoint refused or left empty.

Endpoints differ in their context windows, their filters and the parameters that they take, so one refusal says little
about the row.
"""

from bulkgen.providers.errors import TRUNCATED
from bulkgen.providers.reply import CallFailure, Reply
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.routes import Routes
from bulkgen.send.work_item import Refusal, WorkItem


class RefusalRouter:
    """Sends a refused row to each endpoint that serves it, standbys included, and fails it when none is left.

    A refusal that was billed gets the row only one more endpoint, so that its cost does not grow with their number.
    """

    def __init__(self, queue: SendQueue, routes: Routes, outcomes: OutcomeTracker) -> None:
        self._queue = queue
        self._pools = routes.pools
        self._outcomes = outcomes

    def handle_row_failure(self, item: WorkItem, reply: Reply, endpoint: Endpoint) -> None:
        """Handle a reply that would fail the row at once if the job had one endpoint."""
        failure = reply.failure
        assert failure
        if failure.code == TRUNCATED.code:  # The same limit would cut the answer off anywhere.
            self._outcomes.fail(item, failure, reply.http_status)
            return
        endpoint.refusals.on_refusal(failure)
        was_billed = bool(reply.usage or reply.maybe_billed) or (reply.http_status or 0) < 300
        self.reroute_or_fail(item, Refusal(failure, reply.http_status, was_billed), endpoint)

    def reroute_or_fail(self, item: WorkItem, refusal: Refusal, endpoint: Endpoint) -> None:
        tried = (*item.routing.refused_by, endpoint.index)
        if not (self._pools[item.route].find_untried(item, tried) and self._reroute(item, refusal, tried)):
            self._outcomes.fail(item, refusal.failure, refusal.http_status)

    def reroute_empty(self, item: WorkItem, failure: CallFailure) -> bool:
        """Queue a row that keeps getting empty replies for a healthy endpoint that it has not tried, if any."""
        tried = (*item.routing.refused_by, *item.routing.failed_endpoints)
        untried = self._pools[item.route].find_untried(item, tried)
        if all(endpoint.retired or endpoint.health.is_down for endpoint in untried):
            return False
        return self._reroute(item, Refusal(failure, None, was_billed=True), tried)

    def fail_unroutable(self, item: WorkItem) -> None:
        """Fail a refused row whose other endpoints are unavailable. The next run tries again if that cost nothing."""
        refusal = item.routing.refusal
        assert refusal
        self._outcomes.fail(item, refusal.failure, refusal.http_status, is_conclusive=refusal.was_billed)

    def _reroute(self, item: WorkItem, refusal: Refusal, tried: tuple[int, ...]) -> bool:
        routing = item.routing
        if refusal.was_billed and routing.has_billed_refusal:
            return False
        routing.has_billed_refusal = routing.has_billed_refusal or refusal.was_billed
        routing.refusal = refusal
        routing.refused_by = tried
        routing.avoided_endpoint = tried[-1]
        routing.pinned_endpoint = None
        item.retries.last_failure = None  # The row is sent even if it has used its attempts.
        self._queue.put(item)
        return True
