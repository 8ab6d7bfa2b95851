"""The rows that wait to be sent: fresh ones from the spool, and those that come round again."""

import heapq
import math
from itertools import count

from msgspec import structs

from bulkgen.decide import DONE, KEPT
from bulkgen.journal.journal import Journal
from bulkgen.journal.queue import Queue, Queued
from bulkgen.plan.survey import Survey
from bulkgen.prompts.request import decode_request, measure, with_fields
from bulkgen.providers import Profile
from bulkgen.send.ticket import Ticket
from bulkgen.text import Json, encode_json
from bulkgen.wire.chat import wire_body


class Backlog:
    def __init__(self, survey: Survey, journal: Journal, profile: Profile, overrides: Json | None) -> None:
        """`overrides` are the chat fields of a retry, and None in any other run."""
        self._journal, self._profile, self._overrides = journal, profile, overrides
        self._images = survey.kit.images if survey.job.images else None
        self._format = survey.kit.answer_format(profile)
        self._queue = Queue(journal)
        self._waiting: list[tuple[float, int, Ticket]] = []
        self._order = count()

    def __bool__(self) -> bool:
        return bool(self._queue or self._waiting)

    @property
    def next_due(self) -> float:
        return self._waiting[0][0] if self._waiting else math.inf

    def put(self, ticket: Ticket, due: float) -> None:
        ticket.body = b""
        heapq.heappush(self._waiting, (due, next(self._order), ticket))

    def take(self, now: float, *, probing: bool, most_waiting: int) -> Ticket | None:
        """No fresh row is drawn while `most_waiting` others wait.

        A probe is a fresh row from the far end, since the fault may lie with these rows and their neighbours.
        """
        has_room = len(self._waiting) < most_waiting
        if probing and has_room and self._queue:
            return self._ticket(self._queue.take_last())
        if self._waiting and self._waiting[0][0] <= now:
            return heapq.heappop(self._waiting)[2]
        return self._ticket(self._queue.take_first()) if has_room and self._queue else None

    def _ticket(self, queued: Queued) -> Ticket:
        request = decode_request(queued.body)
        ticket = Ticket(queued.request, queued.id, request, request.max_tokens, queued.data, queued.code is not None)
        ticket.renews = queued.fate in (DONE, KEPT)
        if self._overrides:
            ticket.request = with_fields(request, self._overrides)
            ticket.failure_stands = bool(queued.rules) and ticket.request != request
        # A retry of a failure that stood, or of a good answer, is asked afresh. All else goes on from its last turn.
        if queued.turn and not (self._overrides is not None and (queued.rules or ticket.renews)):
            reply = ticket.reply = self._journal.attempt(queued.turn)
            if reply.talk and (queued.code == "invalid_output" or queued.turn == queued.answer):
                reply.talk = structs.replace(reply.talk, repairs=0)
        return ticket

    def prepare(self, ticket: Ticket) -> None:
        """Give the ticket the bytes to send. Raises RowError."""
        body = wire_body(ticket.request, ticket.talk.messages if ticket.talk else [], self._profile, self._format)
        if self._images:
            body["messages"] = self._images.inlined(body["messages"])
        ticket.body = encode_json(body)
        ticket.size, ticket.images = measure(body) if b'"image_url"' in ticket.body else (len(ticket.body), 0)
