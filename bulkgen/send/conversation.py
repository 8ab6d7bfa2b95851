"""Acts on a good reply: runs its tools, examines its answer, or asks for a repair.

Each step is in the journal before the next begins, so a resume repeats neither a paid turn nor a finished tool.
"""

import asyncio

from bulkgen.facts.attempt import Attempt, Talk
from bulkgen.job.settings import Job
from bulkgen.journal.recorder import Recorder
from bulkgen.send.ticket import Ticket
from bulkgen.send.worker import Worker
from bulkgen.text import Json
from bulkgen.wire.reply import Fault, FaultKind

REPAIR = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."


class Conversation:
    def __init__(self, job: Job, own_tools: list[Json], worker: Worker, recorder: Recorder) -> None:
        self._job, self._own_tools, self._worker, self._recorder = job, own_tools, worker, recorder
        self._examines = bool(job.schema or job.check)

    def is_final(self, ticket: Ticket, reply: Attempt) -> bool:
        """Whether the reply is the row's answer as it stands."""
        defined = ticket.request.params.get("tools")
        if reply.message is None or not defined:
            return not self._examines
        without_function = {_function(tool).get("name") for tool in defined if tool not in self._own_tools}
        return not self._own_tools or any(
            _function(call).get("name") in without_function for call in reply.tool_calls or ()
        )

    async def advance(self, ticket: Ticket, reply: Attempt) -> Fault | Talk | None:
        """None if the reply is the answer, the conversation to send next, or why the row fails."""
        if self.is_final(ticket, reply):
            return None
        talk = reply.talk or Talk()
        if reply.message and self._own_tools:
            if talk.turns + 1 >= self._job.turns:
                problem = (
                    f"The model was still calling tools after {talk.turns + 1} turns. Raise turns, or mend the prompt."
                )
                return self._faulted(reply, "too_many_turns", problem)
            results = await self._run_tools(reply)
            return Talk([*talk.messages, reply.message, *results], talk.turns + 1, talk.repairs)
        verdict = await self._worker.examine(ticket.row, reply.text or "")
        if verdict.problem is None:
            if verdict.text != reply.text or reply.error_code:
                reply.text, reply.error_code, reply.error_message = verdict.text, None, None
                self._recorder.replied(reply)
            return None
        fault = self._faulted(reply, "invalid_output", verdict.problem)
        if talk.repairs >= self._job.repairs:
            return fault
        said = {"role": "assistant", "content": reply.text or ""}
        asked = {"role": "user", "content": REPAIR.format(problem=verdict.problem)}
        return Talk([*talk.messages, said, asked], talk.turns, talk.repairs + 1)

    def _faulted(self, reply: Attempt, code: str, message: str) -> Fault:
        if reply.run == self._recorder.run:  # an earlier run's ledger stays as that run judged it
            reply.error_code, reply.error_message = code, message
            self._recorder.replied(reply)
        return Fault(FaultKind.ROW_FAILURE, code, message)

    async def _run_tools(self, reply: Attempt) -> list[Json]:
        results = reply.tool_results = reply.tool_results or {}
        calls = reply.tool_calls or []

        async def run(place: int) -> None:
            results[place] = await self._worker.call_tool(_function(calls[place]))
            self._recorder.replied(reply)
            self._recorder.commit()

        await asyncio.gather(*(run(place) for place in range(len(calls)) if place not in results))
        return [{"role": "tool", "tool_call_id": call.get("id"), "content": results[n]} for n, call in enumerate(calls)]


def _function(tool: object) -> Json:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}
