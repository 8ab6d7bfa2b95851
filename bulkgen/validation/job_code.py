"""A job's tools, schema and check, loaded together so that a fault in any is found before sending."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.config.pydantic_models import Model
from bulkgen.config.settings import JobConfig
from bulkgen.config.threads import Threads
from bulkgen.config.user_code import Loader, source_digest
from bulkgen.prompts.tools import Toolbox
from bulkgen.text import make_json_safe
from bulkgen.validation.pipeline import Check, ValidatorPipeline
from bulkgen.validation.schema import Schema


class JobCode(NamedTuple):
    toolbox: Toolbox
    validators: ValidatorPipeline


@contextmanager
def job_code(config: JobConfig) -> Iterator[JobCode]:
    loader = Loader()
    with closing(Threads()) as threads:
        toolbox = Toolbox(config.prompts.tools, loader, threads, config.validation.tool_timeout)
        model = (
            Model(loader.function(config.validation.schema), source_digest(config.validation.schema))
            if config.validation.has_pydantic_model
            else None
        )
        check = Check.load(config.validation.check, loader) if config.validation.check else None
        validators = ValidatorPipeline(_schema_of(config, model), model, check, threads, config.validation.tool_timeout)
        yield JobCode(toolbox, validators)


def _schema_of(config: JobConfig, model: Model | None) -> Schema | None:
    if config.validation.schema is None:
        return None
    if model:
        return Schema(model.document, may_close=True)
    if isinstance(config.validation.schema, dict):
        return Schema.checked(make_json_safe(config.validation.schema), "schema", b"")
    return Schema.read(Path(config.validation.schema))
