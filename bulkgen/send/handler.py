"""What a reply means for its row and for the run. Every reply comes through `settle`, however it travelled."""

import asyncio
import math
from typing import NamedTuple

from bulkgen.plan.history import verdict_of
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.errors import TRUNCATED, fell_back
from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import ANSWER, TOOL_CALLS, Attempt, AttemptSummary, Conversation, Json, Rules, Run
from bulkgen.runtime import Stop
from bulkgen.send import stops
from bulkgen.send.context import Sitting
from bulkgen.send.costs import CostTracker
from bulkgen.send.endings import Endings
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.retries import AmbiguousErrors, LineFaults, Retries
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import Worker
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter
from bulkgen.text import shorten


class ConversationHandler:
    def __init__(
        self, prepared: PreparedJob, run: Run, worker: Worker, journal: Journal, writer: JournalWriter
    ) -> None:
        self._config, self._run = prepared.config, run
        self._worker, self._journal, self._writer = worker, journal, writer
        self._may_share = prepared.config.costs.dedupe or journal.state().last_run.shares_requests
        self.offers = Offers(prepared.request_template.tools, has_rules=prepared.code.validators.has_rules)

    async def advance(self, item: WorkItem, reply: Attempt, profile: Profile) -> Fault | Conversation | None:
        """None if the reply is the answer, the conversation to send next, or why the row fails."""
        conversation = reply.conversation or Conversation()
        if reply.message and self.offers.of(item, reply.message).offers == TOOL_CALLS:
            return await self._answer_calls(reply, reply.message, conversation)
        examined = await self._worker.examine(item.row, reply.text or "")
        verdict = verdict_of(examined, reply, self._run.number, self._run.preview_run)
        self._writer.judged(item.planned.row, item.planned.request, verdict)
        if examined.problem is None:
            return None
        if examined.is_by_check and self._may_share:
            item.is_private = True
        if conversation.repairs >= self._config.validation.repairs:
            return Fault(FaultKind.ROW_FAILURE, "invalid_output", examined.problem)
        said = {"role": "assistant", "content": reply.text or ""}
        if profile.needs_reasoning_back and "tools" in item.request.params:
            said["reasoning_content"] = reply.reasoning or ""
        asked = {"role": "user", "content": REPAIR.format(problem=examined.problem)}
        return Conversation([*conversation.messages, said, asked], conversation.turns, conversation.repairs + 1)

    async def _answer_calls(self, reply: Attempt, message: Json, conversation: Conversation) -> Fault | Conversation:
        turns = conversation.turns + 1
        if turns >= self._config.validation.turns:
            problem = f"The model was still calling tools after {turns} turns. Raise turns, or mend the prompt."
            return Fault(FaultKind.ROW_FAILURE, "too_many_turns", problem)
        calls, results = reply.tool_calls or [], self._journal.tool_results(reply.number)

        async def run(place: int) -> None:
            results[place] = await self._worker.call_tool(function_of(calls[place]))
            self._writer.tool_ran(reply.number, place, results[place])
            self._writer.commit()

        await asyncio.gather(*(run(place) for place in range(len(calls)) if place not in results))
        answers = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": results[place]}
            for place, call in enumerate(calls)
        ]
        return Conversation([*conversation.messages, message, *answers], turns, conversation.repairs)


class Settler:
    def __init__(self, sitting: Sitting, conversation: ConversationHandler, endings: Endings) -> None:
        self._sitting, self._config, self._conversation = sitting, sitting.config, conversation
        self.retries, self.endings = Retries(sitting, endings), endings
        # By the endpoint's place.
        self.ambiguous_errors = [AmbiguousErrors(endings) for _ in sitting.endpoint_pool.endpoints]
        self.line_faults = LineFaults(sitting, endings)
        self._registrar = Registrar(
            sitting.cost_tracker, sitting.writer, conversation.offers, sitting.rules, sitting.run
        )
        self._billing_source: str | None = None
        self._billing_sources: set[str] = set()
        # Rows that are with tools or a check.
        self.at_work = 0

    def settle(self, item: WorkItem, opening: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> Attempt:
        """Record the attempt, and then end its row, put it back, or hand it to tools and checks."""
        sitting = self._sitting
        outcome, attempt = self._registrar.record(item, opening, reply, endpoint)
        if reply.billing_source not in (None, self._billing_source):
            self._billed_to(reply.billing_source or "")
        if outcome.substituted and not self._config.connection.allow_fallback:
            self.retire(endpoint, stops.for_fallback(opening.model_requested or "", reply.model), item)
        elif reply.fault and item.is_batched:
            self.line_faults.settle(item, reply, endpoint)
        elif reply.fault:
            self._settle_fault(item, attempt, reply, endpoint, sent_at)
        else:
            endpoint.health.answered()
            self.ambiguous_errors[endpoint.index].answered(attempt.number, sent_at)
            if outcome.offers == ANSWER and not outcome.needs_verdict:
                self.endings.succeed(item, endpoint)
            elif outcome.offers == ANSWER or not sitting.stop_controller.is_on:  # a stopping run starts no tool
                self.act_on(item, attempt, endpoint)
        return attempt

    def _settle_fault(self, item: WorkItem, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> None:
        fault = reply.fault
        assert fault
        if fault.may_be_the_row:
            self.ambiguous_errors[endpoint.index].add(item, fault, self._sitting.clock.monotonic())
        elif fault.kind is FaultKind.JOB_FAILURE:
            self.retire(endpoint, stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile), item)
        elif fault.kind is FaultKind.ROW_FAILURE:
            endpoint.health.answered()
            self.endings.fail(item, fault, reply.http_status)
        else:
            self.retries.put_back(item, attempt, reply, endpoint, sent_at)

    def retire(self, endpoint: Endpoint, stop: Stop, *items: WorkItem) -> None:
        """Those rows go to the other endpoints. Batches have only the one."""
        if any(item.is_batched for item in items):
            self._sitting.stop_controller.halt(stop)
            return
        self._sitting.endpoint_pool.retire(endpoint, stop)
        for item in items:
            self._sitting.queue.put(item, -math.inf)

    def _billed_to(self, source: str) -> None:
        if self._config.connection.billing_source not in (None, source):
            self._sitting.stop_controller.halt(
                stops.for_billing_source(self._config.connection.billing_source or "", source)
            )
        elif self._billing_source is not None and source not in self._billing_sources:
            self._sitting.observer.warn(f'The billing source changed from "{self._billing_source}" to "{source}".')
        self._billing_source = source
        self._billing_sources.add(source)

    def act_on(self, item: WorkItem, reply: Attempt, endpoint: Endpoint) -> None:
        """For a good reply that is not yet the row's answer. It may be an earlier run's."""
        self.at_work += 1
        self._sitting.tasks.add(self._advance(item, reply, endpoint))

    async def _advance(self, item: WorkItem, reply: Attempt, endpoint: Endpoint) -> None:
        was_shared = self._config.costs.dedupe and not item.is_private
        try:
            step = await self._conversation.advance(item, reply, endpoint.profile)
        finally:
            self.at_work -= 1
        if was_shared and (step is None or item.is_private):  # the rest is for each row's own check to say
            self._sitting.progress.total += self._sitting.queue.release_followers(item.planned.request, reply)
        if isinstance(step, Conversation):
            item.continue_with(step, reply.endpoint)
            self._sitting.queue.put(item, -math.inf)
        elif step:
            self.endings.fail(item, step)
        else:
            self.endings.succeed(item, endpoint)


# What a good reply amounts to: an answer, or calls for our tools.


class Offer(NamedTuple):
    """As in `AttemptSummary`."""

    offers: int
    needs_verdict: int = 0


class Offers:
    def __init__(self, own_tools: list[Json], *, has_rules: bool) -> None:
        self._own_tools, self._text_offer = own_tools, Offer(ANSWER, int(has_rules))

    def of(self, item: WorkItem, message: Json | None) -> Offer:
        """`message` is there only if the reply calls tools. A call to a tool that has no function is the answer."""
        defined = item.request.params.get("tools")
        if message is None or not defined:
            return self._text_offer
        without_function = {function_of(tool).get("name") for tool in defined if tool not in self._own_tools}
        called = {function_of(call).get("name") for call in message.get("tool_calls") or ()}
        return Offer(TOOL_CALLS if self._own_tools and not called & without_function else ANSWER)

    def fault_in_calls(self, item: WorkItem, message: Json) -> Fault | None:
        """In a tool loop, an unknown tool goes back to the model. Anywhere else it would pass for the answer."""
        offered = {function_of(tool).get("name") for tool in item.request.params.get("tools") or ()}
        strays = {function_of(call).get("name") for call in message.get("tool_calls") or ()} - offered
        if not strays or self.of(item, message).offers == TOOL_CALLS:
            return None
        names = shorten(", ".join(sorted(map(str, strays))), 200)
        return Fault(FaultKind.TRANSIENT, "bad_response", f"The model called a tool that was not offered: {names}.")


def function_of(tool: object) -> Json:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


# Turns a reply into an attempt in the journal, whether or not any row still waits for it.


class Registrar:
    def __init__(
        self, cost_tracker: CostTracker, writer: JournalWriter, offers: Offers, rules: Rules, run: Run
    ) -> None:
        self._cost_tracker, self._writer, self._offers, self._rules, self._run = (
            cost_tracker,
            writer,
            offers,
            rules,
            run,
        )

    def record(
        self, item: WorkItem, opening: Attempt, reply: Reply, endpoint: Endpoint
    ) -> tuple[AttemptSummary, Attempt]:
        """The reply is left with the fault that today's rules find in it, if any."""
        if reply.message and reply.fault is None:
            reply.fault = self._offers.fault_in_calls(item, reply.message)
        outcome = self._outcome_of(item, opening, reply, endpoint)
        if outcome.offers and not outcome.disallowed:
            reply.fault = None
        attempt = self._cost_tracker.close(item, endpoint, opening, reply, fell_back=bool(outcome.substituted))
        if outcome.substituted and not self._rules.allow_fallback:
            attempt.error_message = f"Not used: the provider served another model than {opening.model_requested}."
        self._writer.closed(item.planned.request, outcome, attempt)
        item.latest_attempt = attempt.number
        return outcome, attempt

    def _outcome_of(self, item: WorkItem, opening: Attempt, reply: Reply, endpoint: Endpoint) -> AttemptSummary:
        outcome = AttemptSummary(opening.number, preview_run=self._run.preview_run, max_tokens=item.max_tokens)
        outcome.private = int(item.is_private)
        if fell_back(endpoint.profile, opening.model_requested or "", reply):
            outcome.substituted = 1
        if reply.fault is None:
            outcome.offers, outcome.needs_verdict = self._offers.of(item, reply.message)
        elif reply.fault.code == TRUNCATED.code and (reply.text or "").strip() and not reply.message:
            outcome.offers, outcome.needs_verdict = self._offers.of(item, None)
            outcome.cut_off = 1
        if not self._rules.allow(outcome):
            outcome.disallowed = 1
        return outcome


# Acts on a good reply: runs its tools, examines its answer, or asks for a repair.
#
# Each step is in the journal before the next begins, so a resume repeats neither a paid turn nor a finished tool.


REPAIR = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."
