"""Lists the files that a job reads besides its input."""

from collections.abc import Iterable
from pathlib import Path

from bulkgen.config.parsers import is_reference
from bulkgen.config.settings import JobConfig


def list_job_files(config: JobConfig, included: Iterable[str] = ()) -> list[str]:
    """Return the paths of the job's tables, schema and Python files, and of the included files with these names."""
    paths = [*config.prompts.data.values(), *(str(Path(config.files.folder, name)) for name in included)]
    for value in (config.validation.schema, config.validation.check, *config.prompts.tools):
        if isinstance(value, str):
            paths.append(value.rpartition(":")[0] if is_reference(value) else value)
    return paths
