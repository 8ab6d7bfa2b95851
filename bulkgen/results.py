"""The results of commands. A method of `Job` returns one of these, and `--json` prints its fields.

For a job with steps, a result covers the whole job, and its `steps` maps each name to that step's own result.
"""

import html
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from typing import Any, Protocol, Self

from bulkgen.errors import RunError
from bulkgen.records import STATUSES, Json
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON
from bulkgen.text import format_cost, format_count, shorten

DECISION_KINDS = ("approved", "edited", "rejected", "noted", "outdated", "invalid")
EXIT_FAILED_ROWS = 3
MAX_HTML_TEXT = 2000
MAX_HTML_ITEMS = 100
# `--json` leaves out each of these fields while it has this value.
OPTIONAL_FIELDS: Json = {
    "steps": {},
    "step": None,
    "spend": None,
    "notes": [],
    "after_review": None,
    "budget": None,
    "fits_budget": None,
    "pack": None,
    "also_exceeds_max_failed": False,
    "applied": None,
    "published": None,
    "outdated_in_shop": None,
    **dict.fromkeys(("gold", "differences", "right", "accuracy", "accuracy_low", "accuracy_high", "confusions")),
}


class Result:
    """The base class of results, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return f"<p><b>{type(self).__name__}</b></p>{_to_html(self)}"


class TableSource(Protocol):
    """Gives a result's rows in each form."""

    def to_arrow(self) -> Any: ...

    def to_pandas(self) -> Any: ...

    def to_polars(self) -> Any: ...


class TableResult(Result):
    """A result whose rows can be read as a table."""

    # This class is no dataclass, so the attribute is not one of a result's fields.
    _source: TableSource

    def with_source(self, source: TableSource) -> Self:
        """Return a copy that reads its rows from this source."""
        result = copy(self)
        object.__setattr__(result, "_source", source)
        return result

    def to_arrow(self) -> Any:
        """Return the rows as a pyarrow Table."""
        return self._source.to_arrow()

    def to_pandas(self) -> Any:
        """Return the rows as a pandas DataFrame. After a pandas input, it has that input's index and types."""
        return self._source.to_pandas()

    def to_polars(self) -> Any:
        """Return the rows as a Polars DataFrame."""
        return self._source.to_polars()


@dataclass(frozen=True, kw_only=True)
class RowTotals(Result):
    """The number of rows in the whole output, by status."""

    rows: int
    ok: int
    # The text of these rows is waiting for an editor.
    waiting: int
    failed: int
    pending: int
    skipped: int
    stale: int

    @property
    def row_counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", *STATUSES, "stale")}


@dataclass(frozen=True, kw_only=True)
class Overview(RowTotals):
    """The fields that `Summary` and `Status` share."""

    errors: dict[str, int]
    error_examples: dict[str, dict[str, str]]
    # For each rule of `[checks]`, and for the judge, this is the number of rows whose latest answer fails it.
    failed_checks: dict[str, int] = field(default_factory=dict)
    # This many rows have gone to the second model of `[escalate]`, whether or not it has answered them.
    escalated: int = 0
    output: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    estimated_requests: int
    # These requests were billed, but `cost_usd` leaves them out because their price is unknown.
    unpriced_requests: int
    billing_sources: dict[str, int]
    models: dict[str, int]
    # Each open batch has an id, status, requests and submitted_at.
    batches: list[Json]
    # If the job lists endpoints, each has a name, requests, cost_usd, unpriced_requests and retired (the reason).
    endpoints: list[Json] = field(default_factory=list)
    # This suggests a command, if some rows have failed or are waiting for an editor.
    next_step: str | None = None
    # In a step, this many of the skipped rows only wait for an earlier step's text. `--json` leaves this out.
    awaiting: int = field(default=0, repr=False)


@dataclass(frozen=True, kw_only=True)
class Summary(Overview, TableResult):
    """The result of `run`, `retry` or `cancel`.

    The counts of rows cover the whole output. The requests, tokens and cost are those of this run. `to_arrow`,
    `to_pandas` and `to_polars` read the output when they are called.
    """

    # This many rows had left the input, and this run took them out of the output.
    removed: int = 0
    stopped: str | None = None
    stop_message: str | None = None
    exit_code: int = 0
    # This is set if the exit code would be 3 but for a wait for a batch. With steps, it is set in the step's summary.
    also_exceeds_max_failed: bool = False
    seconds: float | None = None
    pace: dict[str, float | str | None] = field(default_factory=dict)
    # With `[publish]`, these are the editors' files, oldest first, and the path of each file that was written, by key.
    applied: "list[DecisionFile] | None" = None
    published: dict[str, str] | None = None
    # These are the ids or groups whose filled text has been withdrawn or replaced, and that no import file corrects.
    outdated_in_shop: list[str] | None = None
    steps: dict[str, "Summary"] = field(default_factory=dict)


class PublishError(RunError):
    """A run has ended, but could not write all the files of `[publish]`. Its summary says which it did write."""

    summary: Summary


@dataclass(frozen=True, kw_only=True)
class RunInfo(Result):
    """One run in a job's history."""

    run: int
    # This is "run", "retry", "cancel" or "preview", or "restore" for the history that was read back from an output.
    command: str
    started_at: datetime
    seconds: float | None
    # This is None for a run that was killed, or that is still going on.
    exit_code: int | None
    stopped: str | None
    message: str | None
    requests: int
    cost_usd: float | None
    unpriced_requests: int
    changed: int
    undone: bool
    steps: dict[str, "RunInfo"] = field(default_factory=dict)

    @property
    def went_wrong(self) -> bool:
        return bool(self.exit_code or self.message)


@dataclass(frozen=True, kw_only=True)
class Status(Overview):
    """The result of `status`. The requests, tokens and cost are the totals of all runs."""

    running: bool
    last_run: RunInfo | None
    # This is None, and `--json` leaves it out, unless `by`, `since` or `until` was given.
    spend: list[Json] | None = None
    steps: dict[str, "Status"] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PackSaving(Result):
    """The requests, tokens and money that a run would save with this value of `pack`."""

    pack: int
    requests: int
    tokens: int
    cost_usd: float | None


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    """The result of `plan`: what a run would send, and an estimate of what that would cost."""

    rows: int
    new: int
    changed: int
    unchanged: int
    failed: int
    skipped: int
    invalid: int
    removed: int
    to_send: int
    # These are the rows of `to_send` that have an answer, and need only the judge's verdict.
    to_judge: int
    # This is the number of requests that `dedupe` saves, or would save if it were on.
    repeats: int
    dedupe: bool
    # A pack counts once, and the judge's verdicts are included. Repairs, retries and tool turns are not.
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    seconds: float | None
    # This says what the estimate is based on.
    basis: str
    batch_saving_usd: float | None
    # This is set if the job does not pack its rows, and its shared instructions are most of the bill.
    pack_saving: PackSaving | None
    in_batches: int
    # This is the reason why `run` would refuse, if it would.
    guard: str | None
    first_problem: str | None
    first_request: Json | None
    # Only a job with steps has the fields from here on, and `--json` leaves out those that are empty.
    # These sentences say which rows are waiting, and what cannot be known before an earlier step has answered.
    notes: list[str] = field(default_factory=list)
    # This is what later runs will send once an editor has approved the drafts. It is not part of `to_send`.
    after_review: "Projection | None" = None
    # This compares the estimate with what is left of the budget.
    budget: str | None = None
    fits_budget: bool | None = None
    steps: dict[str, "PlanResult"] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PreviewRow(Result):
    """One row of a preview."""

    id: str
    # This is "ok", "failed" or "pending". In a job with steps it can also be "skipped".
    status: str
    content: str | None = None
    tool_calls: list[Json] | None = None
    # If the job has a schema, this is the parsed answer.
    fields: Any = None
    error_code: str | None = None
    error_message: str | None = None
    judge_reason: str | None = None
    # This is the last reply of a row that failed validation, was cut off or was refused.
    failed_text: str | None = None
    # Whether the answer or the error is that of the second model of `[escalate]`.
    escalated: bool = False
    steps: dict[str, "PreviewRow"] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        return f"{self.error_code}: {self.error_message}" if self.error_code else None


@dataclass(frozen=True, kw_only=True)
class Projection(Result):
    """An estimate of what it would take to send some rows."""

    to_send: int
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    seconds: float | None
    basis: str


@dataclass(frozen=True, kw_only=True)
class Preview(TableResult):
    """The result of `preview`. The requests, tokens and cost are those of this call.

    Its table has the previewed rows, with the schema's fields and the input's columns.
    """

    rows: list[PreviewRow]
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    unpriced_requests: int
    # This covers the rows that a run would still have to send.
    remaining: Projection
    stopped: str | None
    stop_message: str | None
    steps: dict[str, "Preview"] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        if self.stopped:
            return EXIT_CODE_BY_STOP_REASON[self.stopped]
        return EXIT_FAILED_ROWS if any(row.error_code for row in self.rows) else 0


@dataclass(frozen=True, kw_only=True)
class Confusion(Result):
    """A known answer, and the wrong answer that some rows got instead, or the error with which they failed."""

    expected: str
    answer: str | None
    error_code: str | None
    rows: int


@dataclass(frozen=True, kw_only=True)
class Difference(Result):
    """How two candidates compare on the rows that both finished, by McNemar's exact test."""

    better: str
    worse: str
    # These count the rows that only the better candidate got right, and those that only the worse one did.
    wins: int
    losses: int
    p_value: float
    within_chance: bool


@dataclass(frozen=True, kw_only=True)
class Candidate(Result):
    """One job or model in a comparison. Tokens, latency and cost cover the compared rows, whenever they were bought."""

    name: str
    ok: int
    failed: int
    pending: int
    prompt_tokens: int
    completion_tokens: int
    # This is the median time for a row, including its tool turns and repairs.
    latency_s: float | None
    cost_usd: float | None
    unpriced_requests: int
    projected_cost_usd: float | None
    # The projection covers this many rows: all that the job answers, whether or not they have an answer yet.
    projected_rows: int
    # This counts only what the comparison itself sent.
    requests: int
    stopped: str | None
    stop_message: str | None
    # This many of the finished rows went to the second model of `[escalate]`, whose answers and cost are included.
    escalated: int = 0
    # If pack sizes are compared, the answers were bought at this one, and a run does not reuse them.
    pack: int | None = None
    # With `gold`, these cover the rows that are ok or failed. The interval is a 95% Wilson interval.
    right: int | None = None
    accuracy: float | None = None
    accuracy_low: float | None = None
    accuracy_high: float | None = None
    confusions: list[Confusion] | None = None

    @property
    def rows(self) -> int:
        return self.ok + self.failed + self.pending


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """The result of `compare`."""

    candidates: list[Candidate]
    page: str
    # For jobs with steps, this is the step that was compared. The projected costs cover only that.
    step: str | None = None
    gold: str | None = None
    differences: list[Difference] | None = None

    @property
    def exit_code(self) -> int:
        """Return the code for the first candidate that stopped early. A failed row is a finding, and not an error."""
        return next(
            (EXIT_CODE_BY_STOP_REASON[candidate.stopped] for candidate in self.candidates if candidate.stopped), 0
        )


@dataclass(frozen=True, kw_only=True)
class RowDetails(Result):
    """The result of `show`."""

    id: str
    status: str
    stale: bool
    error_code: str | None
    error_message: str | None
    request: Json | None
    # These are the messages that followed the request: tool calls, their results, repairs and the last reply.
    conversation: list[Json]
    content: str | None
    attempts: list[Json]
    draft: str | None
    review: str | None
    review_note: str | None
    judge_reason: str | None
    steps: dict[str, "RowDetails"] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SheetProblem(Result):
    """A line of a review sheet that `apply` could not accept."""

    id: str
    line: int
    # This is "outdated" or "invalid".
    kind: str
    reason: str
    # In a job with steps, this is the step that the line belongs to.
    step: str | None = None


@dataclass(frozen=True, kw_only=True)
class ApplyResult(RowTotals):
    """The result of `apply`: the number of lines with each kind of decision, and the output's rows afterwards."""

    approved: int
    edited: int
    rejected: int
    # These lines have a new note and no decision.
    noted: int
    outdated: int
    invalid: int
    problems: list[SheetProblem]
    steps: dict[str, "ApplyResult"] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        return EXIT_FAILED_ROWS if self.problems else 0


@dataclass(frozen=True, kw_only=True)
class DecisionFile(Result):
    """What a run has done with a file in the folder of `[publish] decisions`. The counts are those of `ApplyResult`."""

    file: str
    # This is None if the file stays in the folder.
    moved_to: str | None = None
    # This is set if the file stays until someone corrects or removes it.
    problem: str | None = None
    approved: int = 0
    edited: int = 0
    rejected: int = 0
    noted: int = 0
    outdated: int = 0
    invalid: int = 0
    problems: list[SheetProblem] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class UndoResult(RowTotals):
    """The result of `undo`: the run that was undone, and the output's rows afterwards."""

    run: int
    started_at: datetime
    withdrawn: int
    # These answers stay, because an editor has decided on them since the run.
    kept: int
    already_undone: bool
    next_step: str
    steps: dict[str, "UndoResult"] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PruneResult(Result):
    """The result of `prune`."""

    journal: str
    freed_answers: int
    freed_prompts: int
    bytes_before: int
    bytes_after: int
    steps: dict[str, "PruneResult"] = field(default_factory=dict)


def to_json_fields(value: object) -> object:
    """Convert a value's results to the dicts that `--json` prints, without the optional fields that are unused."""
    if isinstance(value, list):
        return [to_json_fields(item) for item in value]
    items = _named_items(value)
    if isinstance(value, Result):
        items = {
            name: item for name, item in items.items() if name not in OPTIONAL_FIELDS or item != OPTIONAL_FIELDS[name]
        }
    return {name: to_json_fields(item) for name, item in items.items()} if items else value


def format_difference(difference: Difference) -> str:
    """Say in a sentence whether one candidate is more accurate than another."""
    p_value = "p < 0.001" if difference.p_value < 0.001 else f"p = {difference.p_value:.3f}"
    if difference.within_chance:
        return f"The difference between {difference.better} and {difference.worse} is within chance ({p_value})."
    return f"{difference.better} is more accurate than {difference.worse} ({p_value})."


def format_ending(run: RunInfo) -> str:
    """Describe how a run went wrong, in words that complete "The last run ..."."""
    if run.stopped == "batch" and run.exit_code is not None:
        return "left batches open"
    endings = {None: "was cut off", 1: "failed", 2: "was refused", EXIT_FAILED_ROWS: "left problems"}
    return endings.get(run.exit_code, "stopped early")


def format_endpoint(endpoint: Json) -> str:
    """Describe one item of `Overview.endpoints` in a line."""
    parts = [format_count(endpoint["requests"], "request")]
    if endpoint["requests"]:
        parts.append(format_cost(endpoint["cost_usd"], endpoint["unpriced_requests"]))
    if endpoint["retired"]:
        parts.append(f"retired ({endpoint['retired']})")
    return f"{endpoint['name']}: {', '.join(parts)}"


def format_batch(batch: Json) -> str:
    """Describe one item of `Overview.batches` in a line."""
    name = batch["id"] or "No id yet"
    since = batch["submitted_at"][:16].replace("T", " ")
    return f"{name}: {batch['status']}, {format_count(batch['requests'], 'request')}, since {since} UTC"


def _to_html(value: object) -> str:
    """Render a value as nested tables. All text is escaped, because it can come from a row or a model."""
    if items := _named_items(value):
        shown = [(name, item) for name, item in items.items() if item not in (None, [], {})]
        rows = [f"<tr><th>{_to_html(name)}</th><td>{_to_html(item)}</td></tr>" for name, item in shown]
        return f"<table>{''.join(rows)}</table>"
    if isinstance(value, list):
        return _list_to_html(value)
    text = "" if value is None else shorten(str(value), MAX_HTML_TEXT)
    return html.escape(text)


def _list_to_html(values: list[Any]) -> str:
    """Render a list of records as a table with a row for each, and any other list as lines."""
    shown = values[:MAX_HTML_ITEMS]
    omitted = f"<p>and {len(values) - len(shown):,} more</p>" if len(values) > len(shown) else ""
    records = [_named_items(value) for value in shown]
    if not all(records):
        return "<br>".join(map(_to_html, shown)) + omitted
    columns = {name: None for record in records for name, item in record.items() if item is not None}
    rows = ["".join(f"<th>{_to_html(name)}</th>" for name in columns)]
    rows += ["".join(f"<td>{_to_html(record.get(name))}</td>" for name in columns) for record in records]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{omitted}"


def _named_items(value: object) -> Mapping[str, Any]:
    """Return the fields of a result or the items of a dict. Any other value has none."""
    if is_dataclass(value):
        return {member.name: getattr(value, member.name) for member in fields(value) if member.repr}
    return value if isinstance(value, dict) else {}
