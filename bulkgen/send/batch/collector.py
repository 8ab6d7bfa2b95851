"""What becomes of a batch's lines as they come back."""

import asyncio
import math

from bulkgen.providers.reply import FaultKind, Reply
from bulkgen.records import GAVE_UP, BatchLine, Request, RequestTemplate, Run, SentBatch, Verdict
from bulkgen.send.context import Sitting
from bulkgen.send.costs import CostTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.handler import Offers, Registrar, Settler
from bulkgen.send.retries import as_the_row_s_own
from bulkgen.send.scheduler import TICK_S
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import PlannedRow
from bulkgen.state.writer import JournalWriter

# No more rows than this are with tools and checks at once.
MAX_AT_WORK = 500


class Archive:
    """Records results that no row of this run waits for. A later run finds them, and goes on from there."""

    def __init__(self, journal: Journal, cost_tracker: CostTracker, writer: JournalWriter, run: Run) -> None:
        self._journal, self._cost_tracker, self._writer, self._run = journal, cost_tracker, writer, run
        self._rules, self._request_templates = journal.state().last_run.rules, journal.request_templates()
        self._has_answers = False

    def begin(self, batch: SentBatch, *, has_answers: bool) -> None:
        self._has_answers = has_answers

    def take(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        request_template = self._request_templates.get(batch.request_template) or RequestTemplate()
        tools = [*request_template.params.get("tools", ()), *request_template.tools]
        request = self._journal.request(line.request) or Request(batch.model, [], {"tools": tools})
        item = WorkItem(
            PlannedRow(0, line.row, line.request), line.row_id, request, line.max_tokens, None, has_failed=False
        )
        item.conversation, item.is_private = line.conversation, line.is_private
        offers = Offers(request_template.tools, has_rules=batch.has_rules)
        registrar = Registrar(self._cost_tracker, self._writer, offers, self._rules, self._run)
        _, attempt = registrar.record(item, self._cost_tracker.open_line(item, batch, line), reply, endpoint)
        fault = reply.fault and as_the_row_s_own(reply.fault, batch_has_answers=self._has_answers)
        if fault and fault.kind is FaultKind.ROW_FAILURE and (self._has_answers or reply.usage):
            stands_by = self._rules.behind(fault.code, line.max_tokens)
            verdict = Verdict(attempt.number, GAVE_UP, self._run.number, 0, fault.code, fault.message, stands_by)
            self._writer.judged(item.concerns, line.request, verdict)

    def give_back(self, line: BatchLine) -> None:
        """For a line that the provider never took."""
        self._cost_tracker.give_up_line(line)

    async def catch_up(self) -> None:
        self._writer.commit()
        await asyncio.sleep(0)


class BatchCollector(Archive):
    """Hands each result to the row that waits for it, by way of `settle`."""

    def __init__(self, journal: Journal, sitting: Sitting, settler: Settler, endpoint: Endpoint) -> None:
        super().__init__(journal, sitting.cost_tracker, sitting.writer, sitting.run)
        self._sitting, self._settler, self._endpoint = sitting, settler, endpoint

    def begin(self, batch: SentBatch, *, has_answers: bool) -> None:
        super().begin(batch, has_answers=has_answers)
        self._settler.line_faults.begin(batch, has_answers=has_answers)

    def take(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        if item := self._sitting.queue.ticket_for(line):
            opening = self._cost_tracker.open_line(item, batch, line)
            self._settler.settle(item, opening, reply, endpoint, -math.inf)
        else:
            super().take(batch, line, reply, endpoint)

    def give_back(self, line: BatchLine) -> None:
        super().give_back(line)
        if item := self._sitting.queue.ticket_for(line):
            self._sitting.queue.put(item, -math.inf)

    async def catch_up(self) -> None:
        """Until tools and checks have seen all that has come, for the rows that share it too."""
        tasks, queue = self._sitting.tasks, self._sitting.queue
        while True:
            while self._settler.at_work < MAX_AT_WORK and (follower := queue.take_follower()) and follower.reply:
                self._settler.act_on(follower, follower.reply, self._endpoint)
            await super().catch_up()
            if not tasks:
                return
            tasks.start_added()
            await tasks.rest(TICK_S)
