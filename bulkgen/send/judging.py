"""Gives a run's answers their outcome under the judge, and prepares the requests for the verdicts that are missing."""

from msgspec import structs

from bulkgen.plan.judging import PreparedJudge, apply_judgement
from bulkgen.records import REJECTED, UNJUDGED, Attempt, Request, Run, Verdict
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.judgements import JudgementStore
from bulkgen.state.plan_table import PlanQueue
from bulkgen.state.writer import JournalWriter
from bulkgen.validation.judge import Rubric


class AnswerJudge:
    """The step of `ReplyProcessor` that follows the validators."""

    def __init__(self, judge: PreparedJudge, run: Run, journal: Journal, writer: JournalWriter) -> None:
        self._judge = judge
        self._run = run
        self._writer = writer
        self._store = JudgementStore(journal)
        self._planned_rows = PlanQueue(journal)

    def find_earlier_verdict(self, item: WorkItem, attempt: Attempt) -> Verdict | None:
        """Return the row's last verdict on an answer under today's rubric.

        Its text and its key are used again, so that a validator whose corrections vary cannot buy verdicts for ever.
        """
        planned = item.planned
        verdict = self._store.last_verdict(planned.row, planned.request_of(attempt.number), attempt.number)
        return verdict if verdict and verdict.judge_key.startswith(self._rubric(item).key_prefix) else None

    def judge(
        self, item: WorkItem, attempt: Attempt, sent: Request, passed: Verdict, earlier: Verdict | None
    ) -> Verdict:
        """Record and return the outcome of an answer to the request `sent`, which has passed the validators."""
        row = item.planned.row
        request = item.planned.request_of(attempt.number)
        if earlier:
            passed.text = earlier.text
            key = earlier.judge_key
        else:
            key = self._rubric(item).verdict_key(sent, passed.text or attempt.text or "")
        found = self._store.find(key, row, request)
        verdict = apply_judgement(passed, key, found.verdict if found else None)
        if found is None:
            if earlier is None or earlier.kind != UNJUDGED:  # The earlier one may keep the text published.
                self._writer.add_verdict(row, request, verdict)
            return verdict

        copy = structs.replace(found.verdict, run=self._run.number, preview_run=self._run.preview_run)
        if not found.is_own:
            self._writer.add_verdict(row, request, copy)
        self._writer.add_verdict(row, request, verdict)
        if verdict.kind == REJECTED and not (item.is_private or self._judge.is_row_specific):
            # The rows that share the request get only an answer that passes, but they may have published this one.
            for follower in self._planned_rows.followers(request):
                self._writer.add_verdict(follower.planned.row, request, copy)
                self._writer.add_verdict(follower.planned.row, request, verdict)
        return verdict

    def ask(self, item: WorkItem, attempt: Attempt, sent: Request, unjudged: Verdict) -> None:
        """Make the judge's request the row's next one."""
        text = unjudged.text or attempt.text or ""
        request = self._rubric(item).build_request(sent, text, self._judge.params)
        item.ask_judge(request, unjudged.judge_key, attempt)

    def _rubric(self, item: WorkItem) -> Rubric:
        rubric = self._store.rubric(item.planned.position)
        assert rubric  # A row that is sent has been rendered.
        return rubric
