"""The keywords of `run`, for editors and type checkers. A test keeps them in step with the job's settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

PathName = str | os.PathLike[str]
# Seconds, or text such as "2h".
Duration = float | str


class ArrowStream(Protocol):
    """A table of pandas, Polars, DuckDB or pyarrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Rows = Sequence[Mapping[str, Any]] | ArrowStream


class Options(TypedDict, total=False):
    input: PathName | Rows | None
    output: PathName | None
    id: str | None
    provider: str | None
    base_url: str | None
    api_key_env: str | None
    model: str | None
    system: str | None
    prompt: str | None
    stream: bool | None
    where: str | None
    allow_truncated: bool | None
    allow_fallback: bool | None
    on_change: Literal["stop", "redo", "keep"] | None
    encoding: str | None
    delimiter: str | None
    sheet: str | None
    journal: PathName | None
    tools: Sequence[str | Callable[..., Any]] | None
    schema: PathName | Mapping[str, Any] | type | None
    check: str | Callable[..., Any] | None
    images: Sequence[str] | None
    group: str | None
    samples: int | None
    dedupe: bool | None
    review: Literal["optional", "required"] | None
    api: Literal["chat", "messages"] | None
    batch: bool | None
    prompt_cache: bool | None
    ray: str | None
    workers: int | None
    rpm: float | None
    tpm: float | None
    concurrency: int | None
    attempts: int | None
    timeout: Duration | None
    patience: Duration | None
    deadline: Duration | None
    grace: Duration | None
    budget: float | None
    token_budget: int | None
    budget_per: Literal["run", "day", "month"] | None
    billing_source: str | None
    limit: int | None
    max_failed: int | str | None
    max_changed: int | str | None
    turns: int | None
    tool_timeout: Duration | None
    repairs: int | None
    wait: Duration | None
    due: Duration | None
    poll: Duration | None
    batch_rows: int | None
    publish_every: Duration | None
    lease: Duration | None
    max_tokens: int | None
    params: Mapping[str, Any] | None
    prices: Mapping[str, Mapping[str, float]] | None
    messages: Sequence[Mapping[str, str]] | None
    data: Mapping[str, PathName] | None
    each: Mapping[str, Any] | None
    fill: Mapping[str, str] | None
    headers: Mapping[str, str] | None
    endpoints: Sequence[Mapping[str, Any]] | None
