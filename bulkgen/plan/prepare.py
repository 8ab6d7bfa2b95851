"""Prepares a job for planning: loads its Python code, fetches its input, and builds its rules and request templates."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from bulkgen.cancellation import CancelCheck
from bulkgen.config.invocation import has_flag
from bulkgen.config.job_files import require_variables_to_plan
from bulkgen.config.settings import JobConfig
from bulkgen.config.variables import Unexpanded
from bulkgen.io.cells import convert_value
from bulkgen.io.globs import split_glob
from bulkgen.io.sources import fetch_input, is_rereadable
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.plan.upstream import UpstreamOutput, open_upstream
from bulkgen.prompts.files import TemplateFiles, find_table_warnings, read_data_table
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.request import delivery_fields
from bulkgen.providers.profiles import Profile
from bulkgen.providers.request_body import build_body
from bulkgen.records import DataTable, Invocation, Json, LastRun, Request, RequestTemplate, Rules, ScannedRow, digest
from bulkgen.state.decide import Decision
from bulkgen.state.journal import Journal
from bulkgen.state.queries import templates_in_output
from bulkgen.validation.job_code import JobCode, load_job_code

if TYPE_CHECKING:
    from bulkgen.plan.earlier_steps import EarlierResults
    from bulkgen.plan.judging import PreparedJudge
    from bulkgen.validation.checks.templates import LoadedChecks


class RetrySelection(NamedTuple):
    """The rows that the `retry` command sends. Without codes or ids, it sends all failed rows."""

    codes: frozenset[str] = frozenset()
    ids: frozenset[str] = frozenset()
    # In a job with steps, this selects the rows that are sent because of what the retry does in another step.
    also_selects: Callable[[ScannedRow, Decision], bool] | None = None

    def selects(self, scanned: ScannedRow, decision: Decision) -> bool:
        """Return whether to send this row. A row that is named by its id is sent even if it has an answer."""
        if scanned.exclusion or decision.is_edited:
            return False
        if scanned.id in self.ids or (self.also_selects and self.also_selects(scanned, decision)):
            return True
        if self.codes or self.ids:
            failure = decision.failure_or_flag or decision.first_failure
            return failure is not None and failure.code in self.codes
        # A flagged row is waiting for an editor, so it is sent only if it is asked for by its id or its code.
        return bool(decision.failure or decision.first_failure)


class CancelOptions(NamedTuple):
    """The options of the `cancel` command, whose run sends nothing and only ends the open batches."""

    # Whether to give up on batches that the provider does not know.
    forget: bool = False


class PreparedJob(NamedTuple):
    """A job's config, together with everything that is loaded or derived from it before planning."""

    config: JobConfig
    code: JobCode
    images: ImageLoader
    request_template: RequestTemplate
    rules: Rules
    # Earlier request templates, by name, whose answers are kept until a run with `--on-change redo`.
    kept_templates: dict[str, RequestTemplate]
    # The input on local disk.
    input_path: Path
    # This is set if the input is the output of another job.
    upstream: UpstreamOutput | None
    table_warnings: list[str]
    retry: RetrySelection | None = None
    # Chat fields that a retry sends instead of the job's. They are not part of the request hash.
    overrides: Json | None = None
    # The template whose messages a retry sends instead of the job's. It does not affect the request hash either.
    retry_template: RequestTemplate | None = None
    cancel: CancelOptions | None = None
    judge: "PreparedJudge | None" = None
    # This is set for a step that has other steps before it.
    earlier: "EarlierResults | None" = None

    @property
    def included_files(self) -> list[str]:
        """The names of the files that the job's templates have included so far."""
        checks = self.code.validators.checks
        files = self.request_template.files | (checks.files if checks else {})
        return list(files | (self.judge.sources.files if self.judge else {}))

    @property
    def retries_with_other_request(self) -> bool:
        """Whether a retry sends another prompt or model than the last run did."""
        model = self.config.prompts.flag_params.get("model", self.config.prompts.model)
        return bool(self.retry_template) or (self.overrides or {}).get("model", model) != model

    def is_default_model(self, model: str) -> bool:
        """Return whether this is the job's model, which an endpoint may replace, and not one set by a row or a flag."""
        return (
            model == self.config.prompts.model
            and "model" not in self.config.prompts.flag_params
            and "model" not in (self.overrides or {})
        )

    def build_body(self, request: Request, later_messages: list[Json], profile: Profile) -> Json:
        """Build the body that is sent to a provider, for a request and the messages that have followed it."""
        schema = self.code.validators.schema
        prompt_cache = self.config.connection.prompt_cache
        return build_body(request, later_messages, profile, self.request_template, schema, prompt_cache=prompt_cache)

    def build_pack_body(self, request: Request, rows: int, profile: Profile) -> Json:
        """Build the body for a request that stands for several rows, and asks for a list of their answers."""
        from bulkgen.providers.packs import pack_schema  # Most jobs have no packs.

        # Such a provider would enforce no schema at all if it had a bound.
        max_items = None if profile.response_format == "plain schema" else rows
        schema = pack_schema(self.code.validators.schema, max_items)
        prompt_cache = self.config.connection.prompt_cache
        return build_body(request, [], profile, self.request_template, schema, prompt_cache=prompt_cache)


@contextmanager
def prepare_job(
    config: JobConfig,
    journal: Journal,
    check_cancelled: CancelCheck,
    retry: RetrySelection | None = None,
    cancel: CancelOptions | None = None,
    *,
    input_path: Path | None = None,
    earlier: "EarlierResults | None" = None,
) -> Iterator[PreparedJob]:
    """Prepare a job. Its code and the local copy of its input are available until the `with` block ends.

    The input and the outputs of any earlier steps are fetched, unless `input_path` and `earlier` give local copies.
    """
    files = config.files
    last_run = journal.state().last_run
    command_config = config
    overrides = None
    if retry or cancel:
        # Rows keep the request hashes that the last run's flags gave them. This command's flags only change what is
        # sent.
        overrides = dict(config.prompts.flag_params)
        config = with_last_run_flags(config, journal)
    require_variables_to_plan(config)
    if isinstance(config.prompts.model, Unexpanded):
        config = config.with_settings(model=None)  # A flag replaces it.
    tables, table_warnings = load_data_tables(config)
    with (
        load_job_code(config, checks=load_job_checks(config, tables, check_cancelled)) as code,
        nullcontext(input_path) if input_path else fetch_input(files.input, files.rows, check_cancelled) as local_input,
        open_upstream(files.input, local_input, check_cancelled) as upstream,
        _open_earlier_results(config, earlier, check_cancelled) as earlier_results,
    ):
        request_template = _build_request_template(config, code, tables)
        delivery = delivery_fields(request_template.params | request_template.flag_params)
        judge = None
        if config.validation.judge:
            from bulkgen.plan.judging import prepare_judge  # Most jobs have no judge.

            judge = prepare_judge(config, tables, last_run)
        escalate = config.validation.escalate
        rules = Rules(
            config.validation.allow_truncated,
            config.connection.allow_fallback,
            code.validators.fingerprint,
            config.validation.repairs,
            config.validation.turns,
            config.validation.review,
            delivery=digest(delivery) if delivery else "",
            judge=judge.fingerprint if judge else "",
            escalation=digest((escalate.model, escalate.params)) if escalate else "",
            escalate_when=(escalate.when or "") if escalate else "",
        )
        yield PreparedJob(
            config=config,
            code=code,
            images=ImageLoader(input_folder(config.files.input)),
            request_template=request_template,
            rules=rules,
            kept_templates=_load_kept_templates(config.reruns.on_change, journal, last_run, request_template),
            input_path=local_input,
            upstream=upstream,
            table_warnings=table_warnings,
            retry=retry,
            overrides=overrides,
            retry_template=_build_retry_template(request_template, config, command_config),
            cancel=cancel,
            judge=judge,
            earlier=earlier_results,
        )


def _open_earlier_results(
    config: JobConfig, given: "EarlierResults | None", check_cancelled: CancelCheck
) -> "AbstractContextManager[EarlierResults | None]":
    if not (config.step and config.step.earlier):
        return nullcontext()
    from bulkgen.plan.earlier_steps import fetch_earlier_results  # Only a job with steps loads this.

    return nullcontext(given) if given else fetch_earlier_results(config.step, check_cancelled)


def load_job_checks(
    config: JobConfig, tables: dict[str, DataTable], check_cancelled: CancelCheck
) -> "LoadedChecks | None":
    """Return the job's checks, or None if it has none, in which case the rules are not imported."""
    if not config.checks_with_defaults:
        return None
    from bulkgen.validation.checks.templates import load_checks

    return load_checks(config, tables, check_cancelled)


def input_folder(input_name: str) -> Path | None:
    """Return the folder against which an input's image paths are resolved, or None for a remote input."""
    if is_remote(input_name):
        return None
    if not is_rereadable(input_name):
        return Path()
    path = Path(input_name)
    if folder_and_pattern := split_glob(path):
        return folder_and_pattern[0]
    return path if path.is_dir() else path.parent


def with_last_run_flags(config: JobConfig, journal: Journal) -> JobConfig:
    """Return the config with the last run's chat fields, and with its prompts where either command has a flag."""
    last_run = journal.state().last_run
    config = config.with_settings(
        flag_params=config.prompts.flag_params if last_run.flag_params is None else last_run.flag_params
    )
    last_template = journal.last_request_template()
    if last_template is None:
        return config
    keys = {*_prompt_flags(config.invocation), *_prompt_flags(last_run.invocation)}
    return config.with_settings(**{key: getattr(last_template, key) for key in keys})


def _prompt_flags(invocation: Invocation | None) -> list[str]:
    """Return those of the keys `prompt` and `system` that were set on the command line."""
    return [key for key in ("prompt", "system") if invocation and has_flag(invocation, key)]


def _build_request_template(config: JobConfig, code: JobCode, tables: dict[str, DataTable]) -> RequestTemplate:
    schema = code.validators.schema
    request_template = RequestTemplate(
        model=config.prompts.model,
        system=config.prompts.system,
        prompt=config.prompts.prompt,
        params=dict(config.prompts.params),
        flag_params=dict(config.prompts.flag_params),
        tools=code.toolbox.definitions,
        schema=schema.document if schema else None,
        schema_identity=code.validators.model.identity if code.validators.model else None,
        images=list(config.prompts.images),
        messages=[dict(message) for message in config.prompts.messages],
        data=tables,
        compared_pack=config.prompts.compared_pack,
    )
    # Compiling a Jinja template stores the files that it includes in the request template.
    for key, text in _template_texts(request_template):
        if "{%" in text:
            from bulkgen.prompts.templates import Template  # Jinja is slow to load.

            Template(
                key, text, convert_value, template_files=TemplateFiles(request_template, Path(config.files.folder))
            )
    return request_template


def _template_texts(request_template: RequestTemplate) -> list[tuple[str, str]]:
    """Return the text of every Jinja template in a request template, each with its key in the job file."""
    return [
        ("prompt", request_template.prompt or ""),
        ("system", request_template.system or ""),
        *(("[[messages]]", message["content"]) for message in request_template.messages),
        *(("images", image) for image in request_template.images),
    ]


def load_data_tables(config: JobConfig) -> tuple[dict[str, DataTable], list[str]]:
    """Return the tables of `[data]` by name, and the warnings about them."""
    tables = {}
    warnings = []
    for name, file in config.prompts.data.items():
        with get_storage(file).fetch() as path:
            tables[name] = read_data_table(name, path)
            warnings += find_table_warnings(name, path, tables[name])
    return tables, warnings


def _build_retry_template(
    request_template: RequestTemplate, config: JobConfig, command_config: JobConfig
) -> RequestTemplate | None:
    """Return the request template with the prompts from this command's flags, or None if they change nothing."""
    changes = {
        key: command_config.get(key)
        for key in _prompt_flags(command_config.invocation)
        if command_config.get(key) != config.get(key)
    }
    if not changes:
        return None
    return structs.replace(request_template, **changes, files=dict(request_template.files))


def _load_kept_templates(
    on_change: str, journal: Journal, last_run: LastRun, current: RequestTemplate
) -> dict[str, RequestTemplate]:
    """Return the earlier request templates whose answers this run keeps, by name."""
    if on_change == "redo":
        return {}
    if on_change == "keep":
        names = [*templates_in_output(journal), last_run.request_template]
    else:
        names = list(last_run.kept_templates or [])
    return {
        name: template
        for name, template in journal.request_templates().items()
        if name in names and name != current.name
    }
