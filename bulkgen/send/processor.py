"""Runs the tools or the validators for a recorded reply, and then finishes its row or queues its next request."""

import asyncio

from msgspec import structs

from bulkgen.plan.history import make_verdict
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import replace_prompt
from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.provider_tools import is_paused_turn
from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import (
    EDIT,
    ESCALATED,
    ESCALATION,
    FIRST_ANSWER,
    JUDGE,
    PASSED,
    REJECTED,
    Attempt,
    Conversation,
    Json,
    Request,
    Run,
    Verdict,
)
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import Worker
from bulkgen.state.journal import Journal
from bulkgen.state.next_action import Action, next_action
from bulkgen.state.plan_table import PlanQueue
from bulkgen.state.staging import StagingTable
from bulkgen.state.writer import JournalWriter
from bulkgen.validation.pipeline import ValidationResult
from bulkgen.validation.validators import ValidationInput

REPAIR_PROMPT = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."
TOO_MANY_TURNS = "The model was still calling tools after {turns} turns. Raise turns, or fix the prompt."
NO_CONVERSATION = Conversation()
# An answer with one of these verdicts is not the row's text, so another request or a failure follows.
TURNED_DOWN = (REJECTED, ESCALATED)


class ReplyProcessor:
    """Processes each reply in a separate task, because tools and checks are the user's code and may be slow."""

    def __init__(
        self,
        job: PreparedJob,
        *,
        run: Run,
        journal: Journal,
        staging: StagingTable,
        writer: JournalWriter,
        worker: Worker,
        queue: SendQueue,
        tasks: TaskQueue,
        outcomes: OutcomeTracker,
    ) -> None:
        self._rules = job.rules
        self._judge = None
        if job.judge:
            from bulkgen.send.judging import AnswerJudge  # Most jobs have no judge.

            self._judge = AnswerJudge(job.judge, run, journal, writer)
        self._is_judge_row_specific = bool(job.judge and job.judge.is_row_specific)
        self._needs_request = job.code.validators.needs_request
        self._has_other_prompt = job.retry_template is not None
        self._job_tools = job.request_template.tools
        self._dedupe = job.config.costs.dedupe
        self._rows_may_share_requests = self._dedupe or journal.state().last_run.shares_requests
        self._run = run
        self._journal = journal
        self._staging = staging
        self._writer = writer
        self._worker = worker
        self._queue = queue
        self._planned_rows = PlanQueue(journal)
        self._tasks = tasks
        self._outcomes = outcomes
        # The number of rows whose tools or validators are running.
        self.active_rows = 0

    def start(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Start a task that runs a recorded reply's tools or validates its text. It may be from an earlier run."""
        self.active_rows += 1
        self._tasks.add(self._advance(item, attempt, endpoint))

    async def _advance(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Follow `next_action` for a reply, until its row is finished or has another request to send."""
        item.is_escalated = attempt.is_escalated
        was_shared = self._dedupe and not item.is_private
        conversation = attempt.conversation or NO_CONVERSATION
        is_tool_turn = bool(attempt.message and needs_another_turn(item, attempt.message, self._job_tools))
        tool_turn: list[Json] = []
        verdict = None
        try:
            while True:
                step = next_action(
                    self._rules,
                    conversation,
                    needs_another_turn=is_tool_turn,
                    has_tool_results=bool(tool_turn),
                    verdict=verdict,
                    is_from_kept_request=item.planned.request_of(attempt.number) != item.planned.request,
                    is_escalated=attempt.is_escalated,
                )
                if step.action is Action.RUN_TOOLS:
                    tool_turn = await self._run_tools(attempt)
                elif step.action is Action.VALIDATE:
                    verdict = await self._validate(item, attempt)
                else:
                    break
        finally:
            self.active_rows -= 1

        if self._judge and verdict and step.purpose == JUDGE:
            self._judge.ask(item, attempt, self._find_sent_request(item, attempt), verdict)
            self._queue.put(item)
            return
        item.leave_judge()
        if was_shared and (step.action is Action.DONE or item.is_private):
            # What remains depends on rules that see the row, which each row that shares the request applies for itself.
            self._outcomes.add_rows(self._queue.release_followers(item.planned.request, attempt))
        # No run replaces an edit. If it has failed for this row, `decide` says so.
        if step.action is Action.DONE or (item.editors_text and item.editors_text.kind == EDIT):
            self._outcomes.succeed(item, endpoint)
        elif step.action is Action.FAIL:
            turns = conversation.turns + 1
            problem = verdict.describe_for_user() if verdict else TOO_MANY_TURNS.format(turns=turns)
            self._outcomes.fail(item, CallFailure(FailureKind.ROW_FAILURE, step.error_code, problem))
        elif step.purpose in (FIRST_ANSWER, ESCALATION):
            self._queue.put_from_start(item, is_escalated=step.purpose == ESCALATION)
        else:
            repair = self._build_repair(item, attempt, verdict) if verdict else []
            messages = [*conversation.messages, *tool_turn, *repair]
            turns = conversation.turns + bool(tool_turn)
            item.start_next_turn(Conversation(messages, turns, conversation.repairs + bool(repair)), attempt.endpoint)
            self._queue.put(item)

    async def _validate(self, item: WorkItem, attempt: Attempt) -> Verdict:
        """Record and return what the validators, and then the judge, say about an answer."""
        planned = item.planned
        is_editors_text = item.editors_text is not None and item.editors_text.attempt == attempt.number
        given = ValidationInput(item.input_row, is_editors_text=is_editors_text, is_escalated=attempt.is_escalated)
        earlier = self._judge.find_earlier_verdict(item, attempt) if self._judge else None
        was_planned = planned.needs_only_verdict and attempt.number == planned.resume_from
        if earlier and (was_planned or item.judge_request):  # This run has validated it already.
            validation = ValidationResult(attempt.text or "", [])
        elif self._needs_request:
            # An answer to a kept request was made from another prompt, and was validated against it during planning.
            is_current = planned.request_of(attempt.number) == planned.request
            request = self._find_sent_request(item, attempt) if is_current else None
            given = structs.replace(given, request=request, conversation=attempt.conversation or NO_CONVERSATION)
            validation = await self._worker.validate(given, attempt.text or "")
        else:
            validation = await self._worker.validate(given, attempt.text or "")

        verdict = make_verdict(validation, attempt, self._run.number, self._run.preview_run)
        if validation.when_error:
            self._outcomes.count_when_error(item, verdict)
        elif not (validation.problems or attempt.is_escalated or is_editors_text):
            self._outcomes.has_working_when = True
        if self._judge and verdict.kind == PASSED and not is_editors_text:
            verdict = self._judge.judge(item, attempt, self._find_sent_request(item, attempt), verdict, earlier)
            is_row_specific = self._is_judge_row_specific
        else:
            self._writer.add_verdict(planned.row, planned.request_of(attempt.number), verdict)
            is_row_specific = validation.is_row_specific
            if verdict.kind in TURNED_DOWN and self._dedupe and not (is_row_specific or item.is_private):
                # The rows that share the request share what follows too, and never validate this answer.
                for follower in self._planned_rows.followers(planned.request):
                    self._writer.add_verdict(follower.planned.row, planned.request, verdict)
        if verdict.kind in TURNED_DOWN and is_row_specific and self._rows_may_share_requests:
            item.is_private = True
        return verdict

    def _find_sent_request(self, item: WorkItem, attempt: Attempt) -> Request:
        """Return the row's request with the prompt that an attempt had, which may be from an earlier run."""
        if self._has_other_prompt and not attempt.has_other_prompt:
            return self._staging.find_request(item.planned.position) or item.request
        return replace_prompt(item.request, attempt.other_prompt)

    def _build_repair(self, item: WorkItem, attempt: Attempt, rejection: Verdict) -> list[Json]:
        """Return the messages that show the model its answer, and ask for a corrected one."""
        answer = {"role": "assistant", "content": attempt.text or ""}
        profile = PROFILES.get(attempt.provider or self._run.provider or "")
        if profile and profile.requires_reasoning_history and "tools" in item.request.params:
            answer["reasoning_content"] = attempt.reasoning or ""
        return [answer, {"role": "user", "content": REPAIR_PROMPT.format(problem=rejection.message)}]

    async def _run_tools(self, attempt: Attempt) -> list[Json]:
        """Run the tool calls that have no stored result yet, and return the reply's message with all the results."""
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
        return [attempt.message or {}, *tool_messages]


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
