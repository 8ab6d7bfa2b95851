"""Records each reply and decides what its row needs next.

Every reply that a row is waiting for passes through `ReplyHandler.handle`, whether it was sent from this process, from
a Ray actor or in a batch. Each reply, tool result and verdict is in the journal before the work that follows from it
begins, so a resumed run repeats neither a paid request nor a finished tool call.
"""

import asyncio
from typing import NamedTuple

from bulkgen.plan.history import make_verdict
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.errors import TRUNCATED
from bulkgen.providers.profiles import Profile, is_fallback
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import ANSWER, TOOL_CALLS, Attempt, AttemptSummary, Conversation, Json, Rules, Run
from bulkgen.runtime import Observer
from bulkgen.send import stops
from bulkgen.send.costs import CostTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue, TaskQueue
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import Worker
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter
from bulkgen.text import shorten

REPAIR_PROMPT = "That answer cannot be used. {problem}\nSend the whole answer again, corrected."


class ReplyHandler:
    """Takes a row from a reply to an answer, a failure or its next request."""

    def __init__(
        self,
        job: PreparedJob,
        *,
        run: Run,
        journal: Journal,
        writer: JournalWriter,
        cost_tracker: CostTracker,
        worker: Worker,
        queue: SendQueue,
        tasks: TaskQueue,
        retry_policy: RetryPolicy,
        outcomes: OutcomeTracker,
        stop_controller: StopController,
        observer: Observer,
    ) -> None:
        self._connection = job.config.connection
        self._validation = job.config.validation
        self._dedupe = job.config.costs.dedupe
        self._rows_may_share_requests = self._dedupe or journal.state().last_run.shares_requests
        self._run = run
        self._journal = journal
        self._writer = writer
        self._worker = worker
        self._queue = queue
        self._tasks = tasks
        self._retry_policy = retry_policy
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._observer = observer
        self._recorder = ReplyRecorder(
            run,
            job.rules,
            writer,
            cost_tracker,
            job.request_template.tools,
            has_validators=job.code.validators.has_validators,
        )
        self._billing_source: str | None = None
        self._seen_billing_sources: set[str] = set()
        # The number of rows whose tools or validators are running.
        self.processing = 0

    def handle(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> Attempt:
        """Record a reply, and then finish its row, pass it to the retry policy, or start its tools or validators.

        `started` is the attempt as it was recorded before the request was sent. Return the completed attempt.
        """
        summary, attempt = self._recorder.record(item, started, reply, endpoint)
        if reply.billing_source not in (None, self._billing_source):
            self._check_billing_source(reply.billing_source or "")

        if summary.used_fallback and not self._connection.allow_fallback:
            stop = stops.for_fallback(started.model_requested or "", reply.model)
            self._retry_policy.fail_over(endpoint, stop, item)
        elif reply.failure:
            self._retry_policy.handle_failure(item, attempt, reply, endpoint, sent_at)
        else:
            endpoint.health.on_success()
            self._retry_policy.ambiguous_errors[endpoint.index].record_answer(attempt.number, sent_at)
            is_answer = summary.kind == ANSWER
            if is_answer and not summary.needs_verdict:
                self._outcomes.succeed(item, endpoint)
            elif is_answer or not self._stop_controller.is_stopping:  # A run that is stopping starts no tools.
                self.start_processing(item, attempt, endpoint)
        return attempt

    def start_processing(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Start a task that runs a recorded reply's tools or validates its text. It may be from an earlier run."""
        self.processing += 1
        self._tasks.add(self._advance(item, attempt, endpoint))

    async def _advance(self, item: WorkItem, attempt: Attempt, endpoint: Endpoint) -> None:
        """Run the tools or validators for a reply, and then finish its row or queue its next request."""
        was_shared = self._dedupe and not item.is_private
        result: CallFailure | Conversation | None
        try:
            if attempt.message and self._recorder.classify(item, attempt.message).kind == TOOL_CALLS:
                result = await self._run_tools(attempt, attempt.message)
            else:
                result = await self._validate(item, attempt, endpoint.profile)
        finally:
            self.processing -= 1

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
        validation = await self._worker.validate(item.input_row, text)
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
            results[index] = await self._worker.call_tool(_get_function(calls[index]))
            self._writer.add_tool_result(attempt.number, index, results[index])
            self._writer.commit()

        await asyncio.gather(*(run_call(index) for index in range(len(calls)) if index not in results))
        tool_messages = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": results[index]}
            for index, call in enumerate(calls)
        ]
        return Conversation([*conversation.messages, message, *tool_messages], turns, conversation.repairs)

    def _check_billing_source(self, source: str) -> None:
        """Stop the run if the job does not allow this billing source. Otherwise warn if it is a new one."""
        allowed = self._connection.billing_source
        if allowed is not None and source != allowed:
            self._stop_controller.request_stop(stops.for_billing_source(allowed, source))
        elif self._billing_source is not None and source not in self._seen_billing_sources:
            self._observer.warn(f'The billing source changed from "{self._billing_source}" to "{source}".')
        self._billing_source = source
        self._seen_billing_sources.add(source)


class ReplyContent(NamedTuple):
    """What a successful reply contains, in the form in which `AttemptSummary` stores it."""

    # Either ANSWER or TOOL_CALLS.
    kind: int
    needs_verdict: int = 0


class ReplyRecorder:
    """Turns a reply into a completed attempt in the journal.

    It is separate from `ReplyHandler` because a batch can return paid results that no row is waiting for any more.
    `job_tools` are the definitions of the tools that the job has Python functions for.
    """

    def __init__(
        self,
        run: Run,
        rules: Rules,
        writer: JournalWriter,
        cost_tracker: CostTracker,
        job_tools: list[Json],
        *,
        has_validators: bool,
    ) -> None:
        self._run = run
        self._rules = rules
        self._writer = writer
        self._cost_tracker = cost_tracker
        self._job_tools = job_tools
        self._text_answer = ReplyContent(ANSWER, int(has_validators))

    def record(
        self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint
    ) -> tuple[AttemptSummary, Attempt]:
        """Write the completed attempt, and set or clear the reply's failure according to the current rules."""
        if reply.message and reply.failure is None:
            reply.failure = self._check_tool_calls(item, reply.message)
        summary = self._summarise(item, started, reply, endpoint)
        if summary.kind and not summary.disallowed:
            reply.failure = None
        attempt = self._cost_tracker.finish_attempt(
            item, endpoint, started, reply, is_fallback=bool(summary.used_fallback)
        )
        if summary.used_fallback and not self._rules.allow_fallback:
            attempt.error_message = f"Not used: the provider served another model than {started.model_requested}."
        self._writer.finish_attempt(item.planned.request, summary, attempt)
        item.latest_attempt = attempt.number
        return summary, attempt

    def classify(self, item: WorkItem, message: Json | None) -> ReplyContent:
        """Return whether a reply is an answer or a request to run tools.

        `message` is given only if the reply calls tools. A call to a tool that is declared in the request's params, and
        has no Python function, is itself the answer.
        """
        declared = item.request.params.get("tools")
        if message is None or not declared:
            return self._text_answer
        without_function = {_get_function(tool).get("name") for tool in declared if tool not in self._job_tools}
        if self._job_tools and without_function.isdisjoint(_called_tools(message)):
            return ReplyContent(TOOL_CALLS)
        return ReplyContent(ANSWER)

    def _check_tool_calls(self, item: WorkItem, message: Json) -> CallFailure | None:
        """Return a failure if a call to an unknown tool would otherwise be taken for the answer.

        In a tool loop there is no failure, because the model is sent an error as that call's result.
        """
        declared = {_get_function(tool).get("name") for tool in item.request.params.get("tools") or ()}
        unknown = _called_tools(message) - declared
        if not unknown or self.classify(item, message).kind == TOOL_CALLS:
            return None
        names = shorten(", ".join(sorted(map(str, unknown))), 200)
        return CallFailure(
            FailureKind.TRANSIENT, "bad_response", f"The model called a tool that was not offered: {names}."
        )

    def _summarise(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint) -> AttemptSummary:
        summary = AttemptSummary(started.number, preview_run=self._run.preview_run, max_tokens=item.max_tokens)
        summary.private = int(item.is_private)
        if is_fallback(endpoint.profile, started.model_requested or "", reply):
            summary.used_fallback = 1
        if reply.failure is None:
            summary.kind, summary.needs_verdict = self.classify(item, reply.message)
        elif reply.failure.code == TRUNCATED.code and (reply.text or "").strip() and not reply.message:
            summary.kind, summary.needs_verdict = self._text_answer
            summary.truncated = 1
        if not self._rules.allows(summary):
            summary.disallowed = 1
        return summary


def _called_tools(message: Json) -> set[str | None]:
    """Return the names of the tools that a message calls, with None for a malformed call."""
    return {_get_function(call).get("name") for call in message.get("tool_calls") or ()}


def _get_function(tool: object) -> Json:
    """Return the `function` object of a tool definition or a tool call, or an empty dict if it is malformed."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function
    return {}
