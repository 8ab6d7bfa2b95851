"""A job made ready to work on: its code loaded, its input at hand, and its rules and recipes worked out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from bulkgen.config.invocation import has_flag
from bulkgen.config.settings import JobConfig
from bulkgen.io.cells import typed_value
from bulkgen.io.globs import split_glob
from bulkgen.io.sources import is_rereadable, local_input
from bulkgen.io.storage import is_remote, storage_for
from bulkgen.prompts.files import Library, read_data_table
from bulkgen.prompts.images import Images
from bulkgen.providers.profiles import Profile
from bulkgen.providers.request_body import answer_format, dialect_of, marked
from bulkgen.records import DataTable, Invocation, Json, LastRun, Request, RequestTemplate, Rules, ScannedRow
from bulkgen.runtime import CancelCheck
from bulkgen.state.decide import Decision
from bulkgen.state.journal import Journal
from bulkgen.state.queries import request_templates_shown
from bulkgen.validation.job_code import JobCode, job_code


class Retry(NamedTuple):
    """The rows that `retry` asks for: all failed ones, unless codes or ids narrow it."""

    codes: frozenset[str] = frozenset()
    ids: frozenset[str] = frozenset()

    def wants(self, scanned: ScannedRow, decision: Decision) -> bool:
        if scanned.set_aside or decision.is_edited:
            return False
        if scanned.id in self.ids:
            return True
        if decision.failure is None:
            return False
        return decision.failure.code in self.codes if self.codes or self.ids else True


class Cancel(NamedTuple):
    """The run is only to end the open batches."""

    # Give up those that the provider does not know.
    forgets: bool = False


class PreparedJob(NamedTuple):
    config: JobConfig
    code: JobCode
    images: Images
    request_template: RequestTemplate
    rules: Rules
    # The earlier recipes whose answers stay, until a redo.
    former: dict[str, RequestTemplate]
    # The input, on local disk.
    source: Path
    retry: Retry | None = None
    # Chat fields that a retry sends in place of the job's. They are no part of what an answer belongs to.
    overrides: Json | None = None
    # The recipe whose messages a retry sends in place of the job's, likewise.
    reworded: RequestTemplate | None = None
    cancel: Cancel | None = None

    def is_default_model(self, model: str) -> bool:
        """Whether an endpoint may put its own in its place, as it may not for a row's or a flag's."""
        return (
            model == self.config.prompts.model
            and "model" not in self.config.prompts.forced
            and "model" not in (self.overrides or {})
        )

    def body_of(self, request: Request, later: list[Json], profile: Profile) -> Json:
        """As it goes to that provider."""
        schema, has_tools = self.code.validators.schema, "tools" in request.params
        if profile.needs_reasoning_back and has_tools:  # even an editor's text must have some
            later = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in later]
        body = dialect_of(profile).encode(
            request, later, profile, answer_format(schema, profile, has_tools) if schema else None
        )
        if profile.marks_cache_for is None or not request.model.startswith(profile.marks_cache_for):
            return body
        spoken = sum(message["role"] in ("user", "assistant") for message in request.messages)
        return marked(
            body, min(spoken - 1, sum(each["role"] in ("user", "assistant") for each in self.request_template.messages))
        )


@contextmanager
def prepare_job(
    config: JobConfig,
    journal: Journal,
    check_cancelled: CancelCheck,
    retry: Retry | None = None,
    cancel: Cancel | None = None,
) -> Iterator[PreparedJob]:
    last_run = journal.state().last_run
    asked, overrides = config, None
    if retry or cancel:
        # Rows keep the identity that the last run's flags gave them. Ours only shape what is sent.
        overrides = dict(config.prompts.forced)
        config = config.with_settings(forced=config.prompts.forced if last_run.forced is None else last_run.forced)
        config = _worded_as_before(config, last_run, journal)
    with job_code(config) as code, local_input(config.files.input, config.files.rows, check_cancelled) as source:
        request_template = _recipe_of(config, code)
        rules = Rules(
            config.validation.allow_truncated,
            config.connection.allow_fallback,
            code.validators.digest,
            config.validation.repairs,
            config.validation.turns,
            config.validation.review,
        )
        former = _former_recipes(config, journal, last_run, request_template)
        reworded = None
        if changes := {
            key: asked.get(key) for key in _flagged_wording(asked.invocation) if asked.get(key) != config.get(key)
        }:
            reworded = structs.replace(request_template, **changes, files=dict(request_template.files))
        yield PreparedJob(
            config,
            code,
            Images(folder_of(config.files.input)),
            request_template,
            rules,
            former,
            source,
            retry,
            overrides,
            reworded,
            cancel,
        )


def _flagged_wording(invocation: Invocation | None) -> list[str]:
    return [key for key in ("prompt", "system") if invocation and has_flag(invocation, key)]


def _worded_as_before(config: JobConfig, last_run: LastRun, journal: Journal) -> JobConfig:
    if (before := journal.last_request_template()) is None:
        return config
    keys = {*_flagged_wording(config.invocation), *_flagged_wording(last_run.invocation)}
    return config.with_settings(**{key: getattr(before, key) for key in keys})


def _recipe_of(config: JobConfig, code: JobCode) -> RequestTemplate:
    schema = code.validators.schema
    request_template = RequestTemplate(
        model=config.prompts.model,
        system=config.prompts.system,
        prompt=config.prompts.prompt,
        params=dict(config.prompts.params),
        forced=dict(config.prompts.forced),
        tools=code.toolbox.definitions,
        schema=schema.document if schema else None,
        schema_identity=code.validators.model.identity if code.validators.model else None,
        images=list(config.prompts.images),
        messages=[dict(message) for message in config.prompts.messages],
        data={name: _data_table(name, file) for name, file in config.prompts.data.items()},
    )
    # Compiling a template reads the files that it names into the recipe.
    for key, text in _templates_of(request_template):
        if "{%" in text:
            from bulkgen.prompts.templates import Template  # Jinja is slow to load

            Template(key, text, typed_value, library=Library(request_template, Path(config.files.folder)))
    return request_template


def _templates_of(request_template: RequestTemplate) -> list[tuple[str, str]]:
    messages = [("[[messages]]", message["content"]) for message in request_template.messages]
    return [
        ("prompt", request_template.prompt or ""),
        ("system", request_template.system or ""),
        *messages,
        *(("images", each) for each in request_template.images),
    ]


def _data_table(name: str, file: str) -> DataTable:
    with storage_for(file).fetched() as path:
        return read_data_table(name, path)


def _former_recipes(
    config: JobConfig, journal: Journal, last_run: LastRun, current: RequestTemplate
) -> dict[str, RequestTemplate]:
    if config.reruns.on_change == "redo":
        return {}
    names = (
        [*request_templates_shown(journal), last_run.request_template]
        if config.reruns.on_change == "keep"
        else last_run.kept or []
    )
    return {
        name: request_template
        for name, request_template in journal.request_templates().items()
        if name in names and name != current.name
    }


def folder_of(input_name: str) -> Path | None:
    if is_remote(input_name):
        return None
    if not is_rereadable(input_name):
        return Path()
    path = Path(input_name)
    if glob := split_glob(path):
        return glob[0]
    return path if path.is_dir() else path.parent
