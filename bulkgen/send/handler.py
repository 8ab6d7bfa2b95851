"""Records each reply and decides what its row needs next.

Every reply that a row is waiting for passes through `ReplyHandler.handle`, whether it was sent from this process, from
a Ray actor or in a batch. Each reply, tool result and verdict is in the journal before the work that follows from it
begins, so a resumed run repeats neither a paid request nor a finished tool call.
"""

from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from bulkgen.config.settings import ConnectionConfig
from bulkgen.providers.errors import EMPTY_ANSWER, TRUNCATED
from bulkgen.providers.model_names import is_fallback
from bulkgen.providers.provider_tools import is_paused_turn
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import (
    ANSWER,
    JUDGE,
    JUDGE_FAILED,
    JUDGE_PASSED,
    JUDGED,
    JUDGEMENT,
    TOOL_CALLS,
    Attempt,
    AttemptSummary,
    Json,
    Rules,
    Run,
    Verdict,
)
from bulkgen.runtime import Observer
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.judge_trial import JudgeTrial
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.processor import ReplyProcessor, called_tools, get_function, needs_another_turn
from bulkgen.send.reply_limits import CUT_OFF_BY_BUDGET
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.state.writer import JournalWriter
from bulkgen.text import shorten

if TYPE_CHECKING:
    from bulkgen.send.packing import Packer

TRUNCATED_WITHOUT_TEXT = CallFailure(
    TRUNCATED.kind, TRUNCATED.code, "The reply was cut off in its reasoning or its tool calls. Raise max_tokens."
)
TRUNCATED_VERDICT = CallFailure(
    TRUNCATED.kind, TRUNCATED.code, "Its reply was cut off. Raise max_tokens in [judge.params]."
)


class ReplyHandler:
    """Records a reply, and routes its row to an outcome, the retry policy or the `ReplyProcessor`."""

    def __init__(
        self,
        config: ConnectionConfig,
        *,
        recorder: "ReplyRecorder",
        processor: ReplyProcessor,
        retry_policy: RetryPolicy,
        judge_trial: JudgeTrial,
        outcomes: OutcomeTracker,
        stop_controller: StopController,
        observer: Observer,
        packer: "Packer | None",
    ) -> None:
        self._packer = packer
        self._connection = config
        self._recorder = recorder
        self.processor = processor
        self._retry_policy = retry_policy
        self._judge_trial = judge_trial
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._observer = observer
        self._billing_source: str | None = None
        self._seen_billing_sources: set[str] = set()

    def handle(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> Attempt:
        """Record a reply, and then finish its row, pass it to the retry policy, or start its tools or validators.

        `started` is the attempt as it was recorded before the request was sent. Return the completed attempt.
        """
        if item.members:
            attempt, results = self._recorder.record_pack(item, started, reply, endpoint)
            summary = results[0].summary
        else:
            summary, attempt = self._recorder.record(item, started, reply, endpoint)
        if reply.billing_source not in (None, self._billing_source):
            self._check_billing_source(reply.billing_source or "")

        if summary.used_fallback and not self._connection.allow_fallback:
            stop = stops.for_fallback(started.model_requested or "", reply.model)
            self._retry_policy.fail_over(endpoint, stop, item)
        elif item.purpose == JUDGE and self._judge_trial.record_reply(item, reply):
            endpoint.health.on_request_handled()
        elif reply.failure:
            self._retry_policy.handle_failure(item, attempt, reply, endpoint, sent_at)
        else:
            endpoint.health.on_request_handled()
            self._retry_policy.ambiguous_errors[endpoint.index].record_answer(attempt.number, sent_at)
            self._retry_policy.workarounds.record_answer(item, endpoint)
            is_answer = summary.kind == ANSWER
            if item.members:
                self._continue_rows(item, results, endpoint)
            elif summary.kind == JUDGEMENT:
                assert item.judged_reply
                self.processor.start(item, item.judged_reply, endpoint)
            elif is_answer and not summary.needs_verdict:
                self._outcomes.succeed(item, endpoint)
            elif is_answer or not self._stop_controller.is_stopping:  # A run that is stopping starts no tools.
                self.processor.start(item, attempt, endpoint)
        return attempt

    def _continue_rows(self, pack: WorkItem, results: list["RowResult"], endpoint: Endpoint) -> None:
        """Finish or validate the rows that a pack's reply has answered, and queue the others again."""
        assert self._packer is not None
        for row, summary, attempt, failure in results:
            if failure or not row.is_planned:
                continue
            if summary.needs_verdict:
                self.processor.start(row, attempt, endpoint)
            else:
                self._outcomes.succeed(row, endpoint)
        self._packer.requeue_unanswered(pack, [result.failure for result in results])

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


class RowResult(NamedTuple):
    """What the reply to a pack holds for one of its rows."""

    row: WorkItem
    summary: AttemptSummary
    attempt: Attempt
    failure: CallFailure | None


class ReplyRecorder:
    """Turns a reply into a completed attempt in the journal.

    It is separate from `ReplyHandler` because a batch can return paid results that no row is waiting for any more.
    `job_tools` are the definitions of the tools that the job has Python functions for, and `schema` is that of an
    answer.
    """

    def __init__(
        self,
        run: Run,
        rules: Rules,
        writer: JournalWriter,
        attempt_tracker: AttemptTracker,
        job_tools: list[Json],
        *,
        has_validators: bool,
        schema: Json | None = None,
    ) -> None:
        self._schema = schema
        self._run = run
        self._rules = rules
        self._writer = writer
        self._attempt_tracker = attempt_tracker
        self._job_tools = job_tools
        self._text_answer = ReplyContent(ANSWER, int(has_validators or bool(rules.judge)))

    def record(
        self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint
    ) -> tuple[AttemptSummary, Attempt]:
        """Write the completed attempt, and set or clear the reply's failure according to the current rules."""
        if item.purpose == JUDGE:
            summary = self._record_judgement(item, started, reply, endpoint)
        else:
            summary = self._read_answer(item, started, reply, endpoint)
        attempt = self._attempt_tracker.finish_attempt(
            item, endpoint, started, reply, is_fallback=bool(summary.used_fallback)
        )
        self._write(item, summary, attempt)
        return summary, attempt

    def record_pack(
        self, pack: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint
    ) -> tuple[Attempt, list[RowResult]]:
        """Write an attempt for each row of a pack, and return these with the attempt that stands for the whole call.

        A reply that was cut off loses its failure, because its whole items are used.
        """
        from bulkgen.providers.packs import unpack  # Most jobs have no packs.
        from bulkgen.send.packing import split_attempt

        used_fallback = is_fallback(endpoint.profile, started.model_requested or "", reply)
        # The call is priced as a whole, because a price can depend on the length of the prompt.
        whole = self._attempt_tracker.finish_attempt(pack, endpoint, started, reply, is_fallback=used_fallback)
        pack.latest_attempt = whole.number
        is_cut_off = reply.failure in (TRUNCATED, CUT_OFF_BY_BUDGET)
        lines = pack.payload.batch_lines
        size = lines[0].pack_size if lines else len(pack.members)
        parts = unpack(structs.replace(reply, failure=TRUNCATED) if is_cut_off else reply, size, self._schema)
        if lines:  # A journal that was restored from an output may not have all the rows that were sent.
            parts = [parts[line.pack_position] for line in lines]
        if is_cut_off:
            reply.failure = None

        results = []
        for row, attempt, part in zip(pack.members, split_attempt(pack, whole), parts, strict=True):
            attempt.text = part.text
            attempt.finish_reason = part.finish_reason
            attempt.error_code = part.failure.code if part.failure else None
            attempt.error_message = part.failure.message if part.failure else None
            summary = self._summarise(row, attempt, part, endpoint)
            self._write(row, summary, attempt)
            results.append(RowResult(row, summary, attempt, part.failure))
        return whole, results

    def _write(self, item: WorkItem, summary: AttemptSummary, attempt: Attempt) -> None:
        if summary.used_fallback and not self._rules.allow_fallback:
            attempt.error_message = f"Not used: the provider served another model than {attempt.model_requested}."
        self._writer.finish_attempt(item.planned.request, summary, attempt)
        item.latest_attempt = attempt.number

    def _read_answer(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint) -> AttemptSummary:
        """Summarise a reply in the row's conversation, and set or clear its failure."""
        if item.conversation and not reply.used_provider_tools:
            _add_text_before_pause(reply, item.conversation.messages)
        if reply.message and reply.failure is None:
            reply.failure = self._check_tool_calls(item, reply.message)
        summary = self._summarise(item, started, reply, endpoint)
        if summary.kind and not summary.disallowed:
            reply.failure = None
        elif reply.failure == TRUNCATED and not summary.truncated:
            reply.failure = TRUNCATED_WITHOUT_TEXT
        return summary

    def _record_judgement(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint) -> AttemptSummary:
        """Summarise a judge's reply. Store its verdict, or else give the reply a failure."""
        from bulkgen.validation.judge import read_judgement  # Most jobs have no judge.

        summary = AttemptSummary(started.number, JUDGEMENT, preview_run=self._run.preview_run)
        summary.private = int(item.is_private)
        summary.used_fallback = int(is_fallback(endpoint.profile, started.model_requested or "", reply))
        is_truncated = reply.failure == TRUNCATED
        if (reply.failure and not is_truncated) or not self._rules.allows(summary):
            return summary
        if judgement := read_judgement(reply.text or ""):
            reply.failure = None
            code = JUDGE_PASSED if judgement.passes else JUDGE_FAILED
            verdict = Verdict(0, JUDGED, self._run.number, self._run.preview_run, code, judgement.reason)
            verdict.judge_key = item.judge_key
            self._writer.add_verdict(item.planned.row, item.planned.request, verdict)
        elif is_truncated:
            reply.failure = TRUNCATED_VERDICT
        else:
            problem = f'Its reply is not JSON with "pass" and "reason": {shorten(reply.text or "", 200)}'
            reply.failure = CallFailure(FailureKind.TRANSIENT, "bad_response", problem)
        return summary

    def _classify(self, item: WorkItem, message: Json | None) -> ReplyContent:
        """Return whether a reply is an answer or a request to run tools.

        `message` is given only if the reply calls tools or was paused.
        """
        if message is None or not (item.request.params.get("tools") or is_paused_turn(message)):
            return self._text_answer
        return ReplyContent(TOOL_CALLS if needs_another_turn(item, message, self._job_tools) else ANSWER)

    def _check_tool_calls(self, item: WorkItem, message: Json) -> CallFailure | None:
        """Return a failure if a call to an unknown tool would otherwise be taken for the answer.

        In a tool loop there is no failure, because the model is sent an error as that call's result.
        """
        declared = {get_function(tool).get("name") for tool in item.request.params.get("tools") or ()}
        unknown = called_tools(message) - declared
        if not unknown or self._classify(item, message).kind == TOOL_CALLS:
            return None
        names = shorten(", ".join(sorted(map(str, unknown))), 200)
        return CallFailure(
            FailureKind.TRANSIENT, "bad_response", f"The model called a tool that was not offered: {names}."
        )

    def _summarise(self, item: WorkItem, started: Attempt, reply: Reply, endpoint: Endpoint) -> AttemptSummary:
        summary = AttemptSummary(started.number, preview_run=self._run.preview_run, max_tokens=item.max_tokens)
        summary.private = int(item.is_private)
        if item.is_escalated:
            summary.escalated = 1
        if is_fallback(endpoint.profile, started.model_requested or "", reply):
            summary.used_fallback = 1
        if reply.failure is None:
            summary.kind, summary.needs_verdict = self._classify(item, reply.message)
        elif reply.failure.code == TRUNCATED.code and (reply.text or "").strip() and not reply.message:
            summary.kind, summary.needs_verdict = self._text_answer
            summary.truncated = 1
        if not self._rules.allows(summary):
            summary.disallowed = 1
        return summary


def _add_text_before_pause(reply: Reply, earlier_messages: list[Json]) -> None:
    """If the reply continues a paused turn, start it with the part of the answer that came before the pause."""
    if not (earlier_messages and is_paused_turn(earlier_messages[-1])):
        return
    earlier_text = earlier_messages[-1]["content"]
    if earlier_text.strip() and reply.finish_reason:
        reply.text = earlier_text + (reply.text or "")
        if reply.failure == EMPTY_ANSWER:
            reply.failure = None
