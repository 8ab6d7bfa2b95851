"""Acts on a good reply: runs its tools, examines its answer, or asks for a repair.

Each step is in the journal before the next begins, so a resume repeats neither a paid turn nor a finished tool.
"""

import asyncio

from bulkgen.facts.attempt import Attempt, Talk
from bulkgen.facts.row import TOOL_CALLS
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.recorder import Recorder
from bulkgen.plan.brief import Brief
from bulkgen.plan.history import verdict_of
from bulkgen.providers import Profile
from bulkgen.send.offers import Offers, function_of
from bulkgen.send.ticket import Ticket
from bulkgen.send.worker import Worker
from bulkgen.text import Json
from bulkgen.wire.reply import Fault, FaultKind

REPAIR = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."


class Conversation:
    def __init__(self, brief: Brief, run: Run, worker: Worker, journal: Journal, recorder: Recorder) -> None:
        self._job, self._run = brief.job, run
        self._worker, self._journal, self._recorder = worker, journal, recorder
        self._may_share = brief.job.dedupe or journal.memory().last_run.shares_requests
        self.offers = Offers(brief.recipe.tools, has_rules=brief.code.examiner.has_rules)

    async def advance(self, ticket: Ticket, reply: Attempt, profile: Profile) -> Fault | Talk | None:
        """None if the reply is the answer, the conversation to send next, or why the row fails."""
        talk = reply.talk or Talk()
        if reply.message and self.offers.of(ticket, reply.message).offers == TOOL_CALLS:
            return await self._answer_calls(reply, reply.message, talk)
        examined = await self._worker.examine(ticket.row, reply.text or "")
        verdict = verdict_of(examined, reply, self._run.number, self._run.preview_run)
        self._recorder.judged(ticket.step.row, ticket.step.request, verdict)
        if examined.problem is None:
            return None
        if examined.is_by_check and self._may_share:
            ticket.is_private = True
        if talk.repairs >= self._job.repairs:
            return Fault(FaultKind.ROW_FAILURE, "invalid_output", examined.problem)
        said = {"role": "assistant", "content": reply.text or ""}
        if profile.needs_reasoning_back and "tools" in ticket.request.params:
            said["reasoning_content"] = reply.reasoning or ""
        asked = {"role": "user", "content": REPAIR.format(problem=examined.problem)}
        return Talk([*talk.messages, said, asked], talk.turns, talk.repairs + 1)

    async def _answer_calls(self, reply: Attempt, message: Json, talk: Talk) -> Fault | Talk:
        turns = talk.turns + 1
        if turns >= self._job.turns:
            problem = f"The model was still calling tools after {turns} turns. Raise turns, or mend the prompt."
            return Fault(FaultKind.ROW_FAILURE, "too_many_turns", problem)
        calls, results = reply.tool_calls or [], self._journal.tool_results(reply.number)

        async def run(place: int) -> None:
            results[place] = await self._worker.call_tool(function_of(calls[place]))
            self._recorder.tool_ran(reply.number, place, results[place])
            self._recorder.commit()

        await asyncio.gather(*(run(place) for place in range(len(calls)) if place not in results))
        answers = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": results[place]}
            for place, call in enumerate(calls)
        ]
        return Talk([*talk.messages, message, *answers], turns, talk.repairs)
