"""The routes of a run. A request's purpose selects its route, and each route has a pool of endpoints.

The job's own requests take the route whose name is empty. The scheduler, `[limits]`, the budget and the ledger are the
same for all routes.
"""

from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.reply import CallFailure
from bulkgen.records import ESCALATE, JUDGE, Attempt
from bulkgen.send import stops
from bulkgen.send.endpoints import Endpoint, EndpointPool
from bulkgen.send.outcomes import MAX_CONSECUTIVE_REFUSALS, MAX_FAILURES_BEFORE_FIRST_ANSWER
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem

# No new row is started while this many wait for a route that works.
MAX_BACKLOG_ROWS = 256


class Routes:
    """Holds the pool of each route, and keeps the run from buying answers that a later route cannot deal with."""

    def __init__(self, job: PreparedJob, endpoints: list[Endpoint], stop_controller: StopController) -> None:
        self.endpoints = endpoints
        self._stop_controller = stop_controller
        # The pools get the budget and the shared limits in this order, so that started rows are finished first.
        self.pools: dict[str, EndpointPool] = {}
        for route in (JUDGE, ESCALATE, ""):
            members = [endpoint for endpoint in endpoints if endpoint.config.route == route]
            if not members:
                continue
            is_default_model = job.is_default_model if not route else lambda model: model == job.config.prompts.model
            self.pools[route] = EndpointPool(members, stop_controller, is_default_model)
        self.job_pool = self.pools[""]
        self.later_routes = [route for route in self.pools if route]
        self._has_answered: set[str] = set()
        # The rows that each route has given an unusable reply since its last usable one.
        self._unanswered_rows: dict[str, set[int]] = {route: set() for route in self.later_routes}

    def find_origin(self, reply: Attempt) -> Endpoint:
        """Return the endpoint that gave a stored answer or tool call, or else the one that is most like it."""
        return self.pools.get(ESCALATE if reply.is_escalated else "", self.job_pool).find_origin(reply)

    def max_backlog(self, route: str) -> int:
        """Return how many rows may wait for a route before the run starts no more."""
        is_working = route in self._has_answered and not self.pools[route].are_all_down
        return MAX_BACKLOG_ROWS if is_working else MAX_FAILURES_BEFORE_FIRST_ANSWER

    def record_answer(self, route: str) -> None:
        self._has_answered.add(route)
        self._unanswered_rows[route].clear()

    def record_unusable_reply(self, item: WorkItem, failure: CallFailure) -> None:
        """Count a refusal or a reply of no use, and stop the run if the route gives one for every row."""
        if item.planned.has_failed:
            return  # The row may be the cause, and must not stop every run.
        route = item.route
        rows = self._unanswered_rows[route]
        rows.add(item.planned.row)
        max_rows = MAX_CONSECUTIVE_REFUSALS if route in self._has_answered else MAX_FAILURES_BEFORE_FIRST_ANSWER
        if len(rows) >= max_rows:
            stop = stops.for_all_failing(f"The requests of {max_rows} rows in a row", failure)
            self._stop_controller.request_stop(stops.for_route(stop, route))

    def close(self) -> None:
        for endpoint in self.endpoints:
            endpoint.close()
