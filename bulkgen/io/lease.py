"""A lock on object storage, built from conditional writes.

The holder rewrites the lease several times in each term. Another run takes the lease over only after seeing it
unchanged for a whole term, so no two clocks are compared. A holder that cannot renew pauses sooner than that. If a
later renewal succeeds, it proves that nobody took over in between, because the write is conditional.

People delete leases that look stale. The holder therefore looks for its lease every second and puts it back, and a run
that finds no lease waits a few seconds for one to reappear. Only an output's first run waits, as the lease then stays.
"""

import itertools
import json
import math
import threading
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, LockedError

RENEWALS_PER_TERM = 6
# The holder relies on the lease for only this share of the term after a write.
SAFE_SHARE_OF_TERM = 0.75
# S3 refuses a client whose clock is further out than this, so a lease that looks this long expired really is expired.
MAX_CLOCK_SKEW = timedelta(minutes=15)
POLL_INTERVAL_S = 0.5
RESTORE_INTERVAL_S = 1.0
MISSING_LEASE_WAIT_S = 3.0
CONFLICT_ERRORS = (AlreadyExistsError, PreconditionError)


class StoredLease(NamedTuple):
    """The lease object as it was read from the store."""

    holder: str
    term_s: float
    e_tag: str
    written_at: datetime

    @property
    def age(self) -> timedelta:
        """Return the time since the last write. This compares the local clock with the store's, so it may be wrong."""
        return datetime.now(UTC) - self.written_at

    @property
    def wait_s(self) -> float:
        """Return how long the lease must be seen unchanged before it may be taken over."""
        is_surely_expired = self.age > MAX_CLOCK_SKEW + timedelta(seconds=self.term_s)
        return 0 if is_surely_expired else self.term_s


class Lease:
    """The lease on one output. Once it is acquired, a background thread renews it until it is released."""

    def __init__(self, store: Any, key: str, output_url: str, term_s: float) -> None:
        self._store = store
        self._key = key
        self._output_url = output_url
        self._term_s = term_s
        self._holder = uuid.uuid4().hex
        # The next write succeeds only if there is no lease ("create"), or if the lease still has the given ETag.
        self._put_mode: Any = "create"
        self._write_count = 0
        self._valid_until = 0.0
        self._is_lost = False
        self._write_lock = threading.Lock()
        self._released = threading.Event()

    def acquire(self, check_cancelled: CancelCheck) -> None:
        """Take the lease, first waiting out the term of any earlier one. Raise LockedError if its holder is alive."""
        locked_error = LockedError(f"Another run holds the lock on {self._output_url}. Wait for it to end.")
        existing = self._read()
        expires_at = time.monotonic() + (existing.wait_s if existing else MISSING_LEASE_WAIT_S)
        while time.monotonic() < expires_at:
            check_cancelled()
            time.sleep(POLL_INTERVAL_S)
            current = self._read()
            if current and not (existing and current.e_tag == existing.e_tag):
                raise locked_error
            if existing and not current:
                expires_at = max(expires_at, time.monotonic() + MISSING_LEASE_WAIT_S)
            existing = current
        if existing:
            self._put_mode = {"e_tag": existing.e_tag}
        if not self._write(self._term_s):
            raise locked_error
        threading.Thread(target=self._renew_until_released, daemon=True, name="bulkgen-lease").start()

    def has_lapsed(self) -> bool:
        """Return whether the last renewal is too old to rely on. Raise LockedError if another run has taken over."""
        if self._is_lost:
            raise LockedError(
                f"This run lost its lease on {self._output_url}, so it stopped and wrote nothing more. Check whether "
                "another run has taken over, and otherwise run again."
            )
        return time.monotonic() >= self._valid_until

    def renew(self) -> None:
        with self._write_lock:
            if not self._is_lost:
                self._is_lost = not self._write(self._term_s)

    def appears_held(self) -> bool:
        """Return whether any run seems to hold the lease. This compares clocks, so use it only for reporting."""
        existing = self._read()
        return existing is not None and existing.term_s > max(0, existing.age.total_seconds())

    def release(self) -> None:
        """Give up the lease by setting its term to zero. It is not deleted, because a delete cannot be conditional."""
        self._released.set()
        with self._write_lock, suppress(BaseError, OSError):
            self._is_lost = True
            self._write(0)

    def _renew_until_released(self) -> None:
        interval_s = self._term_s / RENEWALS_PER_TERM
        checks_per_renewal = math.ceil(interval_s / RESTORE_INTERVAL_S)
        for check in itertools.count(1):
            if self._released.wait(interval_s / checks_per_renewal):
                return
            with suppress(BaseError, OSError, JobError):  # `has_lapsed` notices if renewals keep failing.
                if check % checks_per_renewal == 0 or self._read() is None:
                    self.renew()

    def _read(self) -> StoredLease | None:
        try:
            result = self._store.get(self._key)
        except FileNotFoundError:
            return None
        metadata = result.meta
        with suppress(ValueError, TypeError, KeyError):
            content = json.loads(bytes(result.bytes()))
            return StoredLease(
                holder=content["holder"],
                term_s=float(content["term_s"]),
                e_tag=metadata["e_tag"],
                written_at=metadata["last_modified"],
            )
        raise JobError(
            f"{self._output_url}.lease is not a lease of bulkgen, so it was not overwritten. Move it, or set "
            "output to another file."
        )

    def _write(self, term_s: float) -> bool:
        """Write the lease conditionally. Return False if another run has written it in the meantime."""
        started_at = time.monotonic()
        self._write_count += 1  # The count makes each write's content, and so its ETag, different.
        content = json.dumps({"holder": self._holder, "write": self._write_count, "term_s": term_s}).encode()
        try:
            e_tag = self._store.put(self._key, content, mode=self._put_mode)["e_tag"]
        except CONFLICT_ERRORS:
            existing = self._read()
            # Once the lease has lapsed, another run may have come and gone before it was deleted.
            if not existing and self._put_mode != "create" and started_at < self._valid_until:
                self._put_mode = "create"
                return self._write(term_s)
            if not existing or existing.holder != self._holder:
                return False
            # The conflict was with an earlier write of this run, whose reply was lost.
            self._put_mode = {"e_tag": existing.e_tag}
            return self._write(term_s)
        self._put_mode = {"e_tag": e_tag}
        self._valid_until = started_at + term_s * SAFE_SHARE_OF_TERM
        return True
