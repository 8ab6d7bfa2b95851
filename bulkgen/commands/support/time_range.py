"""The time range between the options `since` and `until`."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from bulkgen.config import parsers
from bulkgen.errors import JobError, option_name

DATE_ONLY = re.compile(r"\d{4}[-/.]?\d\d[-/.]?\d\d")


class TimeRange(NamedTuple):
    """The time from `since` up to, but not including, `until`. Either end can be open."""

    since: datetime | None = None
    until: datetime | None = None

    @classmethod
    def parse(cls, since: date | str | None, until: date | str | None, now: float) -> "TimeRange":
        """Read each end as a date, a time or an age. If `until` is a date, the time range includes all of that day."""
        start = _parse_time("since", str(since), now) if since else None
        end = _parse_time("until", str(until), now) if until else None
        if end and DATE_ONLY.fullmatch(str(until).strip()):
            with suppress(OverflowError):
                end += timedelta(days=1)
        if start and end and start >= end:
            raise JobError(f"{option_name('since', str(since))} is not before {option_name('until', str(until))}.")
        return cls(start, end)

    @property
    def is_bounded(self) -> bool:
        return bool(self.since or self.until)

    def includes(self, timestamp: float) -> bool:
        if self.since and timestamp < self.since.timestamp():
            return False
        return self.until is None or timestamp < self.until.timestamp()


def _parse_time(option: str, text: str, now: float) -> datetime:
    """Read a date, a time or an age. A time without a zone is in UTC, like the output's `changed_at`."""
    with suppress(ValueError):
        iso_text = re.sub(r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3", text.strip().upper())
        parsed = datetime.fromisoformat(iso_text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC)
    with suppress(ValueError, OverflowError):
        # An age needs a unit, so that a year such as 2026 is not read as a number of seconds.
        if text.strip()[-1:].isalpha():
            return datetime.fromtimestamp(now, UTC) - timedelta(seconds=parsers.parse_duration(text))
    raise JobError(
        f'{option_name(option)} must be a date (2026-03-31), a time (2026-03-31T06:00Z) or an age (24h), not "{text}".'
    )
