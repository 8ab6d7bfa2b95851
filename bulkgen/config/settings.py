"""A job's settings. Each field here is at once a job key, a flag and a Python keyword."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from bulkgen.config import parsers
from bulkgen.config.parsers import Share
from bulkgen.errors import JobError
from bulkgen.records import Invocation


class Setting(NamedTuple):
    parse: Callable[[object], Any]
    metavar: str
    help: str
    is_limit: bool

    def read(self, name: str, value: object) -> Any:
        try:
            return self.parse(value)
        except ValueError as wanted:
            raise JobError(f"{name} must be {wanted}, not {value!r}.") from None


class Price(NamedTuple):
    """USD per million tokens."""

    input: float
    output: float
    cached: float
    # None where writing to a cache costs the same as other input.
    cache_write: float | None = None
    cache_write_1h: float | None = None

    def times(self, factor: float) -> "Price":
        figures: list[Any] = [figure and figure * factor for figure in self]
        return Price(*figures)


def _key(parse: Callable[[object], Any], metavar: str, help: str, default: Any = None, is_limit: bool = False) -> Any:
    return field(default=default, metadata={"setting": Setting(parse, metavar, help, is_limit)})


def _limit(parse: Callable[[object], Any], metavar: str, help: str, default: Any = None) -> Any:
    return _key(parse, metavar, help, default, is_limit=True)


@dataclass(frozen=True, kw_only=True)
class FileConfig:
    """Where the job's input, output and journal are, and how the output is written."""

    input: str = _key(parsers.path, "PATH", "File, folder or glob to read; - is stdin.", "")
    output: str = _key(parsers.path, "PATH", "Parquet file to write.", "")
    journal: str = _key(parsers.path, "PATH", "Checkpoint file.", "")
    # A list of dicts or a table, in place of the input's file.
    rows: Any = field(default=None, repr=False, compare=False)
    # Templates may include the files under it.
    folder: str = "."
    publish_every: float | None = _limit(parsers.positive_duration, "TIME", "Between writes of the output.")
    lease: float = _limit(parsers.positive_duration, "TIME", "Until a dead run's S3 lock ends.", 30)


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How the input is read and turned into rows."""

    id: str | None = _key(parsers.text, "COLUMN", "Column that names each row.")
    encoding: str | None = _key(parsers.encoding, "NAME", "Encoding of a text input.")
    delimiter: str | None = _key(parsers.delimiter, "CHARACTER", "Separator of a CSV input.")
    sheet: str | None = _key(parsers.text, "NAME", "Sheet of an xlsx input.")
    where: str | None = _key(parsers.text, "EXPRESSION", "Skip rows where this is false.")
    group: str | None = _key(parsers.text, "COLUMN", "Rows with the same value share one answer.")
    samples: int | None = _key(parsers.whole(1), "N", "Answers for each row.")
    # By name, a list, or an expression that gives one.
    each: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dimensions(self) -> dict[str, Sequence[Any]]:
        """Return the lists that multiply each row: those of `each`, and then the sample numbers."""
        return {**self.each, **({"sample": range(1, self.samples + 1)} if self.samples else {})}


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    """Where requests go, and what the provider may do with them."""

    provider: str | None = _key(parsers.text, "NAME", "syntic, synaps, openai and others.")
    base_url: str | None = _key(parsers.text, "URL", "Any OpenAI-compatible server.")
    api_key_env: str | None = _key(parsers.text, "NAME", "Variable that holds the key.")
    api: str | None = _key(parsers.one_of("chat", "messages"), "chat|messages", "Chat completions, or Messages.")
    stream: bool | None = _key(parsers.boolean, "", "Ask for streamed replies.")
    # As written, with any ${VARIABLE} still in them.
    headers: Mapping[str, str] = field(default_factory=dict)
    # Each with those of ENDPOINT_SETTINGS that it gives, and perhaps headers.
    endpoints: tuple[Mapping[str, Any], ...] = ()
    prompt_cache: bool = _key(parsers.boolean, "", "Use Anthropic's prompt cache.", False)
    allow_fallback: bool = _key(parsers.boolean, "", "Accept a substituted model.", False)
    billing_source: str | None = _limit(parsers.text, "VALUE", "Stop when Syntic bills any other.")


@dataclass(frozen=True, kw_only=True)
class PromptConfig:
    """What goes into each request."""

    model: str | None = _key(parsers.text, "NAME", "Model to ask.")
    system: str | None = _key(parsers.text, "TEXT", "System message.")
    prompt: str | None = _key(parsers.text, "TEMPLATE", "Jinja template for each row.")
    # Each with a role and a content template.
    messages: tuple[Mapping[str, str], ...] = ()
    images: tuple[str, ...] = _key(parsers.texts, "TEMPLATE", "An image file or URL for each row.", ())
    params: Mapping[str, Any] = field(default_factory=dict)
    # Chat fields given as flags, which beat a row's own as well as the job file's.
    forced: Mapping[str, Any] = field(default_factory=dict)
    # By the name that templates know it by, a file of rows.
    data: Mapping[str, str] = field(default_factory=dict)
    tools: tuple[str | Callable[..., Any], ...] = _key(
        parsers.functions, "FILE:FUNCTION", "A function that the model may call.", ()
    )


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """The rules that an answer must meet."""

    schema: Any = _key(parsers.schema, "PATH", "JSON Schema, or FILE:MODEL, for answers.")
    check: str | Callable[..., Any] | None = _key(parsers.function, "FILE:FUNCTION", "A function that judges answers.")
    repairs: int = _limit(parsers.whole(0), "N", "Tries to mend a bad answer.", 2)
    allow_truncated: bool = _key(parsers.boolean, "", "Accept answers cut off by max_tokens.", False)
    review: str | None = _key(parsers.one_of("optional", "required"), "optional|required", "An editor's say in texts.")
    turns: int = _limit(parsers.whole(1), "N", "Most replies in a tool loop.", 8)
    tool_timeout: float = _limit(parsers.positive_duration, "TIME", "Longest call of a tool or check.", 60)

    @property
    def has_pydantic_model(self) -> bool:
        return isinstance(self.schema, type) or parsers.is_reference(self.schema)

    @property
    def runs_user_code(self) -> bool:
        """Tell whether the user's code validates answers, in which case a verdict can change at any time."""
        return bool(self.check) or self.has_pydantic_model


@dataclass(frozen=True, kw_only=True)
class CostConfig:
    """Prices, and the limits on spending."""

    budget: float | None = _limit(parsers.amount, "USD", "Most to spend.")
    token_budget: int | None = _limit(parsers.whole(0), "N", "Most tokens to use.")
    budget_per: str = _limit(parsers.one_of("run", "day", "month"), "run|day|month", "What a budget covers.", "run")
    limit: int | None = _limit(parsers.whole(0), "N", "Most rows to send in this run.")
    dedupe: bool = _key(parsers.boolean, "", "Buy equal requests once.", False)
    prices: Mapping[str, Price] = field(default_factory=dict)
    # By model, the share of its price that a batch costs.
    batch_factors: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RateLimitConfig:
    """The user's own limits on how fast requests are sent."""

    rpm: float | None = _limit(parsers.positive, "N", "Most requests a minute.")
    tpm: float | None = _limit(parsers.positive, "N", "Most tokens a minute.")
    concurrency: int | None = _limit(parsers.whole(1), "N", "Requests in flight.")


@dataclass(frozen=True, kw_only=True)
class RetryConfig:
    """How long and how often a request is tried."""

    attempts: int = _limit(parsers.whole(1), "N", "Tries for a transient fault.", 5)
    timeout: float = _limit(parsers.positive_duration, "TIME", "Longest attempt, in seconds.", 600)
    patience: float = _limit(parsers.positive_duration, "TIME", "Longest time with no success.", 300)


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    """When a run stops, and how long it then waits for replies."""

    deadline: float | None = _limit(parsers.duration, "TIME", "Send nothing new after this long.")
    grace: float = _limit(parsers.duration, "TIME", "Wait for replies after a stop.", 25)


@dataclass(frozen=True, kw_only=True)
class RerunConfig:
    """How much a run may change, and how much of it may fail."""

    on_change: str = _key(parsers.one_of("stop", "redo", "keep"), "stop|redo|keep", "When many rows change.", "stop")
    max_changed: Share = _limit(parsers.share, "N|N%", "Answered rows a run may replace.", Share(20, percent=True))
    max_failed: Share = _limit(parsers.share, "N|N%", "Failed rows that still give exit 0.", Share(0))


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """How the provider's batch endpoint is used."""

    batch: bool = _key(parsers.boolean, "", "Use the provider's batch endpoint.", False)
    wait: float | None = _limit(parsers.duration, "TIME", "Longest wait for open batches.")
    due: float | None = _limit(parsers.duration, "TIME", "Finish live after this long.")
    poll: float | None = _limit(parsers.positive_duration, "TIME", "Between looks at a batch.")
    batch_rows: int | None = _limit(parsers.whole(1), "N", "Most requests in a batch.")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """The Ray cluster that sends the requests, if there is one."""

    ray: str | None = _key(parsers.text, "ADDRESS", "Work on this Ray cluster, or auto.")
    workers: int | None = _key(parsers.whole(1), "N", "Ray actors to use.")


@dataclass(frozen=True, kw_only=True)
class PublishConfig:
    """How answers are written back into the input."""

    # By heading, the template of the cell that `fill` writes.
    fill: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """All the settings of a job, grouped so that each part of the program can be given only its own."""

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
    publishing: PublishConfig = field(default_factory=PublishConfig)
    # How the job was started, for the commands that bulkgen suggests.
    invocation: Invocation = field(default_factory=Invocation)

    @classmethod
    def from_settings(cls, **settings: Any) -> "JobConfig":
        """Build a config from settings under the flat names that users know."""
        return cls().with_settings(**settings)

    def with_settings(self, **settings: Any) -> "JobConfig":
        """Return a copy in which these settings are replaced."""
        changes: dict[str, Any] = {}
        for name, value in settings.items():
            group = GROUP_OF_FIELD[name]
            changes[group] = replace(changes.get(group, getattr(self, group)), **{name: value})
        return replace(self, **changes)

    def get(self, name: str) -> Any:
        """Return a setting by its flat name."""
        return getattr(getattr(self, GROUP_OF_FIELD[name]), name)


_DEFAULTS = JobConfig()
_FIELDS = [
    (group.name, member)
    for group in fields(JobConfig)
    if group.name != "invocation"
    for member in fields(getattr(_DEFAULTS, group.name))
]
GROUP_OF_FIELD = {member.name: group for group, member in _FIELDS}
SETTINGS: dict[str, Setting] = {member.name: member.metadata["setting"] for _, member in _FIELDS if member.metadata}


# These are meant for one provider, so another provider never inherits them.
PROVIDER_SETTINGS = ("base_url", "api_key_env", "api", "stream")
ENDPOINT_SETTINGS = {
    "name": Setting(parsers.text, "", "", is_limit=False),
    "standby": Setting(parsers.boolean, "", "", is_limit=False),
    **{name: SETTINGS[name] for name in ("provider", "base_url", "api_key_env", "api", "stream", "model")},
    **{name: SETTINGS[name] for name in ("rpm", "tpm", "concurrency")},
}


# The fields of a chat request that a job or a row may set by name.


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

MAX_COMBINATIONS = 10_000

INITIAL_CONCURRENCY = 8
