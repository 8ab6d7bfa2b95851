"""The time between `--since` and `--until`."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from bulkgen.config import parsers
from bulkgen.errors import JobError


class Period(NamedTuple):
    since: datetime | None = None
    # The first moment that is left out.
    until: datetime | None = None

    @classmethod
    def of(cls, since: str | None, until: str | None, now: datetime) -> "Period":
        """A date as `until` takes in the whole of that day."""
        period = cls(
            _moment("--since", since, now) if since else None, _moment("--until", until, now) if until else None
        )
        if period.until and re.fullmatch(r"\d{4}[-/.]?\d\d[-/.]?\d\d", (until or "").strip()):
            with suppress(OverflowError):
                period = period._replace(until=period.until + timedelta(days=1))
        if period.since and period.until and period.since >= period.until:
            raise JobError(f"--since {since} is not before --until {until}.")
        return period

    def holds(self, timestamp: float) -> bool:
        is_early = self.since and timestamp < self.since.timestamp()
        return not (is_early or (self.until and timestamp >= self.until.timestamp()))


def _moment(flag: str, text: str, now: datetime) -> datetime:
    """A time with no zone is UTC, as `changed_at` is."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(re.sub(r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3", text.strip().upper()))
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    with suppress(ValueError, OverflowError):
        if text.strip()[-1:].isalpha():  # a bare 2026 is not an age
            return now - timedelta(seconds=parsers.duration(text))
    raise JobError(f'{flag} must be a date (2026-03-31), a time (2026-03-31T06:00Z) or an age (24h), not "{text}".')
