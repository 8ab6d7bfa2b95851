"""The types that bulkgen stores in a journal or an output, and their constants.

Error codes are stored too, but each is spelled where its failure is created, and never changes either.

What one release has stored must open in every later one, so these rules apply throughout the module:

- The value of a constant never changes.
- A new field needs a default. In a positional type (`array_like=True`, or a NamedTuple) it goes at the end.
- A renamed field keeps its first name in `field(name=...)`. For a type that is stored by key, msgspec would otherwise
  ignore the old key and silently use the default.

The module imports nothing else from bulkgen, so that every package can use it.
"""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from functools import reduce
from hashlib import blake2b
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Struct, field

# ---- Format versions and hashing ----

JOURNAL_FORMAT = 3
OUTPUT_FORMAT = 3

Json = dict[str, Any]

# A row of the output has one of these.
STATUSES = ("ok", "waiting", "failed", "pending", "skipped")

_encode_canonical = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> str:
    """Hash a value by its JSON, with the keys sorted."""
    return blake2b(_encode_canonical(value), digest_size=16).hexdigest()


# ---- Requests ----


class Request(Struct, array_like=True, omit_defaults=True, gc=False):
    """A prompt and its parameters, in a form that does not depend on the provider."""

    model: str
    messages: list[Json]
    params: Json
    max_tokens: int | None = None


decode_request = msgspec.json.Decoder(Request).decode


class Prompt(Struct, array_like=True, frozen=True, gc=False):
    """The texts of a request's system message and of its last user message."""

    system: str
    user: str


class DataTable(Struct):
    """A lookup table that templates can read."""

    rows: list[Json]
    # Whether the table comes from a format in which every cell is text, so digits stand for numbers.
    is_text: bool


class RequestTemplate(Struct, omit_defaults=True):
    """Everything that a job puts into its requests. It is stored so that rows can be rendered as an earlier job did."""

    model: str | None = None
    system: str | None = None
    prompt: str | None = None
    params: Json = {}
    # The parameters that were given as flags. They override those that a row sets.
    flag_params: Json = field(default_factory=dict, name="forced")
    tools: list[Json] = []
    schema: Json | None = None
    images: list[str] = []
    messages: list[Json] = []
    # The text of each included file, by name. A file that a row names is added when it is first read.
    files: dict[str, str] = {}
    data: dict[str, DataTable] = {}
    # If this is set, it replaces the digest of the schema's text in a request's hash.
    schema_identity: str | None = None
    # `compare` sets this to a candidate's pack size. It goes into the hash, so no run or other size sees the answers.
    compared_pack: int = 0

    @property
    def name(self) -> str:
        """Return the short hash under which the template is stored."""
        return digest(self)[:12]

    @property
    def max_tokens(self) -> int:
        """Return the token limit, or 0 if the template sets none."""
        return int((self.params | self.flag_params).get("max_tokens") or 0)


# ---- Attempts ----

# What an attempt contains. An editor's text is stored like a reply that cost nothing.
NO_CONTENT: Final = 0
ANSWER: Final = 1
TOOL_CALLS: Final = 2
EDIT: Final = 3
# A judge's reply is stored under the request whose answer it is about, but is never one of the row's texts.
JUDGEMENT: Final = 4


class Usage(Struct, array_like=True, omit_defaults=True, gc=False):
    """Token counts and a cost. None means that the figure is unknown."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    # Cache writes are included in `prompt_tokens`, and one-hour writes are included in cache writes.
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None


class Conversation(Struct, array_like=True):
    """The messages of tool turns and repairs that came between a row's request and an attempt."""

    messages: list[Json] = []
    turns: int = 0
    repairs: int = 0


# These say why a request was sent. A tool turn returns a tool's result, or continues a turn that the provider paused.
FIRST_ANSWER: Final = "answer"
REPAIR: Final = "repair"
TOOL_TURN: Final = "tool_turn"
JUDGE: Final = "judge"
# This is the first request to the second model of `[escalate]`.
ESCALATION: Final = "escalation"
# This is the name of that table and of its route.
ESCALATE: Final = "escalate"


def conversation_purpose(conversation: Conversation | None) -> str:
    """Return the purpose of a request to the row's own model that ends with this conversation."""
    if not (conversation and conversation.messages):
        return FIRST_ANSWER
    if conversation.messages[-1].get("role") != "user":
        return TOOL_TURN
    # After an editor's rejection the row starts again, with all its repairs.
    return REPAIR if conversation.repairs else FIRST_ANSWER


class Attempt(Struct, array_like=True, omit_defaults=True, gc=False):
    """One try at a request, and its reply. It is one line of the ledger, and only `prune` changes it afterwards."""

    number: int
    run: int
    row_id: str
    started_at: float
    model_requested: str | None
    usage: Usage
    error_code: str | None = None
    usage_estimated: bool = False
    cost_source: str | None = None
    # A budget assumes these amounts when the provider has not reported the usage.
    reserved_usd: float = field(default=0.0, name="held_usd")
    reserved_tokens: int = field(default=0, name="held_tokens")
    latency_ms: int | None = None
    http_status: int | None = None
    request_id: str | None = None
    completion_id: str | None = None
    model: str | None = None
    billing_source: str | None = None
    finish_reason: str | None = None
    text: str | None = None
    reasoning: str | None = None
    message: Json | None = None
    error_message: str | None = None
    conversation: Conversation | None = None
    # Only format 1 used this, for the results of the message's tool calls.
    tool_results: dict[int, str] | None = None
    # This is None for an attempt that was really sent. A record that was restored from an output stands for this many
    # attempts, which is 0 for an edit or a text without usage.
    restored_attempts: int | None = None
    batch_id: str | None = None
    # The `due` setting counts from this time, when the row was first put into a batch.
    first_batched_at: float | None = None
    # These are set only if the job lists endpoints. Otherwise the provider is that of the run.
    endpoint: str | None = None
    provider: str | None = None
    logprobs: list[Any] | None = None
    other_choices: list[Json] | None = None
    # Why it was sent. If this is empty, `conversation` tells whether it was an answer, a repair or a tool turn.
    purpose: str = ""
    # This is set if `retry` sent it with another prompt than that of its request.
    other_prompt: Prompt | None = None
    # A restored text has those of its `RowState`, because the texts themselves were lost with the journal.
    replaced_texts: list[str] | None = None
    # The rows of a pack have an attempt each. These are the number of the first of them, and how many there are.
    call: int = 0
    pack_size: int = 1
    # Whether it went to the second model of `[escalate]`, as its first request, a repair or a tool turn.
    is_escalated: bool = False

    @property
    def requests(self) -> int:
        """Return what the attempt adds to a count of requests, in which only the first row of a pack counts."""
        return 1 if not self.call or self.call == self.number else 0

    @property
    def route(self) -> str:
        """Return the name of the route that it took, which is empty for the job's own."""
        if self.purpose == JUDGE:
            return JUDGE
        return ESCALATE if self.is_escalated else ""

    @property
    def has_other_prompt(self) -> bool:
        return self.other_prompt is not None

    @property
    def tool_calls(self) -> list[Json] | None:
        return self.message.get("tool_calls") if self.message else None

    @property
    def was_sent(self) -> bool:
        """Return whether this is a real attempt, rather than an edit or a restored record."""
        return self.restored_attempts is None

    @property
    def includes_earlier_usage(self) -> bool:
        """Return whether this is a restored record whose usage includes that of all earlier attempts."""
        return bool(self.restored_attempts)

    @property
    def attempt_count(self) -> int:
        """Return the number of real attempts that this record stands for."""
        return 1 if self.restored_attempts is None else self.restored_attempts

    @property
    def was_billed(self) -> bool:
        return self.error_code is None or bool(self.usage.total_tokens or self.usage.prompt_tokens)


decode_attempt = msgspec.json.Decoder(Attempt).decode


class AttemptSummary(Struct, omit_defaults=True, gc=False):
    """The part of an attempt that `decide` needs, stored as the columns of `attempts`. Flags are 0 or 1."""

    attempt: int
    # This is NO_CONTENT, ANSWER, TOOL_CALLS, EDIT or JUDGEMENT.
    kind: int = field(default=NO_CONTENT, name="offers")
    truncated: int = field(default=0, name="cut_off")
    # Whether the provider served a different model from the one that was requested.
    used_fallback: int = field(default=0, name="substituted")
    # Whether the reply was truncated or came from a fallback model, and the run that received it did not allow that.
    disallowed: int = 0
    # Whether it was requested under a schema or a check, so it is not an answer until a verdict passes it.
    needs_verdict: int = 0
    # The number of the preview that sent it, or 0.
    preview_run: int = 0
    # The job's limit at the time, even if a retry sent a different one.
    max_tokens: int = 0
    # Whether it was made for some of the rows that share its request, and the others do not see it.
    private: int = 0
    # This mirrors `Attempt.is_escalated`.
    escalated: int = 0
    # The whole attempt, compressed. It is loaded only on request.
    record: bytes | None = None


# ---- Verdicts ----

# A validator accepted or rejected a text.
PASSED: Final = "passed"
REJECTED: Final = "rejected"
# A text has passed the validators, and needs a judge's verdict.
UNJUDGED: Final = "unjudged"
# A text has passed the validators, but `when` in `[escalate]` sends its row to the second model.
ESCALATED: Final = "escalated"
# A judge gave the verdict that was bought under `judge_key`. `message` is its reason, and `attempt` is 0.
JUDGED: Final = "judged"
# A run stopped trying, so the row failed.
GAVE_UP: Final = "gave_up"
# An editor approved or rejected a text.
APPROVED: Final = "approved"
EDITOR_REJECTED: Final = "vetoed"
# The text was already in the output when review was turned on.
AUTO_APPROVED: Final = "stands"
# `undo` withdrew the text.
UNDONE: Final = "undone"
# An editor left a note on a text, and no decision.
NOTED: Final = "noted"
# Later decisions have replaced the lines of editors' files whose ids `code` lists, with spaces. `attempt` is 0.
SUPERSEDED: Final = "superseded"

# This replaces the row number in a verdict that applies to all the rows that share a request.
ALL_ROWS: Final = 0
# This is the code of an undo that applies to one row, while other rows may keep the text.
THIS_ROW_ONLY: Final = "alone"
# These are the codes of a JUDGED verdict.
JUDGE_PASSED: Final = "pass"
JUDGE_FAILED: Final = "fail"
# This is the code of an UNJUDGED text that is already in the output, and stays there until a verdict fails it.
STAYS_PUBLISHED: Final = "published"
# This is the code of a PASSED text that `on_change = "keep"` has exempted from the judge.
JUDGE_WAIVED: Final = "waived"
# This is the code of a rejected text, and of a row's failure when no repair of it has passed.
INVALID_OUTPUT: Final = "invalid_output"
# This is the code of a row's failure when its answer could not be given a verdict.
JUDGE_ERROR: Final = "judge_error"

# These are the rules under which the problems from the schema and from the Python check are recorded.
SCHEMA_RULE: Final = "schema"
PYTHON_CHECK_RULE: Final = "check"


class Problem(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """One way in which a text breaks a rule."""

    # The rule's name, such as "numbers", "title.max_length" or "judge".
    rule: str
    message: str
    # This is true for a rule that can be wrong.
    editor_may_overrule: bool = False
    # The offending numbers or words, as they are spelled in the text.
    excerpts: tuple[str, ...] = ()
    # These sentences address the model, so an editor is not shown them.
    advice: str = ""
    # For a check that reads the row's columns, this is a digest of what they made it ask for.
    setting_digest: str = ""

    def describe_for_repair(self) -> str:
        return f"{self.describe()} {self.advice}" if self.advice else self.describe()

    def describe(self) -> str:
        """Return the message with the rule's name. The schema's and the Python check's messages need none."""
        return self.message if self.rule in (SCHEMA_RULE, PYTHON_CHECK_RULE) else f"{self.rule}: {self.message}"


class Verdict(Struct, omit_defaults=True, gc=False):
    """What a validator, an editor or an undo said about an attempt, stored as the columns of `verdicts`.

    In an editor's verdict, `message` is the note and `code` is a hash of the line of the review sheet that it came
    from. For an editor or an undo, `run` is the latest run at the time.
    """

    # For GAVE_UP, this is the latest attempt that had been made for any row.
    attempt: int
    # This is one of the outcomes that are defined above, such as EDITOR_REJECTED or UNDONE.
    kind: str = field(name="says")
    run: int
    preview_run: int = 0
    code: str = ""
    message: str = ""
    # For GAVE_UP, this is the result of `Rules.failure_fingerprint`. If it is empty, the failure is temporary.
    rules_fingerprint: str = field(default="", name="rules")
    # For PASSED, REJECTED, UNJUDGED and ESCALATED, this is the corrected text, if it differs from the attempt's.
    text: str = ""
    # These are the reasons for a rejection. A verdict from before 0.3.0 has only `message`. An editor's rejection has
    # them only if its text had already failed.
    problems: tuple[Problem, ...] = ()
    # A digest of what a judge was asked.
    judge_key: str = ""

    def describe_for_user(self) -> str:
        """Return the message without the sentences that address the model."""
        return "\n".join(problem.describe() for problem in self.problems) or self.message


# In the fingerprint of the second model's failure, this follows `Rules.escalation`.
ESCALATION_SEPARATOR: Final = ">"


class Rules(Struct, frozen=True):
    """The settings that decide whether a reply is acceptable.

    A change applies to stored replies, and sends nothing by itself. The defaults are for format 1, which did not store
    the rules: there a reply counts as it did when it arrived.
    """

    allow_truncated: bool | None = None
    allow_fallback: bool | None = None
    # A digest of the check's source.
    check_digest: str | None = field(default=None, name="check")
    repairs: int = 0
    turns: int = 0
    review: str | None = None
    # A digest of the job's delivery fields, if it has any. They are not in the request hash, but can cause a refusal.
    delivery: str = ""
    # A digest of the judge's criteria and model, if the job has a judge.
    judge: str = ""
    # A digest of the second model and its params, if the job has `[escalate]`.
    escalation: str = ""
    # This is `when` in `[escalate]`.
    escalate_when: str = ""

    def allows(self, summary: AttemptSummary) -> bool:
        """Return whether a reply may be used, given that it may be truncated or come from a fallback model."""
        if not (summary.truncated or summary.used_fallback):
            return True
        if self.allow_truncated is None:
            return not summary.disallowed
        if summary.truncated and not self.allow_truncated:
            return False
        return not summary.used_fallback or bool(self.allow_fallback)

    def failure_fingerprint(self, code: str, max_tokens: int | None, *, is_escalated: bool = False) -> str:
        """Return a fingerprint of the rules that can cause a failure with this code.

        A failed row is sent again when the fingerprint changes, so its spelling is a stored format.
        """
        rules_by_code = {
            "truncated": f"{self.allow_truncated}",
            INVALID_OUTPUT: f"{self.check_digest} {self.repairs} {self.judge}".rstrip(),
            "too_many_turns": f"{self.turns}",
            # These replies were paid for, and no delivery field can have caused them.
            "refused": "",
            "empty": "",
        }
        fingerprint = f"{max_tokens or None} {rules_by_code.get(code, self.delivery)}"
        return f"{self.escalation}{ESCALATION_SEPARATOR}{fingerprint}" if is_escalated else fingerprint


# With this value of `review`, a text becomes a row's content only after an editor has approved it.
REVIEW_REQUIRED: Final = "required"
# With this one, only a text that still fails validation after its repairs waits for an editor.
REVIEW_FLAGGED: Final = "flagged"


# ---- Runs and their usage ----

DAY_S = 86400
# Daily usage is kept for this many days, which covers a monthly budget.
DAYS_KEPT = 31


class UsageTotals(Struct):
    """Totals over attempts. They are stored with each run, and in the output in case the journal is lost."""

    requests: int = 0
    # The number of requests whose usage is an estimate.
    estimated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = None
    # The number of tokens for each billing source.
    billing_sources: dict[str, int] = {}
    cost_by_source: dict[str, float] = {}
    # The number of requests that each model answered.
    models: dict[str, int] = {}
    # Budgets count these amounts. The key is the UTC day since the epoch.
    usd_by_day: dict[int, float] = {}
    tokens_by_day: dict[int, int] = {}
    max_request_usd: float = field(default=0.0, name="dearest_usd")
    max_request_tokens: int = field(default=0, name="dearest_tokens")
    # The number of requests that were billed at an unknown price, and so are missing from `cost_usd`.
    unpriced: int = 0
    requests_by_endpoint: dict[str, int] = {}
    cost_by_endpoint: dict[str, float] = {}
    unpriced_by_endpoint: dict[str, int] = {}

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def rounded_cost(self) -> float | None:
        """Return the cost without the rounding error that adding floats leaves."""
        return self.cost_usd and round(self.cost_usd, 10)

    def record(self, attempt: Attempt) -> None:
        """Add one attempt to the totals."""
        usage = attempt.usage
        tokens = usage.total_tokens or 0
        cost = usage.cost_usd or 0.0
        requests = attempt.requests if attempt.call else 1
        self.requests += requests
        self.prompt_tokens += usage.prompt_tokens or 0
        self.completion_tokens += usage.completion_tokens or 0
        if usage.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + cost
        elif attempt.was_billed:
            self.unpriced += requests
        if source := attempt.billing_source:
            self.billing_sources[source] = self.billing_sources.get(source, 0) + tokens
            self.cost_by_source[source] = self.cost_by_source.get(source, 0.0) + cost
        if endpoint := attempt.endpoint:
            self.requests_by_endpoint[endpoint] = self.requests_by_endpoint.get(endpoint, 0) + requests
            if usage.cost_usd is not None:
                self.cost_by_endpoint[endpoint] = self.cost_by_endpoint.get(endpoint, 0.0) + cost
            elif attempt.was_billed:
                self.unpriced_by_endpoint[endpoint] = self.unpriced_by_endpoint.get(endpoint, 0) + requests
        if model := attempt.model:
            self.models[model] = self.models.get(model, 0) + requests
        if attempt.usage_estimated:
            self.estimated += requests
        elif attempt.call or tokens > self.max_request_tokens or cost > self.max_request_usd:
            self.max_request_usd = max(self.max_request_usd, cost * attempt.pack_size)
            self.max_request_tokens = max(self.max_request_tokens, tokens * attempt.pack_size)
        day = int(attempt.started_at // DAY_S)
        self.usd_by_day[day] = self.usd_by_day.get(day, 0.0) + max(cost, attempt.reserved_usd)
        self.tokens_by_day[day] = self.tokens_by_day.get(day, 0) + max(tokens, attempt.reserved_tokens)

    @classmethod
    def total(cls, parts: Iterable["UsageTotals"]) -> "UsageTotals":
        return reduce(cls.plus, parts, cls())

    def plus(self, other: "UsageTotals") -> "UsageTotals":
        return self._combine(other, sign=1)

    def minus(self, other: "UsageTotals") -> "UsageTotals":
        """Return the difference. No figure falls below zero, and each maximum is the greater of the two."""
        return self._combine(other, sign=-1)

    def at_least(self, other: "UsageTotals") -> "UsageTotals":
        """Return the greater of each pair of figures."""
        return self.plus(other.minus(self))

    def _combine(self, other: "UsageTotals", *, sign: int) -> "UsageTotals":
        result = UsageTotals(
            max_request_usd=max(self.max_request_usd, other.max_request_usd),
            max_request_tokens=max(self.max_request_tokens, other.max_request_tokens),
        )
        for name in ("requests", "estimated", "unpriced", "prompt_tokens", "completion_tokens", "cost_usd"):
            left = getattr(self, name)
            right = getattr(other, name)
            if left is not None or right is not None:
                setattr(result, name, max(0, (left or 0) + sign * (right or 0)))
        breakdowns = [name for name in self.__struct_fields__ if isinstance(getattr(self, name), dict)]
        for name in breakdowns:
            amounts = Counter(getattr(self, name))
            if sign > 0:
                amounts.update(getattr(other, name))
            else:
                amounts.subtract(getattr(other, name))
            keys = sorted(amounts)[-DAYS_KEPT:] if name.endswith("_by_day") else amounts
            setattr(result, name, {key: max(0, amounts[key]) for key in keys})
        return result


class Run(Struct):
    """One execution of a job."""

    number: int
    # This is "run", "retry", "cancel", "preview", "apply" or "undo", or "restore" for records from an output.
    command: str
    provider: str | None
    started_at: float
    first_attempt: int
    ended_at: float | None = None
    # The reason why the run stopped early, if it did.
    stopped: str | None = None
    # This is None while the run is in progress, and if it was killed.
    totals: UsageTotals | None = field(default=None, name="books")
    stop_message: str | None = None
    # Whether the run has no exit code, because it is in progress or was killed. Format 1 stored neither this nor the
    # code.
    is_open: bool = False
    exit_code: int | None = None
    # If a budget stopped the run, this is when its next period starts.
    budget_renews_at: float | None = None
    is_undone: bool = False
    # The reason why each retired endpoint was retired, by its name.
    retired: dict[str, str] = {}
    # For an undo, this is the number of the run that it takes back.
    undoes: int = 0
    # This is the duration in the command's summary, if it had one. It includes the planning before `started_at`.
    seconds: float | None = None

    @property
    def preview_run(self) -> int:
        """Return the run's number if it is a preview, and otherwise 0."""
        return self.number if self.command == "preview" else 0

    @property
    def is_amendment(self) -> bool:
        """Return whether this is an `apply` or an `undo`, which changes texts without a plan and sends nothing."""
        return self.command in ("apply", "undo")


# ---- The input and its rows ----

# A row that is excluded for one of these reasons is not sent, whatever its history.
INVALID: Final = "invalid_input"
DUPLICATE: Final = "duplicate_id"
SKIPPED: Final = "skipped"
# The row is skipped only because an earlier step that it needs has no text for it.
AWAITS_STEP: Final = "awaits_step"
# A source is a hash that identifies one text of an earlier job or step, from which a row's request was made. A row has
# this in place of its sources while such a text is missing.
NO_SOURCE: Final = "-"


class ScannedRow(Struct, gc=False):
    """A row as one scan of the input found it, stored as the columns of `rows`."""

    position: int
    id: str
    # The row's history is stored under this key, which is its id or, if the input has no ids, "hash#occurrence".
    # A row without a key has no history.
    key: str
    # The hash of the row's request, if it could be rendered.
    hash: str = ""
    # The reason why the row is excluded, if it is. `problem` is the message for the user.
    exclusion: str = field(default="", name="set_aside")
    problem: str = ""
    max_tokens: int = 0
    # The row's hashes under the earlier templates that `on_change = "keep"` has kept, separated by spaces.
    kept_hashes: str = ""
    # In a chained job or a later step, these are the sources of the earlier texts that the row needs, and of their
    # older versions that were not withdrawn. Each is a list that is separated by spaces. See `output/chain.py`.
    source: str = ""
    replaced_sources: str = ""


class Shape(Struct, omit_defaults=True):
    """How a job turned its input into rows."""

    # The column that ids came from, if that is known.
    id: str | None = None
    group: str | None = None
    # The names in `each`, and a digest of the values that they take.
    each: list[str] = []
    each_digest: str = ""

    @property
    def is_plain(self) -> bool:
        """Return whether each input row became exactly one row."""
        return not (self.group or self.each)


class Upstream(Struct, omit_defaults=True):
    """What a chained job knows about the output that it read. It knows nothing about one that came as a table."""

    version: str = ""
    # The `feed_shape` of the job that wrote it.
    feed_shape: Shape = field(default_factory=Shape)


class UsedStep(Struct):
    """What a step knows about one of the steps before it."""

    name: str
    # Whether a row waits for that step's text. It then has one source from that step.
    is_needed: bool
    # The version of that step's output that the rows were built from, or "" if it had none.
    version: str
    # The number of values of `each` and `samples` in that step's ids, including those from the steps before it.
    suffix_count: int
    # That step's output, relative to the folder of this one's.
    output: str = ""


class InputSummary(Struct):
    """What a scan learned about the input as a whole."""

    rows: int = 0
    has_ids: bool = False
    # The columns in which ids were found.
    id_columns: set[str] = set()
    # Whether no template uses a column, so every row has the same prompt.
    has_fixed_prompt: bool = field(default=False, name="prints_no_column")
    # The next three fields cover only the rows that were rendered, which include every row that may be sent.
    models: set[str] = set()
    fields_used: set[str] = set()
    # The request fields that rows set and flags override.
    overridden_fields: set[str] = field(default_factory=set, name="overruled")
    # The columns that requests are made from.
    columns_used: list[str] = []
    has_text_cells: bool = False
    # Whether some request asks for logprobs, or for more than one choice.
    asks_logprobs: bool = False
    asks_choices: bool = False
    reader_warning: str | None = field(default=None, name="left_out_warning")
    # Whether some request contains an image file, or includes a file that its row names.
    reads_files: bool = False
    shape: Shape = field(default_factory=Shape)
    # Among the names that templates print, these are the nested ones that no row has, and those that are always blank.
    absent_names: list[str] = []
    blank_names: list[str] = []
    upstream: Upstream | None = None


# ---- Batches ----


class BatchStage(Enum):
    """How far a batch has progressed. It is derived from `SentBatch`, and `state/batches.py` describes each stage."""

    DRAFTED = auto()
    SUBMITTING = auto()
    UNCONFIRMED = auto()
    OPEN = auto()
    COLLECTED = auto()


class SentBatch(Struct, omit_defaults=True):
    """A batch that bulkgen has created at a provider, or is about to create."""

    # This is bulkgen's name for the batch. Each of its custom ids starts with it.
    token: str
    model: str
    api: str
    provider: str
    # A digest of the address and the key that the batch was sent with.
    account: str
    request_template: str = field(name="recipe")
    # Whether the answers have to be validated.
    has_rules: bool
    submitted_at: float
    # The earliest `first_batched_at` of its lines.
    first_batched_at: float = field(name="due_from")
    # This is 0 until all the lines have been written.
    requests: int = 0
    id: str | None = None
    # If the reply to the create call was lost, these are the ids of the provider's batches that may be this one.
    candidate_ids: list[str] = field(default_factory=list, name="guesses")
    # The status that the provider last reported.
    status: str = "submitting"
    # The routes that delete what the provider still stores for the batch.
    cleanup_routes: list[str] = field(default_factory=list, name="leftovers")
    # Whether an upload was started, and its reply has not arrived.
    has_unconfirmed_upload: bool = field(default=False, name="may_have_strays")
    is_collected: bool = False
    endpoint: str | None = None
    # An estimate for all its requests together, which is what a provider's queue limits.
    prompt_tokens: int = 0

    @property
    def stage(self) -> BatchStage:
        if self.is_collected:
            return BatchStage.COLLECTED
        if self.id:
            return BatchStage.OPEN
        if self.candidate_ids:
            return BatchStage.UNCONFIRMED
        return BatchStage.SUBMITTING if self.requests else BatchStage.DRAFTED

    def custom_id(self, line: int) -> str:
        return f"{self.token}-{line}"

    def parse_custom_id(self, custom_id: str) -> int | None:
        """Return the line number in a custom id, or None if the id does not belong to this batch."""
        token, _, line = custom_id.partition("-")
        return int(line) if token == self.token and re.fullmatch(r"[0-9]{1,9}", line) else None


class BatchLine(Struct, array_like=True, omit_defaults=True, gc=False):
    """One row's request in a batch, with everything that is needed to record its attempt."""

    token: str
    # The line's position in the batch, from 1.
    number: int
    request: int
    row: int
    row_id: str
    is_private: bool
    max_tokens: int
    first_batched_at: float
    # The number of transient failures that the row has had so far.
    failures: int = field(name="faults")
    estimated_usage: Usage = field(name="likely")
    reserved_usd: float = field(name="held_usd")
    reserved_tokens: int = field(name="held_tokens")
    # The request's size in bytes, and the number of images in it.
    size: int
    images: int
    conversation: Conversation | None = None
    # The names of the workarounds that the request was sent with.
    workarounds: tuple[str, ...] = ()
    # These two mirror `Attempt.purpose` and `Verdict.judge_key`.
    purpose: str = ""
    judge_key: str = ""
    # For a request to the judge, this is the number of the attempt whose answer it is about.
    judged_attempt: int = 0
    # This mirrors `Attempt.other_prompt`.
    other_prompt: Prompt | None = None
    # For a request to the second model, this is `Rules.escalation` as it was. The table may change while a batch runs.
    escalation: str = ""
    # The rows of a pack have a record each, with the same `number`, and a share of its estimate and reservation.
    pack_position: int = 0
    pack_size: int = 1
    # If an earlier pack brought the row no answer, this is the most rows that its request may have.
    max_pack_size: int = 0


# ---- Filled cells ----


class FilledCell(Struct, array_like=True, omit_defaults=True):
    """What `fill` wrote into one cell, so that the generated text is recognised when it comes back in the input."""

    column: str
    # The index of the cell's input row within its group, from 0.
    index: int = field(name="place")
    # The value that the generated text replaced.
    original: Any
    # The hashes of the texts that were written into the cell, oldest first.
    text_hashes: list[str] = field(default_factory=list, name="given")
    # The hash of the content that the cell was last filled from.
    content_hash: str = field(default="", name="content")
    # Whether the cell held a generated text when it was last read.
    holds_generated_text: bool = field(default=False, name="is_back")
    ever_held_generated_text: bool = field(default=False, name="was_ever_back")
    # Whether someone has replaced the generated text with their own since the cell was last filled.
    is_overwritten: bool = field(default=False, name="is_left_alone")
    # Whether the cell is in a different file from the job's input.
    is_in_other_file: bool = field(default=False, name="is_elsewhere")
    # The value that each text replaced, by the text's hash, where that is not `original`. It is needed because the
    # input may go back to an earlier state.
    replaced: dict[str, Any] = {}
    # The exact hash of the text that was last written, followed by those of any texts that an edit has kept out since.
    spellings: list[str] = []
    # The exact hashes of values from before that text. A cell that holds one of them still needs to be imported.
    outdated_spellings: list[str] = []
    # The start of the hash of the request that the content answered.
    request: str = ""
    # The product's filled columns whose values have changed in the shop, until the content reflects that.
    changed_columns: list[str] = []
    # Whether `fill` has seen such a change, and no run has yet.
    has_unplanned_change: bool = False
    # Until a text has come back, these hashes of some of its phrases tell an edit of it from a supplier's new value.
    phrase_hashes: list[int] = []
    # The values that tell the cell's row from the others of its group, by column. The first row needs none.
    row_key: dict[str, str] = {}
    # For each step that the text was made from, in order, this has the id of its row and the hash of its text there.
    # A blank hash stands for any text. A job without steps counts as one step, whose name is blank.
    step_texts: dict[str, tuple[str, str]] = {}
    # Whether the record is in another step than the last of those.
    is_copy: bool = False


class FilledVersion(Struct, frozen=True, omit_defaults=True):
    """The version of a journal's records of filled cells. Of two steps, that with the higher number has the newer."""

    number: int = 0
    # This is random, and the steps that were given the same records have the same one. A single job has none.
    name: str = ""


# ---- The state of a job between runs ----

MAX_OUTPUT_VERSIONS = 100


class Invocation(NamedTuple):
    """A command line, stored so that advice can repeat it."""

    target: str = "TARGET"
    # Each flag with its value, quoted for a shell.
    flags: tuple[str, ...] = ()
    # The working directory of the command.
    folder: str = ""


class LearnedLimits(Struct):
    """The limits that a run found at an endpoint. The next run starts from them."""

    per_second: float | None = None
    # The provider's limit on concurrent requests.
    cap: int | None = None
    in_flight: int | None = None


class PrimaryEndpointLimits(Struct):
    """The learned limits of a job's first endpoint."""

    # This is a digest of the address and the models, because an address can contain a secret.
    endpoint_digest: str = field(name="for")
    limits: LearnedLimits = field(name="finding")


class BatchQueueLimit(Struct):
    """How many rows the provider's batch queue accepts. It is stored while rows are still waiting to enter it."""

    rows: int
    waiting_since: float


class BatchQueueTokens(Struct):
    """What the provider's batch queue has shown about its limit on prompt tokens."""

    # The most tokens that an accepted batch has had.
    accepted: int = 0
    # A request with this many tokens or more may be above the limit by itself. This is 0 if none is suspected.
    suspected: int = 0


class ProvenWorkarounds(Struct):
    """The names of the workarounds that a model needs in batches, and when the first was proved."""

    names: tuple[str, ...]
    proven_at: float


class InputEnding(Struct):
    """How a grouped input ended, by which the guard recognises a later one that was cut off between two lines."""

    # A hash of the last line's cells.
    last_line: str
    # The hash of each final group's key, and its number of lines. The group of the last line comes first.
    group_sizes: dict[str, int]
    # Whether a CSV file ends in a cell.
    lacks_line_break: bool = False


class LastRun(Struct):
    """The settings and findings of the last run. The output has a copy, in case the journal is lost."""

    request_template: str | None = field(default=None, name="recipe")
    rules: Rules = Rules()
    # The request parameters that were given as flags.
    flag_params: Json | None = field(default=None, name="forced")
    # The names of the earlier templates whose answers are kept until a run with `on_change = "redo"`.
    kept_templates: list[str] | None = field(default=None, name="kept")
    invocation: Invocation | None = None
    primary_limits: PrimaryEndpointLimits | None = field(default=None, name="pace")
    # The versions of the output, written from other journals, that this journal has been restored from.
    restored_from: list[str] | None = field(default=None, name="taken_over")
    # Whether rows share requests, or once did.
    shares_requests: bool = False
    shape: Shape | None = None
    # A random name for the output, which identifies its review sheets.
    output_id: str | None = field(default=None, name="tag")
    # The input columns that requests are made from, and whether the input holds numbers as text.
    columns_used: list[str] | None = None
    has_text_cells: bool = False
    batch_queue_limit: BatchQueueLimit | None = field(default=None, name="batch_room")
    # The names of the endpoints that the job lists.
    endpoints: list[str] = []
    # The limits of each endpoint, by the digest of its address and models.
    limits_by_endpoint: dict[str, LearnedLimits] = field(default_factory=dict, name="paces")
    # The files that the job reads besides its input, relative to the output's folder.
    files_read: list[str] = []
    # The sets of delivery fields that request hashes from before 0.3.0 may include. None means that no run has looked.
    hashed_delivery_fields: list[Json] | None = None
    # This is set if the job is chained to another.
    upstream: Upstream | None = None
    # This is set if the job has `group`.
    input_ending: InputEnding | None = None
    batch_queue_tokens: BatchQueueTokens = field(default_factory=BatchQueueTokens)
    # The key is a digest of the address and the schema, and the inner key is a model.
    batch_workarounds: dict[str, dict[str, ProvenWorkarounds]] = {}
    # The input and output prices that replies have shown for unlisted models, by the digest of an address and a model.
    learned_prices: dict[str, tuple[float, float]] = {}
    # A digest of the input's content, which the guard has accepted.
    input_digest: str = ""
    # Whether `on_change = "keep"` has exempted texts from the judge, which lasts until a run with `"redo"`.
    has_judge_waivers: bool = False
    # For a step, this lists all the steps before it, in order.
    earlier_steps: list[UsedStep] = []
    # Whether a request may be made from columns that `columns_used` lacks.
    reads_any_column: bool = True
    filled_version: FilledVersion = FilledVersion()

    @property
    def needed_steps(self) -> list[str]:
        """Return the earlier steps that a row's last sources stand for, in the same order."""
        return [step.name for step in self.earlier_steps if step.is_needed]

    @property
    def feed_shape(self) -> Shape:
        """Return how the job's rows and ids came from the input of the first job in its chain."""
        shape = self.shape or Shape()
        if self.upstream is None or shape.group or shape.id not in (None, "id"):
            return shape
        earlier = self.upstream.feed_shape
        return Shape(earlier.id, earlier.group, [*earlier.each, *shape.each])


class OutputVersions(Struct):
    """The versions of the output that a journal has written or been restored from. Each has a random name."""

    current: str | None = None
    current_totals: UsageTotals = field(default_factory=UsageTotals, name="current_books")
    # The checksum of the current version's file, if this journal wrote it.
    checksum: str | None = field(default=None, name="seal")
    # Earlier versions are remembered because a reader may still hold one, or a backup may be put back.
    earlier: list[str] = []
    # After a kill or a lost reply, these may or may not have been written. They must not look like another journal's.
    unconfirmed: dict[str, UsageTotals] = {}
    # The tokens of the batches that the current version records.
    batches: list[str] = []

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.earlier, *self.unconfirmed, self.current) if name]

    def is_current(self, checksum: str | None) -> bool:
        """Return whether the file with this checksum is the current version, byte for byte."""
        return checksum is not None and checksum == self.checksum

    def confirm(self, name: str, totals: UsageTotals, checksum: str | None) -> None:
        """Make the named version the current one."""
        self.earlier = [other for other in self.names if other != name][-MAX_OUTPUT_VERSIONS:]
        self.current = name
        self.current_totals = totals
        self.checksum = checksum
        self.unconfirmed = {}


class CopyHeader(Struct):
    """What can be known of the journal's copy on S3 without downloading it. See `state/journal_copy.py`."""

    format: int
    generation: int
    revision: str
    output_id: str | None
    next_run: int
    # This names the version of the output that lacks an `apply` or an `undo` which the copy has.
    outdated_output: str | None


class SharedCopy(Struct):
    """The last copy on S3 that a journal has uploaded or taken in."""

    generation: int = 0
    revision: str = ""
    # Any output that another machine has written since includes this spend.
    totals: UsageTotals = field(default_factory=UsageTotals)


class JobState(Struct):
    """Everything that a journal remembers between runs, apart from rows and attempts."""

    last_run: LastRun = field(default_factory=LastRun)
    output_versions: OutputVersions = field(default_factory=OutputVersions, name="publications")
    input_summary: InputSummary = field(default_factory=InputSummary, name="scanned")
    # A digest of everything, apart from the input, that rows were rendered and validated with. A clean row is only
    # clean for a job with this fingerprint.
    job_fingerprint: str | None = field(default=None, name="basis")
    # A digest of the job fingerprint and the whole input. It is set only while the output is completely up to date, so
    # a run with the same digest has nothing to do.
    job_and_input_fingerprint: str | None = field(default=None, name="published_source")
    # Whether `apply`, `undo` or `fill` has recorded changes that are not in the output yet.
    has_unwritten_changes: bool = field(default=False, name="is_amended")
    # Whether a run has committed its plan, and has not yet written all its rows to the output.
    has_unwritten_rows: bool = field(default=False, name="has_unpublished_rows")
    # Whether an `apply` or an `undo` has not reached the output, which may therefore hold a withdrawn text.
    has_unwritten_decisions: bool = False
    # The guard's message for each input that it has refused and not accepted since, by the digest of its content.
    refused_inputs: dict[str, str] = {}
    # For a step, these are the job's joined output, relative to the step's own, and each step's output, relative to the
    # joined one. They lead to the steps while the joined output does not exist.
    joined_output: str = ""
    step_outputs: dict[str, str] = {}
    # This maps each output that `step_outputs` has ever listed to the name of its step.
    known_steps: dict[str, str] = {}
    shared_copy: SharedCopy = field(default_factory=SharedCopy)
    # For the files that `[publish]` has lately moved to `applied`, this maps the name to the digest of what was read.
    applied_files: dict[str, str] = {}


# ---- The output's private column and metadata, which make the output alone enough to resume ----

STATE_COLUMN = "bulkgen_state"
# In the private column, this replaces the message of a judge's verdict that the column `judge_reason` holds.
IN_JUDGE_REASON: Final = "\0"


class SavedAttempt(Struct, omit_defaults=True, gc=False):
    """An attempt as the output stores it. Its number counts from 1 within the row."""

    summary: AttemptSummary
    # This is None if the public columns describe the attempt. Its text is the one that the validators left.
    record: Attempt | None = None
    # The public column that holds the text, if one does.
    column: str = ""
    # Whether this is the row's last attempt, which takes on the usage that the public columns report.
    has_usage: bool = False
    tool_results: dict[int, str] = {}


class SavedLink(Struct, omit_defaults=True, gc=False):
    """One request that a row has had, with the attempts and verdicts that must outlive the journal, oldest first."""

    hash: str
    request_template: str = field(name="template")
    attempts: list[SavedAttempt]
    verdicts: list[Verdict]
    # Here and in the verdicts, runs count back from 0, which stands for the run that restores them.
    run: int = 0
    # This is None if the link's source is the row's.
    source: str | None = None


class RowState(Struct, omit_defaults=True, gc=False):
    """The value of the private column for one row."""

    # These mirror the fields of `ScannedRow`. Those after `source` are set only where the records depend on them.
    hash: str = ""
    # This is None if the key is the row's id.
    key: str | None = None
    exclusion: str = ""
    source: str = ""
    max_tokens: int = 0
    kept_hashes: str = ""
    replaced_sources: str = ""

    request_template: str = field(default="", name="template")
    # This is None for the usual row, whose only request is described by the public columns.
    links: list[SavedLink] | None = None
    # The row's lines in open batches, each with the hash of its request.
    batch_lines: list[tuple[str, BatchLine]] = []
    # The base id that `fill` has written this row's text for, and the cells that it wrote.
    filled: tuple[str, list[FilledCell]] | None = None

    # The rest is for `fill` and for later jobs in a chain, which read the output without restoring it.
    # These are the request and the source that the row's text was made from, if they are not the current ones.
    content_hash: str = ""
    content_source: str = ""
    # The hashes of the row's older texts that were not withdrawn. A later job may keep what it made from them.
    replaced_texts: list[str] = []


# In formats 1 and 2, a row's status in the private column is one of these, or the reason why the row is excluded.
DONE: Final = "done"
KEPT: Final = "kept"
FAILED: Final = "failed"
SEND: Final = "send"


class OldText(Struct, array_like=True):
    """A text that an editor has decided on, or that is waiting for a decision, as format 2 stored it."""

    hash: str
    request_template: str
    # The public column that holds the text. If this is empty, `text` holds it.
    column: str = ""
    # These three are the kind, message and code of the verdict on the text.
    verdict_kind: str = field(default="", name="says")
    note: str = ""
    code: str = ""
    finish_reason: str | None = None
    is_edit: bool = False
    text: str | None = None
    # The problem that the check found in the text.
    problem: str = ""
    used_fallback: bool = field(default=False, name="substituted")
    tool_calls: list[Json] | None = None
    is_draft: bool = field(default=False, name="is_held")
    # For an edit, this is a hash of the line of the review sheet that it came from.
    source: str | None = None


class OldDecisions(Struct, array_like=True):
    """The part of a row's review history that format 2 stored."""

    # The oldest text comes first.
    texts: list[OldText]
    # The request whose attempts the row reports, if that is not the row's current request.
    billed_hash: str | None = None
    # These two mirror the fields of `Decision`.
    has_rejection: bool = field(default=False, name="has_veto")
    is_undone: bool = False


class OldRowState(Struct, array_like=True, gc=False):
    """The value of the private column in formats 1 and 2."""

    status: str = field(name="fate")
    hash: str | None = None
    request_template: str | None = None
    # This is None if the key is the row's id, and "" if the row has no key.
    key: str | None = None
    # The fingerprint of the rules under which the row failed.
    rules_fingerprint: str | None = None
    # The request that the row's content answers, if the row has no good answer to its current request.
    content_hash: str | None = None
    content_template: str | None = field(default=None, name="content_recipe")
    # Whether the row's content came from a different model from the one that was requested.
    used_fallback: bool = field(default=False, name="substituted")
    decisions: OldDecisions | None = None
    # The base id that `fill` has written this row's text for, and the cells that it wrote.
    filled: tuple[str, list[FilledCell]] | None = None
    # The row's lines in open batches, each with the hash of its request.
    batch_lines: list[tuple[str, BatchLine]] | None = field(default=None, name="batched")

    @property
    def exclusion(self) -> str:
        return self.status if self.status in (INVALID, DUPLICATE, SKIPPED) else ""

    def without_history(self) -> RowState:
        """Return the state in the current format. Its records also depend on the public columns, and are left out."""
        return RowState(
            hash=self.hash or "",
            key=self.key,
            exclusion=self.exclusion,
            kept_hashes=(self.content_hash or "") if self.status == KEPT else "",
            request_template=self.request_template or "",
            batch_lines=self.batch_lines or [],
            filled=self.filled,
            content_hash=self.content_hash or "",
        )


_decode_row_state = msgspec.json.Decoder(RowState).decode
_decode_old_row_state = msgspec.json.Decoder(OldRowState).decode


def decode_any_row_state(encoded: str) -> RowState | OldRowState:
    """Decode the private column. It is a JSON object, which was an array in formats 1 and 2."""
    return _decode_old_row_state(encoded) if encoded[:1] == "[" else _decode_row_state(encoded)


def decode_row_state(encoded: str) -> RowState:
    """Decode the private column of any format, for a reader that does not need the row's records."""
    state = decode_any_row_state(encoded)
    return state.without_history() if isinstance(state, OldRowState) else state


class Manifest(Struct):
    """The output's file metadata."""

    format: int
    # The random name of this version of the output.
    version: str = field(name="publication")
    # Both paths are relative to the output's folder, unless the output is remote. See `find_journal`.
    input: str
    journal: str
    has_ids: bool
    totals: UsageTotals = field(name="books")
    request_templates: dict[str, RequestTemplate] = field(name="recipes")
    # This maps each input column to its name in the output.
    input_columns: dict[str, str] = field(name="carried")
    last_run: LastRun = field(name="memory")
    # The optional columns that the output has.
    optional_columns: list[str] = field(default_factory=list, name="optional")
    batches: list[SentBatch] = []
    # The batch lines of rows that have been removed from the input, each with its row's key and its request's hash.
    removed_row_batch_lines: list[tuple[str, str, BatchLine]] = field(default_factory=list, name="unlisted_lines")
    # The records of the rows that editors have written for and that have been removed from the input, by key.
    removed_row_links: dict[str, list[SavedLink]] = {}

    @property
    def last_request_template(self) -> RequestTemplate | None:
        return self.request_templates.get(self.last_run.request_template or "")


# ---- The joined output's metadata, which leads to the steps' outputs ----


class JoinedStep(Struct):
    """One step of a joined output."""

    name: str
    # This is relative to the joined output's folder.
    output: str
    # The names that this step adds with `[each]` and `samples`.
    dimensions: list[str]
    # The version of the step's output that was joined, or "" if it had none.
    version: str


class RowExample(Struct, omit_defaults=True):
    """The first row that has a certain error or fails a certain rule, with its problem."""

    id: str
    message: str
    # For a joined row, this is the step that has failed.
    step: str = ""
    # Whether the same request would fail again. This is not known for a joined row.
    is_permanent: bool = False


class JoinedCounts(Struct):
    """Counts over the joined rows."""

    statuses: dict[str, int] = {}
    stale: int = 0
    # The number of failed rows for each error code, and the first of them.
    errors: dict[str, int] = {}
    examples: dict[str, RowExample] = {}


class JoinedManifest(Struct):
    """The joined output's file metadata."""

    format: int
    # The name that the file was written under. A copy with another name does not follow the steps' outputs.
    name: str
    has_ids: bool
    steps: list[JoinedStep]
    # This maps the names of `[each]` and the input's columns to their names in the joined output.
    input_columns: dict[str, str]
    counts: JoinedCounts
    # What each renamed or removed step had spent, by its output. A budget for a day or a month still counts it.
    former_spend: dict[str, UsageTotals] = {}
    # What each current step had spent, by its output, in case its files are deleted when it is removed.
    step_spend: dict[str, UsageTotals] = {}
    # The `output_id` of the outputs in both of these, which shows that a step has taken one over under another name.
    output_ids: dict[str, str] = {}
