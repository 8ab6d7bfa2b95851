"""Everything that bulkgen stores in a journal or an output."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from functools import reduce
from hashlib import blake2b
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Struct, field

Json = dict[str, Any]


class Invocation(NamedTuple):
    target: str = "TARGET"
    # Each flag with its value, quoted for a shell.
    flags: tuple[str, ...] = ()
    # Where it was typed.
    folder: str = ""


_canonical = msgspec.json.Encoder(order="sorted").encode


class Request(Struct, array_like=True, omit_defaults=True, gc=False):
    model: str
    messages: list[Json]
    params: Json
    max_tokens: int | None = None


class DataTable(Struct):
    rows: list[Json]
    # From a format in which every cell is text, so that digits stand for numbers.
    is_text: bool


class RequestTemplate(Struct, omit_defaults=True):
    """All that a job puts into a request. It is stored, so that rows can be rendered as an earlier job would."""

    model: str | None = None
    system: str | None = None
    prompt: str | None = None
    params: Json = {}
    forced: Json = {}
    tools: list[Json] = []
    schema: Json | None = None
    images: list[str] = []
    messages: list[Json] = []
    # The text of included files, by name. One that a row names is added when it is first read.
    files: dict[str, str] = {}
    data: dict[str, DataTable] = {}
    # What stands for the schema in a request's hash, if not a digest of its text.
    schema_identity: str | None = None

    @property
    def name(self) -> str:
        return digest(self)[:12]

    @property
    def max_tokens(self) -> int:
        """0 if it sets none."""
        return int((self.params | self.forced).get("max_tokens") or 0)


decode_request = msgspec.json.Decoder(Request).decode


def digest(value: object) -> str:
    return blake2b(_canonical(value), digest_size=16).hexdigest()


class Usage(Struct, array_like=True, omit_defaults=True, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    # These lie inside prompt_tokens, and the second inside the first.
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None


JOURNAL_FORMAT = 2


# One sending of a request, and what came back. It is never changed afterwards.
#
# Both records are stored in the journal as JSON arrays: add fields only at the end, with defaults.


class Conversation(Struct, array_like=True):
    """What was said after the row's own request, up to the reply that holds this."""

    messages: list[Json] = []
    turns: int = 0
    repairs: int = 0


class Attempt(Struct, array_like=True, omit_defaults=True, gc=False):
    """One line of the ledger, with what was answered."""

    number: int
    run: int
    row_id: str
    started_at: float
    model_requested: str | None
    usage: Usage
    error_code: str | None = None
    usage_estimated: bool = False
    cost_source: str | None = None
    # What a budget must assume where the provider did not say.
    held_usd: float = 0.0
    held_tokens: int = 0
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
    # Only in format 1, which kept the results of the message's tool calls here.
    tool_results: dict[int, str] | None = None
    # None for a real sending. A record from an output stands for this many, which is 0 for a text alone or an edit.
    restored: int | None = None
    batch_id: str | None = None
    # When its row was first put into a batch, from which `due` runs.
    due_from: float | None = None
    # Only where the job lists endpoints. Elsewhere the provider is its run's.
    endpoint: str | None = None
    provider: str | None = None
    logprobs: list[Any] | None = None
    other_choices: list[Json] | None = None

    @property
    def tool_calls(self) -> list[Json] | None:
        return self.message.get("tool_calls") if self.message else None

    @property
    def was_sent(self) -> bool:
        return self.restored is None

    @property
    def sums_earlier(self) -> bool:
        return bool(self.restored)

    @property
    def sendings(self) -> int:
        return 1 if self.restored is None else self.restored

    @property
    def was_billed(self) -> bool:
        return self.error_code is None or bool(self.usage.total_tokens or self.usage.prompt_tokens)


decode_attempt = msgspec.json.Decoder(Attempt).decode


class UsageTotals(Struct):
    """Totals over attempts. They are stored with each run, and in the output for when the journal is gone."""

    requests: int = 0
    estimated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = None
    billing_sources: dict[str, int] = {}
    cost_by_source: dict[str, float] = {}
    models: dict[str, int] = {}
    # What budgets count, by UTC day since the epoch.
    usd_by_day: dict[int, float] = {}
    tokens_by_day: dict[int, int] = {}
    dearest_usd: float = 0.0
    dearest_tokens: int = 0
    # Requests that were billed, and that `cost_usd` leaves out.
    unpriced: int = 0
    requests_by_endpoint: dict[str, int] = {}
    cost_by_endpoint: dict[str, float] = {}
    unpriced_by_endpoint: dict[str, int] = {}

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def rounded_cost(self) -> float | None:
        """Without the dust that adding floats leaves."""
        return self.cost_usd and round(self.cost_usd, 10)

    def record(self, attempt: Attempt) -> None:
        usage, day = attempt.usage, int(attempt.started_at // DAY_S)
        tokens, cost = usage.total_tokens or 0, usage.cost_usd or 0.0
        self.requests += 1
        self.prompt_tokens += usage.prompt_tokens or 0
        self.completion_tokens += usage.completion_tokens or 0
        if usage.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + cost
        elif attempt.was_billed:
            self.unpriced += 1
        if source := attempt.billing_source:
            self.billing_sources[source] = self.billing_sources.get(source, 0) + tokens
            self.cost_by_source[source] = self.cost_by_source.get(source, 0.0) + cost
        if name := attempt.endpoint:
            self.requests_by_endpoint[name] = self.requests_by_endpoint.get(name, 0) + 1
            if usage.cost_usd is not None:
                self.cost_by_endpoint[name] = self.cost_by_endpoint.get(name, 0.0) + cost
            elif attempt.was_billed:
                self.unpriced_by_endpoint[name] = self.unpriced_by_endpoint.get(name, 0) + 1
        if model := attempt.model:
            self.models[model] = self.models.get(model, 0) + 1
        if attempt.usage_estimated:
            self.estimated += 1
        elif tokens > self.dearest_tokens or cost > self.dearest_usd:
            self.dearest_usd, self.dearest_tokens = max(self.dearest_usd, cost), max(self.dearest_tokens, tokens)
        self.usd_by_day[day] = self.usd_by_day.get(day, 0.0) + max(cost, attempt.held_usd)
        self.tokens_by_day[day] = self.tokens_by_day.get(day, 0) + max(tokens, attempt.held_tokens)

    @classmethod
    def total(cls, parts: Iterable["UsageTotals"]) -> "UsageTotals":
        return reduce(cls.plus, parts, cls())

    def plus(self, other: "UsageTotals", sign: int = 1) -> "UsageTotals":
        """The sum, or with a sign of -1 the difference, in which nothing falls below zero."""
        result = UsageTotals(
            dearest_usd=max(self.dearest_usd, other.dearest_usd),
            dearest_tokens=max(self.dearest_tokens, other.dearest_tokens),
        )
        for name in ("requests", "estimated", "unpriced", "prompt_tokens", "completion_tokens", "cost_usd"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is not None or theirs is not None:
                setattr(result, name, max(0, (mine or 0) + sign * (theirs or 0)))
        for name in (name for name in self.__struct_fields__ if isinstance(getattr(self, name), dict)):
            counts = Counter(getattr(self, name))
            (counts.update if sign > 0 else counts.subtract)(getattr(other, name))
            kept = sorted(counts)[-DAYS_KEPT:] if name.endswith("_by_day") else counts
            setattr(result, name, {key: max(0, counts[key]) for key in kept})
        return result


class Run(Struct):
    number: int
    # run, retry, cancel, preview, or restore for what was taken from an output.
    command: str
    provider: str | None
    started_at: float
    first_attempt: int
    ended_at: float | None = None
    stopped: str | None = None
    # None until the run ends, and for one that was killed.
    totals: UsageTotals | None = field(default=None, name="books")
    stop_message: str | None = None
    # It has no exit code yet: it is going on, or was killed. Format 1 kept neither this nor the code.
    is_open: bool = False
    exit_code: int | None = None
    # When the budget that stopped it starts again.
    budget_renews_at: float | None = None
    is_undone: bool = False
    # By name, why each endpoint was retired.
    retired: dict[str, str] = {}

    @property
    def preview_run(self) -> int:
        return self.number if self.command == "preview" else 0


# Why a row is not sent whatever its history. These words are stored.
INVALID: Final = "invalid_input"
DUPLICATE: Final = "duplicate_id"
SKIPPED: Final = "skipped"

# What an attempt's reply offers. These numbers are stored.
NOTHING: Final = 0
ANSWER: Final = 1
TOOL_CALLS: Final = 2
# An editor's text, which is filed like a reply that cost nothing.
EDIT: Final = 3

# What a verdict says. These words are stored.
PASSED: Final = "passed"
REJECTED: Final = "rejected"
GAVE_UP: Final = "gave_up"
# An editor's approval and rejection.
APPROVED: Final = "approved"
VETOED: Final = "vetoed"
# It was published when review was turned on.
STANDS: Final = "stands"
UNDONE: Final = "undone"
# In place of a row's number, for a verdict on all the rows that share a request.
ALL_ROWS: Final = 0


class AttemptSummary(Struct, gc=False):
    """As much of an attempt as rules need. Flags are 0 or 1."""

    attempt: int
    offers: int = NOTHING
    cut_off: int = 0
    substituted: int = 0
    # The run that received it allowed neither.
    disallowed: int = 0
    # It was bought under a schema or a check, and is no answer until a verdict passes it.
    needs_verdict: int = 0
    preview_run: int = 0
    # The job's own at the time, whatever a retry sent in its place.
    max_tokens: int = 0
    # It was made for some of the rows that share its request, and the others do not see it.
    private: int = 0
    # The whole attempt, packed, where it was asked for.
    record: bytes | None = None


class Verdict(Struct, gc=False):
    """What a rule or a person said of an attempt for one row.

    For GAVE_UP, `attempt` is the latest that anyone had made. For an editor's, `message` is her note and `code` a mark
    of the sheet's line that it came from. A person's `run` is the latest that there had been.
    """

    attempt: int
    says: str
    run: int
    preview_run: int = 0
    code: str = ""
    message: str = ""
    # For GAVE_UP, what `Rules.behind` gave. Without it the failure is a passing one.
    rules: str = ""
    # For PASSED, the text to publish where that is not the attempt's own.
    text: str = ""


class ScannedRow(Struct, gc=False):
    """A row as one reading of the input lists it."""

    position: int
    id: str
    # What its history is filed under: its id or, with no ids, "hash#occurrence". A row with none has no history.
    key: str
    # Of its request, if it could be rendered.
    hash: str = ""
    set_aside: str = ""
    problem: str = ""
    max_tokens: int = 0
    # The hashes that kept jobs give the row, with spaces between.
    kept_hashes: str = ""


# The code of an undo that holds for one row, while others may go on showing the text.
ALONE = "alone"


DAY_S = 86400
DAYS_KEPT = 31


class Stage(Enum):
    DRAFTED = auto()
    INTENDED = auto()
    GUESSED = auto()
    OPEN = auto()
    COLLECTED = auto()


class SentBatch(Struct, omit_defaults=True):
    # Our own name for it, with which each of its custom ids starts.
    token: str
    model: str
    api: str
    provider: str
    # A digest of the address and the key that it was sent with.
    account: str
    request_template: str = field(name="recipe")
    # Its answers are to be examined.
    has_rules: bool
    submitted_at: float
    # The earliest of its lines'.
    due_from: float
    # 0 until all its lines are written.
    requests: int = 0
    id: str | None = None
    guesses: list[str] = []
    # The provider's last word for it.
    status: str = "submitting"
    # The routes that delete what the provider keeps of it.
    leftovers: list[str] = []
    # An upload was started whose reply has not been seen.
    may_have_strays: bool = False
    is_collected: bool = False
    endpoint: str | None = None

    @property
    def stage(self) -> Stage:
        if self.is_collected:
            return Stage.COLLECTED
        if self.id:
            return Stage.OPEN
        if self.guesses:
            return Stage.GUESSED
        return Stage.INTENDED if self.requests else Stage.DRAFTED

    def custom_id(self, line: int) -> str:
        return f"{self.token}-{line}"

    def line_in(self, custom_id: str) -> int | None:
        token, _, line = custom_id.partition("-")
        return int(line) if token == self.token and re.fullmatch(r"[0-9]{1,9}", line) else None


class BatchLine(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request in a batch, with all that its attempt will need."""

    token: str
    # Its place in the batch, from 1.
    number: int
    request: int
    row: int
    row_id: str
    is_private: bool
    max_tokens: int
    due_from: float
    # The row's transient faults so far.
    faults: int
    likely: Usage
    held_usd: float
    held_tokens: int
    size: int
    images: int
    conversation: Conversation | None = None


class FilledCell(Struct, array_like=True, omit_defaults=True):
    column: str
    # Among the rows of its group, from 0.
    place: int
    # The value that our text replaced.
    original: Any
    # Marks of the texts that it was given, oldest first.
    given: list[str] = []
    # A mark of the content that it was last filled from.
    content: str = ""
    # When last seen, it held one of our texts.
    is_back: bool = False
    was_ever_back: bool = False
    # The shop has put its own text in place of ours since `content`.
    is_left_alone: bool = False
    # It lies in another file than the job's input.
    is_elsewhere: bool = False

    # By mark, what a text replaced, where that is not `original`. An export may go back to an earlier state.
    replaced: dict[str, Any] = {}


# The settings that judge replies. A change to them re-judges stored replies, and buys nothing by itself.


# The value of `review` under which nothing is published unseen.
REQUIRED = "required"


class Rules(Struct, frozen=True):
    """The defaults are for files of format 1, which do not say: there a reply counts as it did when it came."""

    allow_truncated: bool | None = None
    allow_fallback: bool | None = None
    # A digest of the check's source.
    check: str | None = None
    repairs: int = 0
    turns: int = 0
    review: str | None = None

    def allow(self, outcome: AttemptSummary) -> bool:
        if not (outcome.cut_off or outcome.substituted):
            return True
        if self.allow_truncated is None:
            return not outcome.disallowed
        if outcome.cut_off and not self.allow_truncated:
            return False
        return not outcome.substituted or bool(self.allow_fallback)

    def behind(self, code: str, max_tokens: int | None) -> str:
        """The rules that gave a failure. It stands while this text is unchanged, so the text is a stored format."""
        particular = {
            "truncated": f"{self.allow_truncated}",
            "invalid_output": f"{self.check} {self.repairs}",
            "too_many_turns": f"{self.turns}",
        }
        return f"{max_tokens or None} {particular.get(code, '')}"


# How a job made rows of its input.


class Shape(Struct, omit_defaults=True):
    # The column that ids came from, if that is known.
    id: str | None = None
    group: str | None = None
    # The names of `each`, and a digest of what they run over.
    each: list[str] = []
    each_digest: str = ""

    @property
    def is_plain(self) -> bool:
        return not (self.group or self.each)


# What a scan learnt of the input as a whole.


class InputSummary(Struct):
    rows: int = 0
    has_ids: bool = False
    # The columns in which ids were found.
    id_columns: set[str] = set()
    prints_no_column: bool = False
    # These three are of the rows that were rendered, among which are all that may be sent.
    models: set[str] = set()
    fields_used: set[str] = set()
    overruled: set[str] = set()
    # The columns that requests are made from.
    columns_used: list[str] = []
    has_text_cells: bool = False
    # Some request asks for logprobs, or for more than one choice.
    asks_logprobs: bool = False
    asks_choices: bool = False
    left_out_warning: str | None = None
    # A request holds an image file, or includes a file that its row names.
    reads_files: bool = False
    shape: Shape = field(default_factory=Shape)
    # Of what templates print: nested names that no row has, and names that are blank in every row.
    absent_names: list[str] = []
    blank_names: list[str] = []


# What a journal remembers between runs, apart from rows and attempts. These are stored: add fields with defaults.


MAX_PUBLICATIONS = 100


class LearnedLimits(Struct):
    """What a run learnt, which is where the next one starts."""

    per_second: float | None = None
    cap: int | None = None
    in_flight: int | None = None


class Pace(Struct):
    # A digest of the address and the models, since an address can hold a secret.
    found_for: str = field(name="for")
    limits: LearnedLimits = field(name="finding")


class BatchRoom(Struct):
    """What was learnt of the provider's queue, while rows still wait for room in it."""

    rows: int
    waiting_since: float


class LastRun(Struct):
    """What the last run was given and found. It travels in the output too, for when the journal is gone."""

    request_template: str | None = field(default=None, name="recipe")
    rules: Rules = Rules()
    # The chat fields that were flags.
    forced: Json | None = None
    # The earlier recipes whose answers stay, until a redo.
    kept: list[str] | None = None
    invocation: Invocation | None = None
    pace: Pace | None = None
    # Other journals' publications that this one has been restored from.
    taken_over: list[str] | None = None
    # Rows share requests, or once did.
    shares_requests: bool = False
    shape: Shape | None = None
    # A random name for the output, by which its review sheets are known.
    tag: str | None = None
    # The input columns that requests are made from, and whether the input holds numbers as text.
    columns_used: list[str] | None = None
    has_text_cells: bool = False
    batch_room: BatchRoom | None = None
    # The names of those that the job lists, and by a digest like that of `pace`, what each was found to allow.
    endpoints: list[str] = []
    paces: dict[str, LearnedLimits] = {}


class Publications(Struct):
    """The outputs that this journal has written or been restored from, each known by a random name."""

    current: str | None = None
    current_totals: UsageTotals = field(default_factory=UsageTotals, name="current_books")
    # The seal of the current one's file, if this journal wrote it.
    checksum: str | None = field(default=None, name="seal")
    # A reader may hold one of these still, or a backup may be put back.
    earlier: list[str] = []
    # After a kill or a lost reply these may have landed unknown to us, and must not look like a stranger's.
    unconfirmed: dict[str, UsageTotals] = {}
    # The tokens of the batches that the current one tells of.
    batches: list[str] = []

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.earlier, *self.unconfirmed, self.current) if name]

    def wrote(self, seal: str | None) -> bool:
        """Whether the file with that seal is the current publication, byte for byte."""
        return seal is not None and seal == self.checksum

    def confirm(self, name: str, totals: UsageTotals, seal: str | None) -> None:
        self.earlier = [each for each in self.names if each != name][-MAX_PUBLICATIONS:]
        self.current, self.current_totals, self.checksum, self.unconfirmed = name, totals, seal, {}


class JobState(Struct):
    last_run: LastRun = field(default_factory=LastRun)
    publications: Publications = field(default_factory=Publications)
    input_summary: InputSummary = field(default_factory=InputSummary, name="scanned")
    # A digest of all but the input that the rows were rendered and judged by. Settled rows are so under this alone.
    job_fingerprint: str | None = field(default=None, name="basis")
    # A digest of the basis and the whole input, while the output holds all that the journal has for them.
    published_source: str | None = None
    # `apply`, `undo` or `fill` has added facts that the output does not hold yet.
    is_amended: bool = False
    # A run has listed its rows, and not yet written them all.
    has_unpublished_rows: bool = False


# What an output keeps, in its private column and its metadata, so that it alone is enough to resume.


# A row's fate in the private column is one of these, or why it is set aside. These words are stored.
DONE, KEPT, FAILED, SEND = "done", "kept", "failed", "send"


class KeptText(Struct, array_like=True, omit_defaults=True):
    """A text that a person's decision rests on, or that waits for one."""

    hash: str
    request_template: str
    # The line's column that holds it, unless `text` does.
    column: str = ""
    # As in the verdict on it.
    says: str = ""
    note: str = ""
    code: str = ""
    finish_reason: str | None = None
    is_edit: bool = False
    text: str | None = None
    # What the check has against it.
    problem: str = ""
    substituted: bool = False
    tool_calls: list[Json] | None = None
    is_held: bool = False
    # For an edit, a mark of the sheet's line that it came from.
    source: str | None = None


class KeptDecisions(Struct, array_like=True, omit_defaults=True):
    # Oldest first.
    texts: list[KeptText]
    # The request whose attempts the line reports, where that is not the row's own.
    billed_hash: str | None = None
    # As in `Decision`.
    has_veto: bool = False
    is_undone: bool = False


class RowState(Struct, array_like=True, omit_defaults=True, gc=False):
    """The private column. A stored format: add fields only at the end, with defaults."""

    fate: str
    hash: str | None = None
    request_template: str | None = None
    # None where the key is the id, and "" for a row that has none.
    key: str | None = None
    # What a standing failure was judged by.
    rules: str | None = None
    # The request that `content` answers, on a row that has no good answer of its own.
    content_hash: str | None = None
    content_recipe: str | None = None
    # `content` came from another model than was asked for.
    substituted: bool = False
    decisions: KeptDecisions | None = None
    # The product that `fill` has written this row's text for, and into which cells.
    filled: tuple[str, list[FilledCell]] | None = None
    # Its requests in open batches, each by its hash.
    batched: list[tuple[str, BatchLine]] | None = None


decode_state = msgspec.json.Decoder(RowState).decode


class Manifest(Struct):
    """The output's file metadata."""

    format: int
    publication: str
    # Both are relative to the output's folder.
    input: str
    journal: str
    has_ids: bool
    totals: UsageTotals = field(name="books")
    request_templates: dict[str, RequestTemplate] = field(name="recipes")
    # Input column to output column.
    carried: dict[str, str]
    last_run: LastRun = field(name="memory")
    # Those of OPTIONAL_COLUMNS that it has.
    optional: list[str] = []
    batches: list[SentBatch] = []
    # Lines of those whose rows have left, each with its row's key and its request's hash.
    unlisted_lines: list[tuple[str, str, BatchLine]] = []


OUTPUT_FORMAT = 2
STATE_COLUMN = "bulkgen_state"
