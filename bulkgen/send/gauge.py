"""Reads the state of the loop, for the progress bar and the summary."""

from collections import Counter

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.send.admission import Admission
from bulkgen.send.sitting import Sitting


class Gauge:
    def __init__(self, sitting: Sitting, admission: Admission) -> None:
        self._sitting, self._admission, self._endpoints = sitting, admission, sitting.roster.endpoints
        self._holds: Counter[str] = Counter()

    def show(self) -> None:
        progress, books = self._sitting.progress, self._sitting.accounts.books
        progress.cost_usd, progress.tokens = books.cost_usd, books.tokens
        progress.unpriced, progress.in_flight = books.unpriced, self._admission.in_flight
        progress.held_by = self._sitting.brake.hindered_by or self._admission.held_by
        progress.found_per_second = self._endpoints[0].pacer.finding.per_second
        progress.endpoints = {each.site.name: _doing(each) for each in self._endpoints if each.site.name}
        self._holds[progress.held_by] += 1
        self._sitting.observer.progress(progress)

    def mostly_held_by(self) -> str | None:
        return next((name for name, readings in self._holds.most_common(2) if name and readings > 1), None)


def _doing(endpoint: Endpoint) -> str:
    if endpoint.retired:
        return "retired"
    if endpoint.health.down:
        return "resting"
    return (
        "standing by"
        if endpoint.site.standby and not endpoint.pacer.in_flight
        else f"{endpoint.pacer.in_flight} in flight"
    )
