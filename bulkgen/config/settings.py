"""Declares a job's settings.

A field that is declared with `_setting` or `_limit` is at once a key of the job file, a command-line flag and a Python
keyword. The other fields hold the job file's tables, or values that `load_config` derives.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from bulkgen.config import parsers
from bulkgen.config.parsers import CountOrPercent
from bulkgen.errors import JobError
from bulkgen.records import Invocation

# These are the fields of a chat request that a job or a row may set by name.
NUMBER_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "top_logprobs",
)
JSON_FIELDS = ("tools", "tool_choice", "response_format", "stop", "logit_bias", "logprobs", "parallel_tool_calls")
CHAT_FIELDS = ("model", "user", "reasoning_effort", "verbosity", "service_tier", *NUMBER_FIELDS, *JSON_FIELDS)
MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens")

# This limits the rows that `[each]` and `samples` may make from one input row.
MAX_COMBINATIONS = 10_000
# This limits the rows in one request.
MAX_PACK = 200


class Setting(NamedTuple):
    """How one setting is parsed, and how `--help` shows it."""

    parse: Callable[[object], Any]
    metavar: str = ""
    help: str = ""
    # Whether the setting is a limit. In a job file, a limit goes under `[limits]` and any other setting at the top.
    is_limit: bool = False

    def parse_value(self, name: str, value: object) -> Any:
        """Parse a value. If it is invalid, raise a JobError that calls the setting `name`."""
        try:
            return self.parse(value)
        except ValueError as expected:
            raise JobError(f"{name} must be {expected}, not {value!r}.") from None


class KeyFile(NamedTuple):
    """A file that holds an API key."""

    path: str

    def __str__(self) -> str:
        return self.path


class Price(NamedTuple):
    """A model's prices, in USD per million tokens."""

    input: float
    output: float
    cached: float
    # These are None if writing to the prompt cache costs the same as other input.
    cache_write: float | None = None
    cache_write_1h: float | None = None
    # This is in USD per thousand searches. It is None if the usual fee applies.
    web_search: float | None = None

    def scale(self, factor: float) -> "Price":
        """Return these prices with those of tokens multiplied by `factor`. A search has no discount."""
        rates: list[Any] = [None if rate is None else rate * factor for rate in self]
        return Price(*rates)._replace(web_search=self.web_search)


def _setting(
    parse: Callable[[object], Any], metavar: str, help: str, default: Any = None, is_limit: bool = False
) -> Any:
    """Declare a dataclass field that is also a setting."""
    return field(default=default, metadata={"setting": Setting(parse, metavar, help, is_limit)})


def _limit(parse: Callable[[object], Any], metavar: str, help: str, default: Any = None) -> Any:
    """Declare a setting that goes under `[limits]`."""
    return _setting(parse, metavar, help, default, is_limit=True)


@dataclass(frozen=True, kw_only=True)
class FileConfig:
    """Where the job's input, output and journal are, and how the output is written."""

    input: str = _setting(parsers.parse_path, "PATH", "File, folder or glob to read, or - for stdin.", "")
    output: str = _setting(parsers.parse_path, "PATH", "Parquet file to write.", "")
    journal: str = _setting(parsers.parse_path, "PATH", "Journal file, which stores every request and reply.", "")
    # This is `output` as it was written, before any variable in it was expanded.
    literal_output: str = field(default="", compare=False)
    # From Python, a list of dicts or a table can take the place of the input file.
    rows: Any = field(default=None, repr=False, compare=False)
    # Templates may include the files under this folder.
    folder: str = "."
    max_input_age: float | None = _limit(
        parsers.parse_positive_duration, "TIME", "Refuse to run if the input is older than this."
    )
    publish_every: float | None = _limit(
        parsers.parse_positive_duration, "TIME", "How often to write the output during a run."
    )
    lease: float = _limit(parsers.parse_positive_duration, "TIME", "How long the S3 lock of a killed run lasts.", 30)


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How the input is read and turned into rows."""

    id: str | None = _setting(parsers.parse_text, "COLUMN", "Column that identifies each row.")
    encoding: str | None = _setting(parsers.parse_encoding, "NAME", "Encoding of a text input.")
    delimiter: str | None = _setting(parsers.parse_delimiter, "CHARACTER", "Separator of a CSV input.")
    sheet: str | None = _setting(parsers.parse_text, "NAME", "Sheet of an xlsx input.")
    where: str | None = _setting(parsers.parse_text, "EXPRESSION", "Skip rows where this is false.")
    group: str | None = _setting(
        parsers.parse_text, "COLUMN", "Rows with the same value in this column share one answer."
    )
    samples: int | None = _setting(parsers.integer_parser(1), "N", "Number of answers to get for each row.")
    # Each name maps to a list of values, or to an expression that gives one.
    each: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dimensions(self) -> dict[str, Sequence[Any]]:
        """Return the lists that multiply each row: those of `each`, and then the sample numbers."""
        dimensions = dict(self.each)
        if self.samples:
            dimensions["sample"] = range(1, self.samples + 1)
        return dimensions


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    """Where requests go, and what the provider may do with them."""

    provider: str | None = _setting(parsers.parse_text, "NAME", "Provider to use, such as openai, syntic or synaps.")
    base_url: str | None = _setting(parsers.parse_text, "URL", "URL of an OpenAI-compatible server.")
    api_key_env: str | KeyFile | None = _setting(
        parsers.parse_text, "NAME", "Environment variable that holds the API key."
    )
    # Parsing moves this into `api_key_env` as a `KeyFile`, so that either replaces the other wherever it is inherited.
    api_key_file: None = _setting(parsers.parse_path, "PATH", "File that holds the API key.")
    api: str | None = _setting(
        parsers.choice_parser("chat", "messages"),
        "chat|messages",
        "API to call: Chat Completions, or Anthropic's Messages.",
    )
    stream: bool | None = _setting(parsers.parse_boolean, "", "Ask for streamed replies.")
    # Any ${VARIABLE} in a value is not expanded yet.
    headers: Mapping[str, str] = field(default_factory=dict)
    # Each entry holds a name, the other ENDPOINT_SETTINGS that it sets, and perhaps headers.
    endpoints: tuple[Mapping[str, Any], ...] = ()
    # A route says where the requests for another purpose than the answer go. It has the name of its table, such as
    # "judge", and holds the ROUTE_SETTINGS that the table sets, and perhaps headers.
    routes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # This maps each key of `[notify]` that the job sets to its URL, in which any ${VARIABLE} is not expanded yet.
    notify: Mapping[str, str] = field(default_factory=dict, repr=False)
    prompt_cache: bool = _setting(parsers.parse_boolean, "", "Use Anthropic's prompt cache.", False)
    allow_fallback: bool = _setting(
        parsers.parse_boolean, "", "Accept answers from a different model than the one requested.", False
    )
    # In a job with steps, these are the connections of all steps. They serve only to redact each other's secrets.
    step_connections: tuple["ConnectionConfig", ...] = field(default=(), repr=False, compare=False)
    billing_source: str | None = _limit(
        parsers.parse_text, "VALUE", "Stop if Syntic bills any source other than this one."
    )


@dataclass(frozen=True, kw_only=True)
class PromptConfig:
    """What goes into each request."""

    model: str | None = _setting(parsers.parse_text, "NAME", "Model to ask.")
    system: str | None = _setting(parsers.parse_text, "TEXT", "System message.")
    prompt: str | None = _setting(parsers.parse_text, "TEMPLATE", "Jinja template of each row's prompt.")
    # Each message has a role, and a template as its content.
    messages: tuple[Mapping[str, str], ...] = ()
    images: tuple[str, ...] = _setting(parsers.parse_text_list, "TEMPLATE", "An image file or URL for each row.", ())
    params: Mapping[str, Any] = field(default_factory=dict)
    # These chat fields were given as options, so they override those of the job file and of each row.
    flag_params: Mapping[str, Any] = field(default_factory=dict)
    # This maps the name of a template variable to a file of rows.
    data: Mapping[str, str] = field(default_factory=dict)
    tools: tuple[str | Callable[..., Any], ...] = _setting(
        parsers.parse_function_list, "FILE:FUNCTION", "Function that the model may call.", ()
    )
    # This is set for a candidate of `compare` that needs answers of its own, bought at this pack size.
    compared_pack: int = 0


class JudgeConfig(NamedTuple):
    """What the judge is asked. Its address is among the routes of `ConnectionConfig`."""

    criteria: str
    # This is None if the job's model is the judge too.
    model: str | None = None
    params: Mapping[str, Any] = {}


class EscalateConfig(NamedTuple):
    """The second model, and which rows go to it. Its address is among the routes of `ConnectionConfig`."""

    model: str
    # This expression picks valid answers that are escalated too.
    when: str | None = None
    # These are laid over each request's own.
    params: Mapping[str, Any] = {}


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """The rules that an answer must meet."""

    # This maps each rule of `[checks]` to its setting, and each field of the schema to a table of the same kind.
    checks: Mapping[str, Any] = field(default_factory=dict)
    judge: JudgeConfig | None = None
    escalate: EscalateConfig | None = None
    schema: Any = _setting(
        parsers.parse_schema, "PATH", "JSON Schema file, or Pydantic FILE:MODEL, that answers must fit."
    )
    check: str | Callable[..., Any] | None = _setting(
        parsers.parse_function, "FILE:FUNCTION", "Function that validates answers."
    )
    repairs: int = _limit(
        parsers.integer_parser(0), "N", "How many times to ask the model to correct an invalid answer.", 2
    )
    allow_truncated: bool = _setting(parsers.parse_boolean, "", "Accept answers cut off by max_tokens.", False)
    review: str | None = _setting(
        parsers.choice_parser("optional", "flagged", "required"),
        "optional|flagged|required",
        "Which texts need an editor's approval.",
    )
    turns: int = _limit(parsers.integer_parser(1), "N", "Maximum model replies for a row that calls tools.", 8)
    tool_timeout: float = _limit(
        parsers.parse_positive_duration, "TIME", "Time limit for one call of a tool or check function.", 60
    )

    @property
    def has_pydantic_model(self) -> bool:
        return isinstance(self.schema, type) or parsers.is_reference(self.schema)

    @property
    def runs_user_code(self) -> bool:
        """Return whether the user's code validates answers, in which case a verdict can change at any time."""
        return bool(self.check) or self.has_pydantic_model


@dataclass(frozen=True, kw_only=True)
class CostConfig:
    """Prices, and the limits on spending."""

    budget: float | None = _limit(parsers.parse_non_negative, "USD", "Maximum to spend.")
    token_budget: int | None = _limit(parsers.integer_parser(0), "N", "Maximum tokens to use.")
    budget_per: str = _limit(
        parsers.choice_parser("run", "day", "month"), "run|day|month", "Period that a budget applies to.", "run"
    )
    limit: int | None = _limit(parsers.integer_parser(0), "N", "Maximum rows to send in this run.")
    dedupe: bool = _setting(parsers.parse_boolean, "", "Send identical requests once.", False)
    pack: int = _setting(parsers.integer_parser(1, MAX_PACK), "N", "Rows to send in one request.", 1)
    prices: Mapping[str, Price] = field(default_factory=dict)
    # This maps a model to the fraction of its price that it costs in a batch.
    batch_factors: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RateLimitConfig:
    """The user's limits on how fast requests are sent."""

    rpm: float | None = _limit(parsers.parse_positive, "N", "Maximum requests per minute.")
    tpm: float | None = _limit(parsers.parse_positive, "N", "Maximum tokens per minute.")
    concurrency: int | None = _limit(parsers.integer_parser(1), "N", "Maximum requests in progress at once.")


@dataclass(frozen=True, kw_only=True)
class RetryConfig:
    """How long and how often a request is tried."""

    attempts: int = _limit(parsers.integer_parser(1), "N", "Maximum tries for a request that gets temporary errors.", 5)
    timeout: float = _limit(parsers.parse_positive_duration, "TIME", "Time limit for one request.", 600)
    patience: float = _limit(
        parsers.parse_positive_duration, "TIME", "Stop the run if no request succeeds for this long.", 300
    )


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    """When a run stops, and how long it then waits for replies."""

    deadline: float | None = _limit(parsers.parse_duration, "TIME", "Send nothing new after this long.")
    grace: float = _limit(parsers.parse_duration, "TIME", "How long a stopping run waits for outstanding replies.", 25)


@dataclass(frozen=True, kw_only=True)
class RerunConfig:
    """How much a run may change, and how much of it may fail."""

    on_change: str = _setting(
        parsers.choice_parser("stop", "redo", "keep"),
        "stop|redo|keep",
        "What to do when many answered rows have changed.",
        "stop",
    )
    # Whether the command itself has `on_change = "redo"`. In a job file, that would cancel every undo the next night.
    redoes_undone: bool = False
    max_changed: CountOrPercent = _limit(
        parsers.parse_count_or_percent,
        "N|N%",
        "Maximum answered rows that a run may replace or remove.",
        CountOrPercent(20, is_percent=True),
    )
    max_failed: CountOrPercent = _limit(
        parsers.parse_count_or_percent,
        "N|N%",
        "Maximum failed rows for the run to still exit with 0.",
        CountOrPercent(0),
    )


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """How the provider's batch endpoint is used."""

    batch: bool = _setting(parsers.parse_boolean, "", "Use the provider's batch endpoint.", False)
    wait: float | None = _limit(parsers.parse_duration, "TIME", "How long to wait for open batches before exiting.")
    due: float | None = _limit(
        parsers.parse_duration, "TIME", "After this long, cancel open batches and send the rest as live requests."
    )
    poll: float | None = _limit(
        parsers.parse_positive_duration, "TIME", "How often to check whether a batch has finished."
    )
    batch_rows: int | None = _limit(parsers.integer_parser(1), "N", "Maximum requests in a batch.")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """The Ray cluster that sends the requests, if there is one."""

    ray: str | None = _setting(parsers.parse_text, "ADDRESS", "Address of a Ray cluster to run on, or auto.")
    workers: int | None = _setting(parsers.integer_parser(1), "N", "Number of Ray actors to use.")


@dataclass(frozen=True, kw_only=True)
class FillConfig:
    """How answers are written back into the input."""

    # This maps a column heading to the template of the cell that `fill` writes.
    fill: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PublishConfig:
    """What `run` and `retry` apply before they send, and write afterwards."""

    # This maps each key of `[publish]` that the job sets to its path or URL.
    publish: Mapping[str, str] = field(default_factory=dict)


class EarlierStep(NamedTuple):
    """What a step knows about a step that runs before it."""

    name: str
    output: str
    # These are the lists of that step's own `[each]` and `samples`, as in `ReadConfig.dimensions`.
    dimensions: Mapping[str, Sequence[Any]]
    # This is that step's setting `schema`, which may be None.
    schema: Any


class StepConfig(NamedTuple):
    """The place of one step in its job."""

    name: str
    earlier: tuple[EarlierStep, ...] = ()
    later_names: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """All the settings of a job, grouped so that each part of the program can be given only what it needs."""

    files: FileConfig = field(default_factory=FileConfig)
    reading: ReadConfig = field(default_factory=ReadConfig)
    connection: ConnectionConfig = field(default_factory=ConnectionConfig)
    prompts: PromptConfig = field(default_factory=PromptConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    costs: CostConfig = field(default_factory=CostConfig)
    rate_limits: RateLimitConfig = field(default_factory=RateLimitConfig)
    retries: RetryConfig = field(default_factory=RetryConfig)
    stopping: StopConfig = field(default_factory=StopConfig)
    reruns: RerunConfig = field(default_factory=RerunConfig)
    batches: BatchConfig = field(default_factory=BatchConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    filling: FillConfig = field(default_factory=FillConfig)
    publishing: PublishConfig = field(default_factory=PublishConfig)
    # The commands that bulkgen suggests repeat the way that the job was started.
    invocation: Invocation = field(default_factory=Invocation)
    # A job with steps has an ordinary config for each of them, in order, and its own output is the joined output.
    steps: Mapping[str, "JobConfig"] = field(default_factory=dict)
    # This is the name that `--step` gave. It is set in the whole job's config only.
    selected_step: str | None = None
    # This is set in the config of a step only.
    step: StepConfig | None = None

    @property
    def checks_with_defaults(self) -> Mapping[str, Any]:
        """Return `[checks]` with the rules that are on unless the job sets them. A filled text goes into a shop."""
        checks = self.validation.checks
        return {**checks, "no_chatter": checks.get("no_chatter", True)} if self.filling.fill else checks

    @property
    def judge_model(self) -> str | None:
        """Return the model that judges answers. It is None if only the rows name models, and each judges its own."""
        judge = self.validation.judge
        return (judge and judge.model) or self.prompts.flag_params.get("model") or self.prompts.model

    @classmethod
    def from_settings(cls, **settings: Any) -> "JobConfig":
        """Build a config from settings under the flat names that users know."""
        return cls().with_settings(**settings)

    def with_settings(self, **settings: Any) -> "JobConfig":
        """Return a copy in which these settings are replaced."""
        changes: dict[str, Any] = {}
        for name, value in settings.items():
            group = _GROUP_BY_FIELD[name]
            changes[group] = replace(changes.get(group, getattr(self, group)), **{name: value})
        return replace(self, **changes)

    def get(self, name: str) -> Any:
        """Return a setting by its flat name."""
        return getattr(getattr(self, _GROUP_BY_FIELD[name]), name)


_DEFAULTS = JobConfig()
_FIELDS = [
    (group.name, member)
    for group in fields(JobConfig)
    if group.name not in ("invocation", "steps", "selected_step", "step")
    for member in fields(getattr(_DEFAULTS, group.name))
]
_GROUP_BY_FIELD = {member.name: group for group, member in _FIELDS}
# This holds every setting under its flat name.
SETTINGS: dict[str, Setting] = {member.name: member.metadata["setting"] for _, member in _FIELDS if member.metadata}


KEY_SETTINGS = ("api_key_env", "api_key_file")
# These settings are meant for one provider, so another provider never inherits them.
PROVIDER_SETTINGS = ("base_url", *KEY_SETTINGS, "api", "stream")
# These keys, and `headers`, say where a request goes.
ROUTE_SETTINGS = {
    name: SETTINGS[name] for name in ("provider", *PROVIDER_SETTINGS, "model", "rpm", "tpm", "concurrency")
}
# These are the keys that an entry of `[[endpoints]]` may have, apart from `headers`.
ENDPOINT_SETTINGS = {"name": Setting(parsers.parse_text), "standby": Setting(parsers.parse_boolean), **ROUTE_SETTINGS}
# Each of these tables gives the job a route.
ROUTE_TABLES = ("judge", "escalate")
