"""A job's settings. Each field here is at once a job key, a flag and a Python keyword."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.job import values
from bulkgen.job.invocation import Invocation
from bulkgen.job.values import Share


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
class Job:
    input: str = _key(values.path, "PATH", "File, folder or glob to read; - is stdin.", "")
    output: str = _key(values.path, "PATH", "Parquet file to write.", "")
    id: str | None = _key(values.text, "COLUMN", "Column that names each row.")
    provider: str | None = _key(values.text, "NAME", "syntic, synaps, openai and others.")
    base_url: str | None = _key(values.text, "URL", "Any OpenAI-compatible server.")
    api_key_env: str | None = _key(values.text, "NAME", "Variable that holds the key.")
    model: str | None = _key(values.text, "NAME", "Model to ask.")
    system: str | None = _key(values.text, "TEXT", "System message.")
    prompt: str | None = _key(values.text, "TEMPLATE", "Jinja template for each row.")
    stream: bool | None = _key(values.boolean, "", "Ask for streamed replies.")
    where: str | None = _key(values.text, "EXPRESSION", "Skip rows where this is false.")
    allow_truncated: bool = _key(values.boolean, "", "Accept answers cut off by max_tokens.", False)
    allow_fallback: bool = _key(values.boolean, "", "Accept a substituted model.", False)
    on_change: str = _key(values.one_of("stop", "redo", "keep"), "stop|redo|keep", "When many rows change.", "stop")
    encoding: str | None = _key(values.encoding, "NAME", "Encoding of a text input.")
    delimiter: str | None = _key(values.delimiter, "CHARACTER", "Separator of a CSV input.")
    sheet: str | None = _key(values.text, "NAME", "Sheet of an xlsx input.")
    journal: str = _key(values.path, "PATH", "Checkpoint file.", "")
    tools: tuple[str | Callable[..., Any], ...] = _key(
        values.functions, "FILE:FUNCTION", "A function that the model may call.", ()
    )
    schema: Any = _key(values.schema, "PATH", "JSON Schema, or FILE:MODEL, for answers.")
    check: str | Callable[..., Any] | None = _key(values.function, "FILE:FUNCTION", "A function that judges answers.")
    images: tuple[str, ...] = _key(values.texts, "TEMPLATE", "An image file or URL for each row.", ())
    group: str | None = _key(values.text, "COLUMN", "Rows with the same value share one answer.")
    samples: int | None = _key(values.whole(1), "N", "Answers for each row.")
    dedupe: bool = _key(values.boolean, "", "Buy equal requests once.", False)
    review: str | None = _key(values.one_of("optional", "required"), "optional|required", "An editor's say in texts.")
    api: str | None = _key(values.one_of("chat", "messages"), "chat|messages", "Chat completions, or Messages.")
    batch: bool = _key(values.boolean, "", "Use the provider's batch endpoint.", False)
    prompt_cache: bool = _key(values.boolean, "", "Use Anthropic's prompt cache.", False)
    ray: str | None = _key(values.text, "ADDRESS", "Work on this Ray cluster, or auto.")
    workers: int | None = _key(values.whole(1), "N", "Ray actors to use.")

    rpm: float | None = _limit(values.positive, "N", "Most requests a minute.")
    tpm: float | None = _limit(values.positive, "N", "Most tokens a minute.")
    concurrency: int | None = _limit(values.whole(1), "N", "Requests in flight.")
    attempts: int = _limit(values.whole(1), "N", "Tries for a transient fault.", 5)
    timeout: float = _limit(values.positive_duration, "TIME", "Longest attempt, in seconds.", 600)
    patience: float = _limit(values.positive_duration, "TIME", "Longest time with no success.", 300)
    deadline: float | None = _limit(values.duration, "TIME", "Send nothing new after this long.")
    grace: float = _limit(values.duration, "TIME", "Wait for replies after a stop.", 25)
    budget: float | None = _limit(values.amount, "USD", "Most to spend.")
    token_budget: int | None = _limit(values.whole(0), "N", "Most tokens to use.")
    budget_per: str = _limit(values.one_of("run", "day", "month"), "run|day|month", "What a budget covers.", "run")
    billing_source: str | None = _limit(values.text, "VALUE", "Stop when Syntic bills any other.")
    limit: int | None = _limit(values.whole(0), "N", "Most rows to send in this run.")
    max_failed: Share = _limit(values.share, "N|N%", "Failed rows that still give exit 0.", Share(0))
    max_changed: Share = _limit(values.share, "N|N%", "Answered rows a run may replace.", Share(20, percent=True))
    turns: int = _limit(values.whole(1), "N", "Most replies in a tool loop.", 8)
    tool_timeout: float = _limit(values.positive_duration, "TIME", "Longest call of a tool or check.", 60)
    repairs: int = _limit(values.whole(0), "N", "Tries to mend a bad answer.", 2)
    wait: float | None = _limit(values.duration, "TIME", "Longest wait for open batches.")
    due: float | None = _limit(values.duration, "TIME", "Finish live after this long.")
    poll: float | None = _limit(values.positive_duration, "TIME", "Between looks at a batch.")
    batch_rows: int | None = _limit(values.whole(1), "N", "Most requests in a batch.")
    publish_every: float | None = _limit(values.positive_duration, "TIME", "Between writes of the output.")
    lease: float = _limit(values.positive_duration, "TIME", "Until a dead run's S3 lock ends.", 30)

    params: Mapping[str, Any] = field(default_factory=dict)
    prices: Mapping[str, Price] = field(default_factory=dict)
    # By model, the share of its price that a batch costs.
    batch_factors: Mapping[str, float] = field(default_factory=dict)
    # Each with a role and a content template.
    messages: tuple[Mapping[str, str], ...] = ()
    # By the name that templates know it by, a file of rows.
    data: Mapping[str, str] = field(default_factory=dict)
    # By name, a list, or an expression that gives one.
    each: Mapping[str, Any] = field(default_factory=dict)
    # As written, with any ${VARIABLE} still in them.
    headers: Mapping[str, str] = field(default_factory=dict)
    # Each with those of ENDPOINT_SETTINGS that it gives, and perhaps headers.
    endpoints: tuple[Mapping[str, Any], ...] = ()
    # By heading, the template of the cell that `fill` writes.
    fill: Mapping[str, str] = field(default_factory=dict)
    # A list of dicts or a table, in place of the input's file.
    rows: Any = field(default=None, repr=False, compare=False)
    # Templates may include the files under it.
    folder: str = "."
    # Chat fields given as flags, which beat a row's own as well as the job file's.
    forced: Mapping[str, Any] = field(default_factory=dict)
    invocation: Invocation = field(default_factory=Invocation)

    @property
    def has_model(self) -> bool:
        """Whether its schema is a Pydantic model."""
        return isinstance(self.schema, type) or values.is_reference(self.schema)

    @property
    def judges_by_code(self) -> bool:
        """Code can come to another verdict with nothing else changed."""
        return bool(self.check) or self.has_model

    @property
    def dimensions(self) -> dict[str, Sequence[Any]]:
        """`each`, with `samples` as its last name."""
        return {**self.each, **({"sample": range(1, self.samples + 1)} if self.samples else {})}


SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Job) if each.metadata}

# These are meant for one provider, so another provider never inherits them.
PROVIDER_SETTINGS = ("base_url", "api_key_env", "api", "stream")
ENDPOINT_SETTINGS = {
    "name": Setting(values.text, "", "", is_limit=False),
    "standby": Setting(values.boolean, "", "", is_limit=False),
    **{name: SETTINGS[name] for name in ("provider", "base_url", "api_key_env", "api", "stream", "model")},
    **{name: SETTINGS[name] for name in ("rpm", "tpm", "concurrency")},
}
