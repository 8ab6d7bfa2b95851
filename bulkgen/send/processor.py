"""Runs the tools or the validators for a recorded reply, and then finishes its row or queues its next request."""

import asyncio

from bulkgen.plan.history import make_verdict
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.profiles import Profile
from bulkgen.providers.provider_tools import is_paused_turn
from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import Attempt, Conversation, Json, Run
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import Worker
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter
from bulkgen.validation.validators import ValidationInput

REPAIR_PROMPT = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."


class ReplyProcessor:
    """Processes each reply in a separate task, because tools and checks are the user's code and may be slow."""

    def __init__(
        self,
        job: PreparedJob,
        *,
        run: Run,
        journal: Journal,
        writer: JournalWriter,
        worker: Worker,
        queue: SendQueue,
        tasks: TaskQueue,
        outcomes: OutcomeTracker,
    ) -> None:
        self._validation = job.config.validation
        self._needs_request = job.code.validators.needs_request
        self._job_tools = job.request_template.tools
        self._dedupe = job.config.costs.dedupe
        self._rows_may_share_requests = self._dedupe or journal.state().last_run.shares_requests
        self._run = run
        self._journal = journal
        self._writer = writer
        self._worker = worker
        self._queue = queue
        self._tasks = tasks
        self._outcomes = outcomes
        # The number of rows whose tools or validators are running.
        self.active_rows = 0

    def start(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Start a task that runs a recorded reply's tools or validates its text. It may be from an earlier run."""
        self.active_rows += 1
        self._tasks.add(self._advance(item, attempt, endpoint))

    async def _advance(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Run the tools or validators for a reply, and then finish its row or queue its next request."""
        was_shared = self._dedupe and not item.is_private
        result: CallFailure | Conversation | None
        try:
            if attempt.message and needs_another_turn(item, attempt.message, self._job_tools):
                result = await self._run_tools(attempt, attempt.message)
            else:
                result = await self._validate(item, attempt, endpoint.profile)
        finally:
            self.active_rows -= 1

        if was_shared and (result is None or item.is_private):
            # What remains depends on the Python check, which each row that shares the request runs for itself.
            self._outcomes.add_rows(self._queue.release_followers(item.planned.request, attempt))
        if result is None:
            self._outcomes.succeed(item, endpoint)
        elif isinstance(result, Conversation):
            item.start_next_turn(result, attempt.endpoint)
            self._queue.put(item)
        else:
            self._outcomes.fail(item, result)

    async def _validate(self, item: WorkItem, attempt: Attempt, profile: Profile) -> CallFailure | Conversation | None:
        """Return None if the answer is valid, a conversation that asks for a repair, or the failure if none is left."""
        text = attempt.text or ""
        if self._needs_request:
            given = ValidationInput(item.input_row, item.request, attempt.conversation or Conversation())
        else:
            given = ValidationInput(item.input_row)
        validation = await self._worker.validate(given, text)
        verdict = make_verdict(validation, attempt, self._run.number, self._run.preview_run)
        self._writer.add_verdict(item.planned.row, item.planned.request, verdict)
        if validation.problem is None:
            return None

        if validation.is_row_specific and self._rows_may_share_requests:
            item.is_private = True
        conversation = attempt.conversation or Conversation()
        if conversation.repairs >= self._validation.repairs:
            return CallFailure(FailureKind.ROW_FAILURE, "invalid_output", validation.problem)

        answer = {"role": "assistant", "content": text}
        if profile.requires_reasoning_history and "tools" in item.request.params:
            answer["reasoning_content"] = attempt.reasoning or ""
        repair = {"role": "user", "content": REPAIR_PROMPT.format(problem=validation.problem)}
        return Conversation([*conversation.messages, answer, repair], conversation.turns, conversation.repairs + 1)

    async def _run_tools(self, attempt: Attempt, message: Json) -> CallFailure | Conversation:
        """Run the tool calls that have no stored result yet, and return the conversation with all the results."""
        conversation = attempt.conversation or Conversation()
        turns = conversation.turns + 1
        if turns >= self._validation.turns:
            problem = f"The model was still calling tools after {turns} turns. Raise turns, or fix the prompt."
            return CallFailure(FailureKind.ROW_FAILURE, "too_many_turns", problem)
        calls = attempt.tool_calls or []
        results = self._journal.tool_results(attempt.number)

        async def run_call(index: int) -> None:
            results[index] = await self._worker.call_tool(get_function(calls[index]))
            self._writer.add_tool_result(attempt.number, index, results[index])
            self._writer.commit()

        await asyncio.gather(*(run_call(index) for index in range(len(calls)) if index not in results))
        tool_messages = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": results[index]}
            for index, call in enumerate(calls)
        ]
        return Conversation([*conversation.messages, message, *tool_messages], turns, conversation.repairs)


def needs_another_turn(item: WorkItem, message: Json, job_tools: list[Json]) -> bool:
    """Return whether a message is sent back, because it has tool calls to run or the provider has paused it.

    A call to a tool that is declared in the request's params, and has no Python function, is itself the answer.
    """
    if is_paused_turn(message):
        return True
    declared = item.request.params.get("tools")
    if not declared or not job_tools:
        return False
    without_function = {get_function(tool).get("name") for tool in declared if tool not in job_tools}
    return without_function.isdisjoint(called_tools(message))


def called_tools(message: Json) -> set[str | None]:
    """Return the names of the tools that a message calls, with None for a malformed call."""
    return {get_function(call).get("name") for call in message.get("tool_calls") or ()}


def get_function(tool: object) -> Json:
    """Return the `function` object of a tool definition or a tool call, or an empty dict if it is malformed."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function
    return {}
