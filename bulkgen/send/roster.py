"""The run's endpoints together: where a row may go, and what it means when one fails."""

from collections.abc import Callable

from bulkgen.endpoint.choice import Standing, choose
from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.send.brake import Brake
from bulkgen.send.ticket import Ticket
from bulkgen.summary import EXIT_BY_STOP, Stop


class Roster:
    def __init__(self, endpoints: list[Endpoint], brake: Brake, is_own_model: Callable[[str], bool]) -> None:
        self.endpoints, self._brake, self._is_own_model = endpoints, brake, is_own_model
        self.has_several = len(endpoints) > 1
        # By place, those that have been down for longer than the job's patience.
        self._given_up: dict[int, Stop] = {}
        self._is_plain = not self.has_several and endpoints[0].site.model is None

    def options(self, ticket: Ticket) -> list[Endpoint]:
        if self._is_plain:
            return self.endpoints
        model = ticket.request.model
        is_own, standings = self._is_own_model(model), []
        for each in self.endpoints:
            is_usable = not each.retired and each.site.takes(model, is_the_job_s=is_own)
            standings.append(Standing(each.place, is_usable, each.health.down, each.site.standby, each.pacer.in_flight))
        stays_at = next((each.place for each in self.endpoints if each.site.name == ticket.stays_at), None)
        chosen = [self.endpoints[place] for place in choose(standings, stays_at, ticket.avoids)]
        return [] if all(map(self._why_lost, chosen)) else chosen

    def _why_lost(self, endpoint: Endpoint) -> Stop | None:
        """Why no row should wait for it, if none should. Rows that have other options may still probe it."""
        if not endpoint.health.down:
            self._given_up.pop(endpoint.place, None)
        return endpoint.retired or self._given_up.get(endpoint.place)

    def has_other_for(self, ticket: Ticket, endpoint: Endpoint) -> bool:
        return self.has_several and any(each is not endpoint and not each.health.down for each in self.options(ticket))

    def has_standby_for(self, ticket: Ticket) -> bool:
        untried = (each for each in self.endpoints if each.place not in ticket.faulted_at)
        return any(each.site.standby and not (each.retired or each.health.down) for each in untried)

    def has_idle_besides(self, options: list[Endpoint]) -> bool:
        """Whether a row behind this one might go where this one may not."""
        return self.has_several and any(
            not (each in options or each.retired or each.health.down or each.site.standby) for each in self.endpoints
        )

    def stop_for(self, ticket: Ticket) -> Stop | None:
        """For a row with no option. None if no endpoint ever could take it."""
        able = (each for each in self.endpoints if each.site.takes(ticket.request.model, is_the_job_s=False))
        return next(filter(None, map(self._why_lost, able)), None)

    @property
    def are_all_down(self) -> bool:
        return all(each.health.down or each.retired for each in self.endpoints)

    def retire(self, endpoint: Endpoint, stop: Stop) -> None:
        """With none left the run stops, for a reason that needs a person if there is one."""
        if endpoint.site.name:
            stop = stop._replace(message=f"Endpoint {endpoint.site.name}: {stop.message}")
        endpoint.retired = endpoint.retired or stop
        if all(each.retired for each in self.endpoints):
            self._brake.halt(self._gravest(stop))

    def lose_patience(self, endpoint: Endpoint, stop: Stop, now: float) -> None:
        """One in an outage is rested for as long as any other may yet answer."""
        if stop.reason != "outage":
            self.retire(endpoint, stop)
        elif all(each.retired or now >= each.health.gives_up_at() for each in self.endpoints):
            self._brake.halt(self._gravest(stop))
        else:
            self._given_up[endpoint.place] = stop._replace(message=f"Endpoint {endpoint.site.name}: {stop.message}")

    def _gravest(self, last: Stop) -> Stop:
        reasons = [each.retired for each in self.endpoints if each.retired]
        return min([*reasons, last], key=lambda stop: EXIT_BY_STOP[stop.reason])

    def close(self) -> None:
        for endpoint in self.endpoints:
            endpoint.close()
