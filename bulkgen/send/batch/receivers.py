"""What becomes of a batch's lines as they come back."""

import asyncio
import math

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.facts.batch import BatchLine, SentBatch
from bulkgen.facts.row import GAVE_UP, Verdict
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.recorder import Recorder
from bulkgen.journal.steps import Step
from bulkgen.prompts.request import Recipe, Request
from bulkgen.send.accounts import Accounts
from bulkgen.send.batch.faults import as_the_row_s_own
from bulkgen.send.loop import TICK_S
from bulkgen.send.offers import Offers
from bulkgen.send.registrar import Registrar
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.wire.reply import FaultKind, Reply

# No more rows than this are with tools and checks at once.
MOST_AT_WORK = 500


class Archive:
    """Records results that no row of this run waits for. A later run finds them, and goes on from there."""

    def __init__(self, journal: Journal, accounts: Accounts, recorder: Recorder, run: Run) -> None:
        self._journal, self._accounts, self._recorder, self._run = journal, accounts, recorder, run
        self._rules, self._recipes = journal.memory().last_run.rules, journal.recipes()
        self._has_answers = False

    def begin(self, batch: SentBatch, *, has_answers: bool) -> None:
        self._has_answers = has_answers

    def take(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        recipe = self._recipes.get(batch.recipe) or Recipe()
        tools = [*recipe.params.get("tools", ()), *recipe.tools]
        request = self._journal.request(line.request) or Request(batch.model, [], {"tools": tools})
        ticket = Ticket(Step(0, line.row, line.request), line.row_id, request, line.max_tokens, None, has_failed=False)
        ticket.talk, ticket.is_private = line.talk, line.is_private
        offers = Offers(recipe.tools, has_rules=batch.has_rules)
        registrar = Registrar(self._accounts, self._recorder, offers, self._rules, self._run)
        _, attempt = registrar.record(ticket, self._accounts.open_line(ticket, batch, line), reply, endpoint)
        fault = reply.fault and as_the_row_s_own(reply.fault, batch_has_answers=self._has_answers)
        if fault and fault.kind is FaultKind.ROW_FAILURE and (self._has_answers or reply.usage):
            stands_by = self._rules.behind(fault.code, line.max_tokens)
            verdict = Verdict(attempt.number, GAVE_UP, self._run.number, 0, fault.code, fault.message, stands_by)
            self._recorder.judged(ticket.concerns, line.request, verdict)

    def give_back(self, line: BatchLine) -> None:
        """For a line that the provider never took."""
        self._accounts.give_up_line(line)

    async def catch_up(self) -> None:
        self._recorder.commit()
        await asyncio.sleep(0)


class Reception(Archive):
    """Hands each result to the row that waits for it, by way of `settle`."""

    def __init__(self, journal: Journal, sitting: Sitting, settler: Settler, endpoint: Endpoint) -> None:
        super().__init__(journal, sitting.accounts, sitting.recorder, sitting.run)
        self._sitting, self._settler, self._endpoint = sitting, settler, endpoint

    def begin(self, batch: SentBatch, *, has_answers: bool) -> None:
        super().begin(batch, has_answers=has_answers)
        self._settler.line_faults.begin(batch, has_answers=has_answers)

    def take(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        if ticket := self._sitting.backlog.ticket_for(line):
            opening = self._accounts.open_line(ticket, batch, line)
            self._settler.settle(ticket, opening, reply, endpoint, -math.inf)
        else:
            super().take(batch, line, reply, endpoint)

    def give_back(self, line: BatchLine) -> None:
        super().give_back(line)
        if ticket := self._sitting.backlog.ticket_for(line):
            self._sitting.backlog.put(ticket, -math.inf)

    async def catch_up(self) -> None:
        """Until tools and checks have seen all that has come, for the rows that share it too."""
        tasks, backlog = self._sitting.tasks, self._sitting.backlog
        while True:
            while self._settler.at_work < MOST_AT_WORK and (follower := backlog.take_follower()) and follower.reply:
                self._settler.act_on(follower, follower.reply, self._endpoint)
            await super().catch_up()
            if not tasks:
                return
            tasks.start_added()
            await tasks.rest(TICK_S)
