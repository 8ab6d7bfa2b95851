"""A job made ready to work on: its code loaded, its input at hand, and its rules and recipes worked out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from bulkgen.answers.jobcode import JobCode, job_code
from bulkgen.decide import Decision
from bulkgen.facts.row import Entry
from bulkgen.facts.rules import Rules
from bulkgen.inputs.cells import typed_value
from bulkgen.inputs.given import is_lasting, local_input
from bulkgen.job.invocation import Invocation
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.journal.memory import LastRun
from bulkgen.journal.rows import recipes_shown
from bulkgen.prompts.images import Images
from bulkgen.prompts.library import Library, read_data_table
from bulkgen.prompts.request import DataTable, Recipe, Request
from bulkgen.providers import Profile
from bulkgen.storage.background import WhileWaiting
from bulkgen.storage.patterns import split_glob
from bulkgen.storage.place import is_remote, place_of
from bulkgen.text import Json
from bulkgen.wire.caching import marked
from bulkgen.wire.dialects import dialect_of


class Retry(NamedTuple):
    """The rows that `retry` asks for: all failed ones, unless codes or ids narrow it."""

    codes: frozenset[str] = frozenset()
    ids: frozenset[str] = frozenset()

    def wants(self, entry: Entry, decision: Decision) -> bool:
        if entry.set_aside or decision.is_edited:
            return False
        if entry.id in self.ids:
            return True
        if decision.failure is None:
            return False
        return decision.failure.code in self.codes if self.codes or self.ids else True


class Cancel(NamedTuple):
    """The run is only to end the open batches."""

    # Give up those that the provider does not know.
    forgets: bool = False


class Brief(NamedTuple):
    job: Job
    code: JobCode
    images: Images
    recipe: Recipe
    rules: Rules
    # The earlier recipes whose answers stay, until a redo.
    former: dict[str, Recipe]
    # The input, on local disk.
    source: Path
    retry: Retry | None = None
    # Chat fields that a retry sends in place of the job's. They are no part of what an answer belongs to.
    overrides: Json | None = None
    # The recipe whose messages a retry sends in place of the job's, likewise.
    reworded: Recipe | None = None
    cancel: Cancel | None = None

    def is_own_model(self, model: str) -> bool:
        """Whether an endpoint may put its own in its place, as it may not for a row's or a flag's."""
        return model == self.job.model and "model" not in self.job.forced and "model" not in (self.overrides or {})

    def body_of(self, request: Request, later: list[Json], profile: Profile) -> Json:
        """As it goes to that provider."""
        schema, has_tools = self.code.examiner.schema, "tools" in request.params
        if profile.needs_reasoning_back and has_tools:  # even an editor's text must have some
            later = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in later]
        body = dialect_of(profile).encode(
            request, later, profile, schema.put_to(profile, has_tools) if schema else None
        )
        if profile.marks_cache_for is None or not request.model.startswith(profile.marks_cache_for):
            return body
        spoken = sum(message["role"] in ("user", "assistant") for message in request.messages)
        return marked(
            body, min(spoken - 1, sum(each["role"] in ("user", "assistant") for each in self.recipe.messages))
        )


@contextmanager
def briefing(
    job: Job, journal: Journal, while_waiting: WhileWaiting, retry: Retry | None = None, cancel: Cancel | None = None
) -> Iterator[Brief]:
    last_run = journal.memory().last_run
    asked, overrides = job, None
    if retry or cancel:
        # Rows keep the identity that the last run's flags gave them. Ours only shape what is sent.
        overrides = dict(job.forced)
        job = replace(job, forced=job.forced if last_run.forced is None else last_run.forced)
        job = _worded_as_before(job, last_run, journal)
    with job_code(job) as code, local_input(job.input, job.rows, while_waiting) as source:
        recipe = _recipe_of(job, code)
        rules = Rules(job.allow_truncated, job.allow_fallback, code.examiner.digest, job.repairs, job.turns, job.review)
        former = _former_recipes(job, journal, last_run, recipe)
        reworded = None
        if changes := {
            key: getattr(asked, key)
            for key in _flagged_wording(asked.invocation)
            if getattr(asked, key) != getattr(job, key)
        }:
            reworded = structs.replace(recipe, **changes, files=dict(recipe.files))
        yield Brief(
            job, code, Images(folder_of(job.input)), recipe, rules, former, source, retry, overrides, reworded, cancel
        )


def _flagged_wording(invocation: Invocation | None) -> list[str]:
    return [key for key in ("prompt", "system") if invocation and invocation.gives(key)]


def _worded_as_before(job: Job, last_run: LastRun, journal: Journal) -> Job:
    if (before := journal.last_recipe()) is None:
        return job
    keys = {*_flagged_wording(job.invocation), *_flagged_wording(last_run.invocation)}
    return replace(job, **{key: getattr(before, key) for key in keys})


def _recipe_of(job: Job, code: JobCode) -> Recipe:
    schema = code.examiner.schema
    recipe = Recipe(
        model=job.model,
        system=job.system,
        prompt=job.prompt,
        params=dict(job.params),
        forced=dict(job.forced),
        tools=code.toolbox.definitions,
        schema=schema.document if schema else None,
        schema_identity=code.examiner.model.identity if code.examiner.model else None,
        images=list(job.images),
        messages=[dict(message) for message in job.messages],
        data={name: _data_table(name, file) for name, file in job.data.items()},
    )
    # Compiling a template reads the files that it names into the recipe.
    for key, text in _templates_of(recipe):
        if "{%" in text:
            from bulkgen.prompts.templates import Template  # Jinja is slow to load

            Template(key, text, typed_value, library=Library(recipe, Path(job.folder)))
    return recipe


def _templates_of(recipe: Recipe) -> list[tuple[str, str]]:
    messages = [("[[messages]]", message["content"]) for message in recipe.messages]
    return [
        ("prompt", recipe.prompt or ""),
        ("system", recipe.system or ""),
        *messages,
        *(("images", each) for each in recipe.images),
    ]


def _data_table(name: str, file: str) -> DataTable:
    with place_of(file).fetched() as path:
        return read_data_table(name, path)


def _former_recipes(job: Job, journal: Journal, last_run: LastRun, current: Recipe) -> dict[str, Recipe]:
    if job.on_change == "redo":
        return {}
    names = [*recipes_shown(journal), last_run.recipe] if job.on_change == "keep" else last_run.kept or []
    return {name: recipe for name, recipe in journal.recipes().items() if name in names and name != current.name}


def folder_of(input_name: str) -> Path | None:
    if is_remote(input_name):
        return None
    if not is_lasting(input_name):
        return Path()
    path = Path(input_name)
    if glob := split_glob(path):
        return glob[0]
    return path if path.is_dir() else path.parent
