"""Lists the files that a job reads besides its input, and checks that it has the variables for planning."""

from collections.abc import Iterable
from pathlib import Path

from bulkgen.config.parsers import is_reference
from bulkgen.config.settings import JobConfig
from bulkgen.config.variables import require_expanded


def list_job_files(config: JobConfig, included: Iterable[str] = ()) -> list[str]:
    """Return the paths of the job's tables, schema and Python files, and of the included files with these names."""
    paths = [*config.prompts.data.values(), *(str(Path(config.files.folder, name)) for name in included)]
    for value in (config.validation.schema, config.validation.check, *config.prompts.tools):
        if isinstance(value, str):
            paths.append(value.rpartition(":")[0] if is_reference(value) else value)
    return paths


def require_variables_to_plan(config: JobConfig) -> None:
    """Raise JobError if a setting that decides the job's rows or requests names a variable that is not set."""
    prompts = config.prompts
    connection = config.connection
    require_expanded(config.files.input, prompts.data)
    if config.steps:
        return  # The other settings are only defaults, which each step may replace.
    require_expanded(prompts.flag_params.get("model", prompts.model), prompts.params.get("model"))
    require_expanded(prompts.tools, config.validation.schema, config.validation.check)
    for address in (*connection.endpoints, *connection.routes.values(), {"base_url": connection.base_url}):
        require_expanded(address.get("base_url"), address.get("model"))
