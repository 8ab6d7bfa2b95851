"""Gathers like rows into packs just before they are sent, and regroups the rows that a pack left without an answer.

A pack is a `WorkItem` with `members`. It goes wherever a row goes, but where a row would fail, a pack is split.
`providers/packs.py` has the format of its request and of its reply.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.errors import option_name
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import read_prompt
from bulkgen.providers.packs import (
    ITEM_MISSING,
    PACK_CUT_OFF,
    PACK_UNREADABLE,
    pack_key,
    pack_request,
    split_count,
    split_usage,
)
from bulkgen.providers.reply import CallFailure
from bulkgen.records import Attempt, BatchLine
from bulkgen.runtime import Observer
from bulkgen.send.queue import SendQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.text import encode_json, shorten

# To bound memory, the oldest pack is sent before it is full while more than this waits for like rows.
MAX_HELD_ROWS = 10_000
MAX_HELD_BYTES = 32 << 20
# The size is halved when most of this many recent packs have failed. Failures come back first, so a few are not enough.
RECENT_PACKS = 16
MIN_FAILED_PACKS = 5
# After this many requests at a lower size, one larger pack is tried. The gap doubles for as long as those fail.
REQUESTS_BETWEEN_TRIALS = 32

# Rows share a pack if they have the same `pack_key`, sample numbers and `max_pack_size`.
_GroupKey = tuple[str, tuple[str, ...], int]


class PackSize:
    """The size of new packs. It falls while most of them fail, and rises again once a larger one is answered."""

    def __init__(self, configured: int, observer: Observer) -> None:
        self._configured = configured
        self._observer = observer
        self._size = configured
        self._recent_failures: deque[bool] = deque(maxlen=RECENT_PACKS)
        self._has_answers = False
        self._has_warned = False
        self._trial: WorkItem | None = None
        self._requests_between_trials = REQUESTS_BETWEEN_TRIALS
        self._requests_since_trial = 0

    def limit(self, max_pack_size: int) -> int:
        """Return the size of the next pack of rows that have this bound."""
        if max_pack_size:
            return min(max_pack_size, self._size)
        is_trial_due = self._requests_since_trial >= self._requests_between_trials
        return min(2 * self._size, self._configured) if is_trial_due else self._size

    def record_request(self, call: WorkItem) -> None:
        if len(call.members) > self._size:
            self._trial = call
            self._requests_since_trial = 0
            self._requests_between_trials *= 2
        elif self._size < self._configured:
            self._requests_since_trial += 1

    def record_result(self, pack: WorkItem, failure: CallFailure | None, *, has_answers: bool) -> None:
        """Learn from a pack's result. It may have failed although some of its rows have answers."""
        rows = len(pack.members)
        self._has_answers = self._has_answers or has_answers
        # A smaller pack is usually in search of a bad row, and so says little, unless the model has never managed one.
        is_never_answered = not self._has_answers and failure in (PACK_UNREADABLE, PACK_CUT_OFF)
        if pack is self._trial and failure is None:
            self._requests_between_trials = REQUESTS_BETWEEN_TRIALS
            self._resize(max(rows, self._size))
        elif rows <= self._size and (rows > self._size / 2 or is_never_answered):
            self._recent_failures.append(failure is not None)
            failed = sum(self._recent_failures)
            if failure and failed >= MIN_FAILED_PACKS and failed > len(self._recent_failures) / 2:
                self._warn_once(failure)
                self._resize(_halve(rows))

    def _resize(self, size: int) -> None:
        self._size = size
        self._recent_failures.clear()
        self._requests_since_trial = 0

    def _warn_once(self, failure: CallFailure) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._observer.warn(
                f"Most packs of {self._size} rows failed, so this run sends smaller ones. If that happens in every "
                f"run, lower {option_name('pack')}. ({failure.code}: {shorten(failure.message, 200)})"
            )


class Packer:
    """Holds rows until there are enough like ones for a pack."""

    def __init__(self, job: PreparedJob, queue: SendQueue, size: PackSize) -> None:
        self._template = job.request_template
        self._sample_indexes = _find_sample_indexes(job.config)
        self._queue = queue
        self.size = size
        # Each row is held with its size in bytes. The group that has waited longest comes first.
        self._groups: dict[_GroupKey, list[tuple[WorkItem, int]]] = {}
        self._held_rows = 0
        self._held_bytes = 0

    def __bool__(self) -> bool:
        """Return whether any row is being held."""
        return bool(self._groups)

    def add(self, item: WorkItem) -> WorkItem | None:
        """Take a row, and return a call if one is ready: a pack, or a row that goes alone."""
        request_key = pack_key(item.request, self._template) if _may_be_packed(item) else None
        if request_key is None:
            return item
        samples = tuple(item.id.split("/")[index] for index in self._sample_indexes)
        key = (request_key, samples, item.max_pack_size)
        group = self._groups.setdefault(key, [])
        messages = item.request.messages
        if group:
            messages[:-1] = group[0][0].request.messages[:-1]  # These are equal, so one copy is enough.
        row_bytes = len(encode_json(messages[-1:] if group else messages)) + len(item.input_row or b"")
        group.append((item, row_bytes))
        self._held_rows += 1
        self._held_bytes += row_bytes
        if len(group) >= self.size.limit(item.max_pack_size):
            return self._take(key)
        return self.flush() if self._held_rows > MAX_HELD_ROWS or self._held_bytes > MAX_HELD_BYTES else None

    def flush(self) -> WorkItem | None:
        """Return a call for the rows that have waited longest, even if they are few, or None if no row is held."""
        return self._take(next(iter(self._groups))) if self._groups else None

    def requeue_unanswered(self, pack: WorkItem, failures: Sequence[CallFailure | None]) -> None:
        """Queue the rows that a pack has not answered. `failures` has an entry for each of its rows."""
        unanswered = [(row, failure) for row, failure in zip(pack.members, failures, strict=True) if failure]
        for row, failure in unanswered:
            self._requeue(row, pack, 1 if failure == ITEM_MISSING else _halve(len(pack.members)))
        # A few missing items are not due to the pack's size.
        causes = [
            failure for _, failure in unanswered if failure != ITEM_MISSING or 2 * len(unanswered) > len(failures)
        ]
        self.size.record_result(pack, causes[0] if causes else None, has_answers=len(unanswered) < len(failures))

    def split(self, pack: WorkItem) -> None:
        """Queue the rows of a pack that has not been sent, to go in smaller ones."""
        for row in pack.members:
            self._requeue(row, pack, _halve(len(pack.members)))

    def _requeue(self, row: WorkItem, pack: WorkItem, max_pack_size: int) -> None:
        row.max_pack_size = max_pack_size
        row.is_batched = pack.is_batched
        if row.is_planned:
            self._queue.put(row)

    def _take(self, key: _GroupKey) -> WorkItem:
        group = self._groups[key]
        taken = group[: self.size.limit(key[-1])]
        del group[: len(taken)]
        if not group:
            del self._groups[key]
        self._held_rows -= len(taken)
        self._held_bytes -= sum(row_bytes for _, row_bytes in taken)
        call = make_pack([row for row, _ in taken])
        self.size.record_request(call)
        return call


def make_pack(rows: Sequence[WorkItem]) -> WorkItem:
    """Return the call for some like rows. A single row is its own call, and stays alone if it has to be sent again."""
    first = rows[0]
    if len(rows) == 1:
        first.max_pack_size = 1
        return first
    request = pack_request([row.request for row in rows])
    pack = WorkItem(first.planned, f"{first.id} and {len(rows) - 1} more", request, 0, members=tuple(rows))
    pack.is_batched = first.is_batched
    pack.first_batched_at = min((row.first_batched_at for row in rows if row.first_batched_at), default=None)
    pack.retries.failed_in_earlier_run = any(row.retries.failed_in_earlier_run for row in rows)
    return pack


def split_attempt(pack: WorkItem, whole: Attempt) -> list[Attempt]:
    """Return an attempt without a text for each row of a pack, with its share of the usage and of the reservation."""
    size = len(pack.members)
    shared = structs.replace(whole, call=whole.number, pack_size=size, reserved_usd=whole.reserved_usd / size)
    shared.text = None
    shared.reasoning = None
    shared.message = None
    # A batch may be collected by a run that has other prompts than the one that submitted it.
    prompts = [line.other_prompt for line in pack.payload.batch_lines] or [
        whole.other_prompt and read_prompt(row.request) for row in pack.members
    ]
    usages = split_usage(whole.usage, size)
    shares = zip(pack.members, prompts, usages, split_count(whole.reserved_tokens, size), strict=True)
    return [
        structs.replace(
            shared,
            number=number,
            row_id=row.id,
            usage=usage,
            reserved_tokens=reserved_tokens,
            first_batched_at=row.first_batched_at,
            other_prompt=prompt,
        )
        for number, (row, prompt, usage, reserved_tokens) in enumerate(shares, whole.number)
    ]


def split_line(pack: WorkItem, whole: BatchLine) -> list[BatchLine]:
    """Return a record for each row of a pack in a batch, with its share of the estimate and of the reservation."""
    size = len(pack.members)
    usages = split_usage(whole.estimated_usage, size)
    shares = zip(pack.members, usages, split_count(whole.reserved_tokens, size), strict=True)
    return [
        structs.replace(
            whole,
            request=row.planned.request,
            row=row.planned.row,
            row_id=row.id,
            is_private=row.is_private,
            max_tokens=row.max_tokens,
            first_batched_at=row.first_batched_at or whole.first_batched_at,
            estimated_usage=usage,
            reserved_usd=whole.reserved_usd / size,
            reserved_tokens=reserved_tokens,
            pack_position=position,
            pack_size=size,
        )
        for position, (row, usage, reserved_tokens) in enumerate(shares)
    ]


def _may_be_packed(item: WorkItem) -> bool:
    """Return whether the item is a row that needs a first answer, and has not had trouble of its own."""
    if item.members or item.route or item.conversation or item.max_pack_size == 1:
        return False
    # A row that ran out of attempts may well cause the same fault again, which would hold up its whole pack.
    has_run_out_of_attempts = item.planned.has_failed and not item.planned.is_failure_permanent
    return not (has_run_out_of_attempts or item.retries.attempts_used)


def _find_sample_indexes(config: JobConfig) -> list[int]:
    """Return which parts of a row's id, counted from its end, are sample numbers of this step or an earlier one."""
    earlier_steps = config.step.earlier if config.step else ()
    names = [*(name for step in earlier_steps for name in step.dimensions), *config.reading.dimensions]
    return [index - len(names) for index, name in enumerate(names) if name == "sample"]


def _halve(size: int) -> int:
    return (size + 1) // 2
