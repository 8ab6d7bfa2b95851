"""Loads a job's tools, schema and check together, so that an error in any of them is found before anything is sent."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.config.pydantic_models import PydanticModel
from bulkgen.config.secrets import Secrets, TextRedactor, find_job_secrets, redact_errors
from bulkgen.config.settings import JobConfig, ValidationConfig
from bulkgen.config.threads import UserCodeExecutor
from bulkgen.config.user_code import CodeLoader, source_digest
from bulkgen.prompts.tools import Tool, Toolbox
from bulkgen.text import make_json_safe
from bulkgen.validation.pipeline import ValidatorPipeline
from bulkgen.validation.schema import Schema
from bulkgen.validation.validators import PythonCheckValidator

if TYPE_CHECKING:
    from bulkgen.validation.checks.templates import LoadedChecks


class JobCode(NamedTuple):
    """The tools and validators of a job, ready to be called."""

    toolbox: Toolbox
    validators: ValidatorPipeline


@contextmanager
def load_job_code(
    config: JobConfig, other_secrets: Iterable[Secrets] = (), checks: "LoadedChecks | None" = None
) -> Iterator[JobCode]:
    """Load the job's tools and validators. The threads that run them are stopped when the block ends.

    `other_secrets` are redacted too. They are for a machine whose environment lacks the job's variables.
    `checks` are loaded by the caller, because their templates need files and tables that such a machine lacks too.
    """
    loader = CodeLoader()
    with closing(UserCodeExecutor()) as executor:
        with redact_errors(config.connection):
            tools = [Tool(reference, loader) for reference in config.prompts.tools]
            model, check = _load_model_and_check(config.validation, loader, executor)
        # This comes after the code is loaded, because the code may have set variables, as from a .env file.
        redactor = TextRedactor(reduce(Secrets.plus, other_secrets, find_job_secrets(config.connection)))
        toolbox = Toolbox(tools, executor, config.validation.tool_timeout, redactor)
        schema = _load_schema(config.validation, model)
        if config.validation.checks:
            from bulkgen.validation.checks.table import require_fields  # Only a job with checks loads the rules.

            require_fields(config.validation.checks, schema)
        when = None
        if config.validation.escalate and config.validation.escalate.when:
            from bulkgen.validation.escalation import EscalationCondition  # Jinja is slow to load.

            when = EscalationCondition(config.validation.escalate.when, schema)
        yield JobCode(toolbox, ValidatorPipeline(schema, model, checks, check, redactor, when))


@contextmanager
def load_validators(
    config: JobConfig, schema: Schema | None, checks: "LoadedChecks | None" = None
) -> Iterator[ValidatorPipeline]:
    """Load the job's validators with `schema` in place of its current one, for answers that were made for `schema`."""
    with closing(UserCodeExecutor()) as executor:
        with redact_errors(config.connection):
            model, check = _load_model_and_check(config.validation, CodeLoader(), executor)
        yield ValidatorPipeline(schema, model, checks, check, TextRedactor(find_job_secrets(config.connection)))


def load_answer_schema(setting: Any) -> Schema | None:
    """Load the schema that a value of the setting `schema` stands for, without any validator."""
    config = ValidationConfig(schema=setting)
    return _load_schema(config, _load_model(config, CodeLoader()))


def _load_model(config: ValidationConfig, loader: CodeLoader) -> PydanticModel | None:
    if not config.has_pydantic_model:
        return None
    return PydanticModel(loader.load(config.schema), source_digest(config.schema))


def _load_model_and_check(
    config: ValidationConfig, loader: CodeLoader, executor: UserCodeExecutor
) -> tuple[PydanticModel | None, PythonCheckValidator | None]:
    model = _load_model(config, loader)
    check = None
    if config.check:
        check = PythonCheckValidator(config.check, loader, executor, config.tool_timeout)
    return model, check


def _load_schema(config: ValidationConfig, model: PydanticModel | None) -> Schema | None:
    if config.schema is None:
        return None
    if model:
        return Schema(model.json_schema, is_from_model=True)
    if isinstance(config.schema, dict):
        return Schema.from_document(make_json_safe(config.schema))
    return Schema.from_file(Path(config.schema))
