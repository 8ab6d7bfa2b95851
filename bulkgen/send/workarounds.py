"""Sends a request again in another form when a provider refuses something that bulkgen chose for it.

Providers accept different subsets of JSON Schema, and a gateway or a deployment may hide which model is behind it, so
no profile can predict every refusal. A refused request costs nothing, so its row is sent again with a workaround. Only
an answer proves that the workaround was needed. From then on, the run uses it for that model at that endpoint.

A refusal in a batch can take a day to arrive, so later runs with batches start from what earlier ones have proved.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.errors import BAD_GENERATION_CODES
from bulkgen.providers.model_names import ANY_VERSION
from bulkgen.providers.profiles import Profile, build_url
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.providers.request_body import build_judge_body
from bulkgen.records import DAY_S, JUDGE, Json, LastRun, ProvenWorkarounds, Request, digest
from bulkgen.runtime import Observer
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.reply_limits import LIMIT_REFUSAL_PATTERN
from bulkgen.send.work_item import WorkItem
from bulkgen.text import shorten


class Workaround(NamedTuple):
    """A change to a provider's profile, and the errors that call for it."""

    error_pattern: re.Pattern[str]
    profile_changes: dict[str, Any]
    # This tells the user what is sent from now on.
    notice: str


# The names are stored with the lines of a batch.
SCHEMA_AS_TEXT = "schema_as_text"
WORKAROUNDS = {
    "no_reasoning": Workaround(
        re.compile(r"reasoning_effort"),
        {"tools_forbid_reasoning_from": ANY_VERSION},
        'takes tools only without reasoning, so it is sent reasoning_effort = "none"',
    ),
    "no_cache_fields": Workaround(
        re.compile(r"prompt_cache_(options|breakpoint)|cache_control"),
        {"explicit_cache_from": None, "cache_control_model_prefix": None},
        "refused the fields for the prompt cache, so they are left out",
    ),
    "no_stream_options": Workaround(
        re.compile(r"stream_options|include_usage"),
        {"needs_stream_options": False},
        "refused stream_options, so they are left out and its usage may be estimated",
    ),
    SCHEMA_AS_TEXT: Workaround(
        re.compile(r"schema|grammar|response.?format|output_config|structured.?output|json.?(mode|object)", re.I),
        {"response_format": None},
        "refused to enforce the schema, so it gets the schema in the system message. Answers are still validated",
    ),
}
# A schema may be refused in any words, so any refusal with one of these statuses is suspect, unless it names another
# cause.
INVALID_REQUEST_STATUSES = (400, 422)
CODES_ABOUT_THE_ROW = re.compile(r"context|too_many|too_long|content_(filter|policy)|moderation|image", re.I)
# A stored workaround is dropped after this long, in case the provider no longer needs it.
WORKAROUND_LIFETIME_S = 30 * DAY_S
# Batches go to the job's first endpoint.
BATCH_ENDPOINT_INDEX = 0

# A workaround is proved for a route, an endpoint's index and a model.
_Target = tuple[str, int, str]


class Workarounds:
    """Chooses a workaround for a refused row, and remembers which ones have worked."""

    def __init__(self, job: PreparedJob, observer: Observer) -> None:
        self._job = job
        self._observer = observer
        self._schema = job.code.validators.schema
        self._routes = ("", *job.config.connection.routes)
        self._proven: dict[_Target, tuple[str, ...]] = {}
        self._refusals: dict[_Target, dict[str, str]] = defaultdict(dict)
        self._accepts_schema: set[_Target] = set()

    def load_for_batches(self, last_run: LastRun, profile: Profile, now: float) -> None:
        """Start from the workarounds that earlier runs have proved for the same address and schema."""
        for route in self._routes:
            for model, proven in self._find_stored(last_run, profile, route, now).items():
                self._proven[route, BATCH_ENDPOINT_INDEX, model] = proven.names

    def save_for_batches(self, last_run: LastRun, profile: Profile, now: float) -> None:
        """Store the proven workarounds for the next run, and forget those for any other address or schema."""
        by_key: dict[str, dict[str, ProvenWorkarounds]] = {}
        for (route, endpoint_index, model), names in self._proven.items():
            if endpoint_index == BATCH_ENDPOINT_INDEX:
                stored = self._find_stored(last_run, profile, route, now).get(model)
                by_model = by_key.setdefault(self._storage_key(profile, route), {})
                by_model[model] = ProvenWorkarounds(names, stored.proven_at if stored else now)
        last_run.batch_workarounds = by_key

    def select(self, item: WorkItem, endpoint_index: int, model: str) -> tuple[str, ...]:
        """Return the names of the workarounds with which to send the row."""
        if not self._proven:
            return item.workarounds
        return tuple(sorted({*item.workarounds, *self._proven.get((item.route, endpoint_index, model), ())}))

    def record_answer(self, item: WorkItem, endpoint: Endpoint) -> None:
        """Take note that the endpoint accepted the row's request in the form in which it was sent."""
        payload = item.payload
        if not (payload.workarounds or self._schema or payload.route or item.members):
            return
        key = (payload.route, endpoint.index, payload.model)
        if SCHEMA_AS_TEXT not in payload.workarounds:
            self._accepts_schema.add(key)
        for name in payload.workarounds:
            proven = self._proven.get(key, ())
            # A row may bring a workaround from another endpoint, which proves nothing about this one. A batch has
            # only one endpoint, and its refusal may have come in an earlier run.
            refusal = self._refusals[key].get(name)
            if name not in proven and (refusal is not None or item.is_batched):
                self._proven[key] = (*proven, name)
                table = f"[{payload.route}]: " if payload.route else ""
                where = f" at {endpoint.config.name}" if endpoint.config.name else ""
                cause = f" ({shorten(refusal, 200)})" if refusal else ""
                self._observer.warn(f"{table}{payload.model}{where} {WORKAROUNDS[name].notice}.{cause}")

    def try_another_form(self, item: WorkItem, reply: Reply, endpoint: Endpoint) -> bool:
        """Give a refused row one more workaround, and return whether there was one to try."""
        failure = reply.failure
        assert failure
        was_billed = reply.usage or reply.text or failure.code in BAD_GENERATION_CODES
        if was_billed or failure.kind in (FailureKind.THROTTLE, FailureKind.UNREACHABLE):
            return False
        sent = item.payload.workarounds
        key = (item.route, endpoint.index, item.payload.model)
        names = [name for name, workaround in WORKAROUNDS.items() if workaround.error_pattern.search(failure.message)]
        if key not in self._accepts_schema and _may_be_about_schema(failure, reply.http_status):
            names.append(SCHEMA_AS_TEXT)
        for name in names:
            if self._build_body(item, endpoint, (*sent, name)) != self._build_body(item, endpoint, sent):
                self._refusals[key][name] = failure.message
                item.workarounds = (*sent, name)
                return True
        return False

    def _find_stored(self, last_run: LastRun, profile: Profile, route: str, now: float) -> dict[str, ProvenWorkarounds]:
        by_model = last_run.batch_workarounds.get(self._storage_key(profile, route), {})
        return {model: proven for model, proven in by_model.items() if now < proven.proven_at + WORKAROUND_LIFETIME_S}

    def _storage_key(self, profile: Profile, route: str) -> str:
        if route == JUDGE:
            return digest((build_url(profile, ""), route))
        return digest((build_url(profile, ""), self._schema.document if self._schema else None))

    def _build_body(self, item: WorkItem, endpoint: Endpoint, names: tuple[str, ...]) -> Json:
        request = structs.replace(item.outgoing_request, model=item.payload.model)
        return build_item_body(self._job, item, request, apply_workarounds(endpoint.profile, names))


def build_item_body(job: PreparedJob, item: WorkItem, request: Request, profile: Profile) -> Json:
    """Build the body of a row's next request. `request` is its `outgoing_request`, as adapted for the endpoint."""
    if item.purpose == JUDGE:
        return build_judge_body(request, profile)
    if item.members:
        return job.build_pack_body(request, len(item.members), profile)
    return job.build_body(request, item.conversation.messages if item.conversation else [], profile)


@lru_cache(64)
def apply_workarounds(profile: Profile, names: tuple[str, ...]) -> Profile:
    for name in names:
        profile = profile._replace(**WORKAROUNDS[name].profile_changes)
    return profile


def _may_be_about_schema(failure: CallFailure, http_status: int | None) -> bool:
    is_invalid_request = failure.kind is FailureKind.ROW_FAILURE and http_status in INVALID_REQUEST_STATUSES
    is_about_the_row = CODES_ABOUT_THE_ROW.search(failure.code) or LIMIT_REFUSAL_PATTERN.search(failure.message)
    return is_invalid_request and not is_about_the_row
