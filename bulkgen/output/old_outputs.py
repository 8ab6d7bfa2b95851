"""Converts the private column of formats 1 and 2, which described a row's result and held no records.

Each row is turned into records from which `decide` produces that same row, and is then restored like any other. In this
module, `row` is a row of the output as a dict.
"""

from bulkgen.providers.errors import is_truncation
from bulkgen.records import (
    ANSWER,
    DONE,
    EDIT,
    EDITOR_REJECTED,
    FAILED,
    GAVE_UP,
    INVALID_OUTPUT,
    KEPT,
    REJECTED,
    SEND,
    UNDONE,
    Attempt,
    AttemptSummary,
    Json,
    OldDecisions,
    OldRowState,
    OldText,
    RowState,
    SavedAttempt,
    SavedLink,
    Usage,
    Verdict,
)
from bulkgen.state.decide import Content, validation_problem
from bulkgen.state.history import REVIEW_KINDS, RequestLink, find_review_verdict, format_1_rejection
from bulkgen.text import load_json


def upgrade_state(old: OldRowState, row: Json, max_tokens: dict[str, int]) -> RowState:
    """Return a row's state in the current format. `max_tokens` has the limit of each template, by name."""
    state = old.without_history()
    records = _RecordBuilder(old, row, max_tokens)
    if old.decisions:
        records.add_reviewed(old.decisions)
    else:
        records.add_unreviewed()
    state.links = list(records.links.values())
    return state


def downgrade_state(state: RowState, row: Json) -> OldRowState:
    """Return the state that format 2 stored for a row, which some prompts of that time contain."""
    links = state.links or []
    texts = sorted(
        ((link, saved) for link in links for saved in link.attempts), key=lambda text: text[1].summary.attempt
    )
    in_columns = {saved.column: (link, saved) for link, saved in texts if saved.column}
    verdicts = [verdict for link in links for verdict in link.verdicts]
    failures = (verdict.rules_fingerprint for verdict in verdicts if verdict.kind == GAVE_UP)
    fingerprint = next(failures, "") if row["status"] == "failed" else None
    if row["status"] in ("ok", "waiting"):
        status = KEPT if state.content_hash else DONE
    else:
        status = state.exclusion or (FAILED if fingerprint else SEND)

    old = OldRowState(status, state.hash or None, state.request_template or None, state.key, fingerprint)
    old.filled = state.filled
    old.batch_lines = state.batch_lines or None
    answer_link, _ = in_columns.get("draft") or in_columns.get("content") or (None, None)
    if status != DONE and (answer_link or row["content"] is not None):
        old.content_hash = answer_link.hash if answer_link else state.hash
        old.content_template = answer_link.request_template if answer_link else state.request_template
    old.used_fallback = "content" in in_columns and bool(in_columns["content"][1].summary.used_fallback)
    # An ordinary answer has records only if the row has been reviewed, perhaps under a request that is not kept.
    is_ordinary = status == DONE and any(_is_ordinary_content(saved) for _, saved in texts)
    if is_ordinary or "draft" in in_columns or any(verdict.kind in REVIEW_KINDS for verdict in verdicts):
        described = (_describe_text(link, saved, row) for link, saved in texts)
        kept = [text for text in described if text.column or text.verdict_kind not in ("", UNDONE)]
        billed_hash = next((link.hash for link, saved in texts if saved.has_usage and link.hash != state.hash), None)
        old.decisions = OldDecisions(kept, billed_hash, has_rejection=row.get("review") == "rejected")
    return old


def _is_ordinary_content(saved: SavedAttempt) -> bool:
    summary = saved.summary
    is_unusual = summary.truncated or summary.used_fallback or summary.private
    return saved.column == "content" and saved.has_usage and not is_unusual


def _describe_text(link: SavedLink, saved: SavedAttempt, row: Json) -> OldText:
    record = saved.record
    text = OldText(link.hash, link.request_template, saved.column, is_draft=saved.column == "draft")
    text.is_edit = saved.summary.kind == EDIT
    text.used_fallback = bool(saved.summary.used_fallback)
    text.finish_reason = record.finish_reason if record else row["finish_reason"]
    text.tool_calls = record.tool_calls if record else load_json(row["tool_calls"] or "null")
    if record:
        text.text = record.text
        text.source = record.completion_id
    history = RequestLink(0, link.hash, 0, "", [], link.verdicts)
    text.problem = validation_problem(Content(history, saved.summary))
    if verdict := find_review_verdict(history, saved.summary.attempt):
        text.verdict_kind = verdict.kind
        text.note = verdict.message
        text.code = verdict.code
    return text


class _RecordBuilder:
    """Builds the links of one row, with their attempts and verdicts."""

    def __init__(self, old: OldRowState, row: Json, max_tokens: dict[str, int]) -> None:
        self._old = old
        self._row = row
        self._max_tokens = max_tokens
        self._attempt_count = 0
        self.links: dict[str, SavedLink] = {}

    def add_unreviewed(self) -> None:
        old = self._old
        row = self._row
        if old.content_hash:
            # The row has no good answer to its current request. A kept one reports the usage of the earlier request.
            link = self._link(old.content_hash, old.content_template, is_wanted=True)
            self._add_content(link, has_usage=old.status == KEPT)
            if old.content_hash == old.hash and row["stale"]:
                # Format 1 left a text in `content` after a check had rejected it.
                link.verdicts.append(format_1_rejection(self._attempt_count))
        if old.hash and old.status != KEPT and (row["attempts"] or not old.exclusion):
            # A skipped or invalid row keeps the content that it has, so that link must stay its most recent one.
            link = self._link(old.hash, old.request_template, is_wanted=not old.exclusion)
            if row["status"] == "ok":
                self._add_content(link, has_usage=True)
            else:
                self._add_outcome(link)

    def add_reviewed(self, review: OldDecisions) -> None:
        """Add the records of a row that has a draft, or the decisions of an editor or an undo."""
        old = self._old
        rejections = []
        for text in review.texts:
            verdict = self._add_text(text)
            if verdict and verdict.kind == EDITOR_REJECTED and review.has_rejection:
                rejections.append(verdict)
        billed_hash = review.billed_hash or old.hash
        if not billed_hash:
            return
        link = self._link(billed_hash, old.request_template, is_wanted=not old.exclusion)
        link.verdicts += [verdict for verdict in rejections if verdict not in link.verdicts]
        if review.is_undone:
            link.verdicts.append(Verdict(0, UNDONE, 0))
        self._add_outcome(link)

    def _link(self, request_hash: str, template_name: str | None, *, is_wanted: bool) -> SavedLink:
        link = self.links.setdefault(request_hash, SavedLink(request_hash, template_name or "", [], [], run=-1))
        if is_wanted:
            link.run = 0
        return link

    def _add_attempt(self, link: SavedLink) -> SavedAttempt:
        self._attempt_count += 1
        link.attempts.append(SavedAttempt(AttemptSummary(self._attempt_count)))
        return link.attempts[-1]

    def _add_answer(self, link: SavedLink, finish_reason: str | None, *, used_fallback: bool) -> SavedAttempt:
        saved = self._add_attempt(link)
        saved.summary.kind = ANSWER
        saved.summary.truncated = int(is_truncation(finish_reason))
        saved.summary.used_fallback = int(used_fallback)
        return saved

    def _add_content(self, link: SavedLink, *, has_usage: bool) -> None:
        saved = self._add_answer(link, self._row["finish_reason"], used_fallback=self._old.used_fallback)
        saved.summary.max_tokens = self._max_tokens.get(link.request_template, 0)
        saved.column = "content"
        saved.has_usage = has_usage

    def _add_text(self, text: OldText) -> Verdict | None:
        """Add a text with its verdicts, and return the review verdict if it has one."""
        row = self._row
        link = self._link(text.hash, text.request_template, is_wanted=bool(text.column or text.is_draft))
        saved = self._add_answer(link, text.finish_reason, used_fallback=text.used_fallback)
        saved.column = text.column
        record = Attempt(0, 0, "", 0.0, row["model_requested"], Usage(), model=row["model"], text=text.text)
        record.endpoint = row.get("endpoint")
        record.finish_reason = text.finish_reason
        if text.tool_calls:
            content = row[text.column] if text.column else text.text
            record.message = {"role": "assistant", "content": content, "tool_calls": text.tool_calls}
        if text.is_edit:
            saved.summary.kind = EDIT
            saved.summary.private = 1
            record.completion_id = text.source
        saved.record = record
        number = saved.summary.attempt
        if text.problem:
            link.verdicts.append(Verdict(number, REJECTED, 0, code=INVALID_OUTPUT, message=text.problem))
        if not text.verdict_kind:
            return None
        link.verdicts.append(Verdict(number, text.verdict_kind, -1, code=text.code, message=text.note))
        return link.verdicts[-1]

    def _add_outcome(self, link: SavedLink) -> None:
        """Add an attempt without a text that stands for all those at the request, and the row's failure."""
        row = self._row
        if row["attempts"]:
            self._add_attempt(link).has_usage = True
        if row["status"] == "failed":
            verdict = Verdict(self._attempt_count, GAVE_UP, 0, code=row["error_code"])
            verdict.message = row["error_message"] or ""
            verdict.rules_fingerprint = self._old.rules_fingerprint or ""
            link.verdicts.append(verdict)
