"""A lock on object storage, made of conditional writes.

The holder rewrites the lease several times in each term. A rival takes it over only after seeing it unchanged for
a whole term, so no two clocks are compared. A holder that cannot renew pauses sooner than that, and a later
renewal, being conditional, proves that nobody took over in between.
"""

import json
import threading
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from bulkgen.errors import JobError, LockedError
from bulkgen.runtime import CancelCheck

RENEWALS_PER_TERM = 6
SAFE_SHARE_OF_TERM = 0.75
# S3 refuses a client whose clock is out by more, so a lease that looks this much overdue is overdue.
MAX_SKEW = timedelta(minutes=15)
POLL_S = 0.5
CONFLICT = (AlreadyExistsError, PreconditionError)


class StoredLease(NamedTuple):
    holder: str
    term_s: float
    e_tag: str
    written_at: datetime

    @property
    def age(self) -> timedelta:
        """By our clock against the store's."""
        return datetime.now(UTC) - self.written_at


class Lease:
    def __init__(self, store: Any, key: str, output: str, term_s: float) -> None:
        self._store, self._key, self._output, self._term_s = store, key, output, term_s
        self._holder = uuid.uuid4().hex
        self._version: Any = "create"
        self._writes = 0
        self._valid_until = 0.0
        self._lost = False
        self._writing = threading.Lock()
        self._released = threading.Event()

    def acquire(self, check_cancelled: CancelCheck) -> None:
        taken = LockedError(f"Another run holds {self._output}. Wait for it to end.")
        if found := self._read():
            overdue = found.age > MAX_SKEW + timedelta(seconds=found.term_s)
            expires_at = time.monotonic() + (0 if overdue else found.term_s)
            while time.monotonic() < expires_at:
                check_cancelled()
                time.sleep(POLL_S)
                if self._store.head(self._key)["e_tag"] != found.e_tag:
                    raise taken
            self._version = {"e_tag": found.e_tag}
        if not self._write(self._term_s):
            raise taken
        threading.Thread(target=self._keep, daemon=True, name="bulkgen-lease").start()

    def has_lapsed(self) -> bool:
        if self._lost:
            raise LockedError(f"This run lost its lease on {self._output}, so it stopped and published nothing more.")
        return time.monotonic() >= self._valid_until

    def renew(self) -> None:
        with self._writing:
            self._lost = self._lost or not self._write(self._term_s)

    def seems_held(self) -> bool:
        """This does compare clocks, and so is only for telling people."""
        found = self._read()
        return found is not None and found.term_s > max(0, found.age.total_seconds())

    def release(self) -> None:
        """A delete cannot be conditional, so the lease is left with a term of zero."""
        self._released.set()
        with self._writing, suppress(BaseError, OSError):
            self._lost = True
            self._write(0)

    def _keep(self) -> None:
        while not self._released.wait(self._term_s / RENEWALS_PER_TERM):
            with suppress(BaseError, OSError):  # `has_lapsed` notices if this goes on for too long
                self.renew()

    def _read(self) -> StoredLease | None:
        try:
            result = self._store.get(self._key)
        except FileNotFoundError:
            return None
        meta = result.meta
        with suppress(ValueError, TypeError, KeyError):
            lease = json.loads(bytes(result.bytes()))
            return StoredLease(lease["holder"], float(lease["term_s"]), meta["e_tag"], meta["last_modified"])
        raise JobError(f"{self._output}.lease is not a lease of bulkgen, and is left alone. Move it, or set output.")

    def _write(self, term_s: float) -> bool:
        """False if another has written the lease since we did."""
        started, self._writes = time.monotonic(), self._writes + 1
        content = json.dumps({"holder": self._holder, "write": self._writes, "term_s": term_s}).encode()
        try:
            e_tag = self._store.put(self._key, content, mode=self._version)["e_tag"]
        except CONFLICT:
            found = self._read()
            if not found or found.holder != self._holder:
                return False
            # The rival was our own earlier write, whose reply was lost.
            self._version = {"e_tag": found.e_tag}
            return self._write(term_s)
        self._version, self._valid_until = {"e_tag": e_tag}, started + term_s * SAFE_SHARE_OF_TERM
        return True
