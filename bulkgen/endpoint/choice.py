"""Which endpoints a request may go to. A pure function of how each stands."""

from collections.abc import Sequence
from typing import NamedTuple


class Standing(NamedTuple):
    place: int
    # It is not retired, and can be asked for the request's model.
    is_usable: bool
    # It is in an outage, and takes only a probe now and then.
    is_resting: bool
    is_standby: bool
    in_flight: int


def choose(standings: Sequence[Standing], stays_at: int | None = None, avoids: int | None = None) -> list[int]:
    """Their places, best first. The first with room gets it.

    A conversation `stays_at` its endpoint while that lives. A request `avoids` the one that has just failed it.
    """
    usable = [each for each in standings if each.is_usable]
    if any(each.place == stays_at and not each.is_resting for each in usable):
        return [each.place for each in usable if each.place == stays_at]
    if any(not (each.is_standby or each.is_resting) for each in usable):
        usable = [each for each in usable if not each.is_standby]
    is_under_way = stays_at is not None or avoids is not None
    well = [each for each in usable if not each.is_resting]
    if is_under_way and well:  # only fresh rows are risked on probes
        usable = [each for each in well if each.place != avoids] or well
    return [each.place for each in sorted(usable, key=lambda each: (not each.is_resting, each.in_flight))]
