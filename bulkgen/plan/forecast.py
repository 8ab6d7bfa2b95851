"""Works out which texts a step will have after a run, so that `plan` and `preview` can plan the steps after it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from bulkgen.cancellation import CancelCheck
from bulkgen.output.chain import hash_text
from bulkgen.output.step_texts import StepText
from bulkgen.plan.earlier_steps import EarlierResults
from bulkgen.plan.history import HistoryLoader, LoadedRow
from bulkgen.plan.placeholders import Placeholders
from bulkgen.plan.planner import Plan, classify_row
from bulkgen.records import REVIEW_REQUIRED, Json
from bulkgen.state.decide import Content, decide
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import KeyedRecords
from bulkgen.text import to_json_text

# A row of the joined output is counted as the first of these that any step makes of it.
KIND_PRECEDENCE = ("invalid", "failed", "changed", "new", "unchanged", "skipped")


class RowForecast(Struct, array_like=True, gc=False):
    """What a run will do to one row of a step."""

    # This is how the row is counted over this step and the earlier ones.
    kind: str
    # Whether the row keeps the text that the step's output has, in which case the other fields are not used.
    is_clean: bool = False
    content: StepText | None = None
    # This is a stored text that still needs an editor's approval or the judge's verdict.
    draft: StepText | None = None
    needs_approval: bool = False
    # If the row will get a new answer, these describe its request.
    request_hash: str = ""
    max_tokens: int = 0


_encode_row = msgspec.msgpack.Encoder().encode
_decode_row = msgspec.msgpack.Decoder(RowForecast).decode


class StepForecast:
    """The forecasts for all the rows of one step, which are kept in `scratch`.

    `will_send` is false for a step that the command leaves out. `has_current_output` says whether the step's output
    holds the texts of its clean rows. `previous` is the forecast of the step just before.
    """

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        scratch: Journal,
        previous: "StepForecast | None",
        check_cancelled: CancelCheck,
        *,
        will_send: bool,
        has_current_output: bool,
    ) -> None:
        config = plan.prepared.config
        assert config.step
        self._journal = journal
        self._previous = previous
        self._dimension_count = len(config.reading.dimensions)
        self._rules = plan.prepared.rules
        self._previous_rules = journal.state().last_run.rules
        self._will_send = will_send
        self._has_current_output = has_current_output
        self.placeholders = Placeholders(config.step.name, plan.prepared.code.validators.schema, journal)
        self.joined_kinds: Counter[str] = Counter()
        # Whether any row may get another text than the output has, and whether any will be waiting for an editor.
        self.has_changes = False
        self.has_drafts = False
        with scratch.transaction():
            self._records = KeyedRecords(scratch, self._list_rows(plan, check_cancelled))

    def find(self, row_id: str) -> RowForecast | None:
        record = self._records.find(row_id)
        return _decode_row(record) if record else None

    def _list_rows(self, plan: Plan, check_cancelled: CancelCheck) -> Iterator[tuple[str, bytes]]:
        loader = HistoryLoader(plan.prepared, self._journal, plan.staging, plan.shared_requests, check_cancelled)
        # The user's code may reject or correct the answer of a clean row.
        trusts_clean = self._has_current_output and not plan.prepared.config.validation.runs_user_code
        for chunk in plan.staging.chunks_with_plan():
            check_cancelled()
            loaded = loader.load([staged for staged, _ in chunk if not (staged.is_clean and trusts_clean)])
            for staged, is_answered in chunk:
                if staged.is_clean and trusts_clean:
                    row = RowForecast("skipped" if staged.scanned.exclusion else "unchanged", is_clean=True)
                else:
                    row = self._forecast(next(loaded), is_answered=is_answered and self._will_send)
                row.kind = self._join_kind(staged.scanned.id, row.kind)
                self.joined_kinds[row.kind] += 1
                yield staged.scanned.id, _encode_row(row)

    def _forecast(self, loaded: LoadedRow, *, is_answered: bool) -> RowForecast:
        scanned = loaded.current.scanned
        previous = decide(loaded.previous, self._previous_rules) if loaded.previous else None
        decision = decide(loaded.current, self._rules)
        is_skipped = decision.status == "skipped"
        row = RowForecast(classify_row(loaded, previous, decision), content=self._load(decision.content, is_skipped))
        if is_answered and decision.unjudged:
            row.draft = self._load(decision.unjudged, is_skipped)
        elif is_answered:
            row.request_hash = scanned.hash
            row.max_tokens = scanned.max_tokens
        elif decision.is_answered and not decision.is_edited:
            row.draft = self._load(decision.draft, is_skipped)
        row.needs_approval = self._rules.review == REVIEW_REQUIRED and bool(row.draft or row.request_hash)
        self.has_drafts = self.has_drafts or row.needs_approval
        self.has_changes = True
        return row

    def _load(self, content: Content | None, is_skipped: bool) -> StepText | None:
        if content is None:
            return None
        attempt = self._journal.attempt(content.summary.attempt)
        return to_step_text(content.text or attempt.text, attempt.tool_calls, is_skipped=is_skipped)

    def _join_kind(self, row_id: str, kind: str) -> str:
        if self._previous is None:
            return kind
        # A row whose list is empty keeps the id that it had.
        earlier = self._previous.find(row_id) or self._previous.find(row_id.rsplit("/", self._dimension_count)[0])
        return min(kind, earlier.kind, key=KIND_PRECEDENCE.index) if earlier else kind


class ExpectedResults(EarlierResults):
    """Gives a later step the texts that the earlier steps will have. `with_drafts` treats every draft as approved."""

    def __init__(self, paths: Mapping[str, Path], *, with_drafts: bool) -> None:
        super().__init__(paths)
        self._with_drafts = with_drafts
        self.forecasts: dict[str, StepForecast] = {}
        # These are the results of previewed rows, by step and id. They beat the forecasts.
        self.previewed: dict[tuple[str, str], StepText | None] = {}
        # The steps for which a placeholder has been given out.
        self.estimated_steps: set[str] = set()

    def replace(self, step: str, row_id: str, published: StepText | None) -> StepText | None:
        text = self._find_text(step, row_id, published)
        if text is None or published is None or text is published:
            return text
        if text.text_hash == published.text_hash:
            return structs.replace(published, is_skipped=text.is_skipped)
        return structs.replace(text, replaced_hashes=[*published.replaced_hashes, published.text_hash])

    def _find_text(self, step: str, row_id: str, published: StepText | None) -> StepText | None:
        if (step, row_id) in self.previewed:
            return self.previewed[step, row_id]
        forecast = self.forecasts[step]
        row = forecast.find(row_id)
        if row is None or row.is_clean:
            return published
        if row.needs_approval and not self._with_drafts:
            return row.content
        if not row.request_hash:
            return row.draft or row.content
        self.estimated_steps.add(step)
        old_text = published.text if published else None
        return StepText(forecast.placeholders.make(row.request_hash, row.max_tokens, old_text), is_estimate=True)


class CurrentResults(EarlierResults):
    """Gives a later step the texts that the earlier steps have now. Those of a lost output come from its forecast."""

    def __init__(self, expected: ExpectedResults) -> None:
        super().__init__(expected.paths)
        self._lost = {step: forecast for step, forecast in expected.forecasts.items() if self.manifest(step) is None}

    def replace(self, step: str, row_id: str, published: StepText | None) -> StepText | None:
        row = self._lost[step].find(row_id) if step in self._lost else None
        return row.content if row else published


def to_step_text(text: str | None, tool_calls: list[Json] | None, *, is_skipped: bool = False) -> StepText | None:
    """Return an answer as a later step would read it from the output."""
    calls = to_json_text(tool_calls) if tool_calls else ""
    return StepText(text or calls, hash_text(text, calls), is_skipped=is_skipped) if text or calls else None
