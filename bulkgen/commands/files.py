"""Where a job's input, output and journal are, and which other names would clash with them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.config.load import default_journal
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.formats import FORMATS, PARQUET_SUFFIXES, format_of
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import is_remote, lies_in, require_file, same_location
from bulkgen.output.parquet import read_manifest
from bulkgen.records import Invocation, Manifest
from bulkgen.state.database import has_journal


class Files(NamedTuple):
    """Where a job's three files are, and how this command named the job."""

    input: str
    output: str
    journal: str
    asked: Invocation

    @classmethod
    def of(cls, config: JobConfig) -> "Files":
        return cls(config.files.input, config.files.output, config.files.journal, config.invocation)

    def require_other(self, file: str) -> None:
        if Path(file).is_dir():
            raise JobError(f"{file} is a folder. Name a file.")
        if any(same_location(file, own) for own in (self.input, self.output, self.journal)):
            raise JobError(f"{file} is the job's own input, output or journal. Choose another name.")
        if is_read_with(file, self.input):
            raise JobError(f"{file} lies in the input folder, and would be read as input. Choose another place.")


def files_for(where: str, config: JobConfig | None, published: Path, manifest: Manifest | None) -> Files:
    if config:
        files = Files.of(config)
    else:
        source = beside(where, manifest.input if manifest else where)
        files = Files(source, where, _journal_of(where, manifest), Invocation())
    if manifest or has_journal(Path(files.journal)):
        return files
    if config and Path(config.files.input).is_file() and read_manifest(Path(config.files.input)):
        raise JobError(
            f"There is no output at {files.output}. For the output {files.input} itself, add -o {files.input}."
        )
    if config or is_remote(files.output):
        raise JobError(f"There is no output at {files.output} yet. Run the job first.")
    require_file(published, "output")
    raise JobError(f"{where} is neither a job file nor an output of bulkgen. Name one of those.")


def beside(output: str, name: str) -> str:
    return name if is_remote(name) or is_remote(output) or not is_rereadable(name) else str(Path(output).parent / name)


def _journal_of(output: str, manifest: Manifest | None) -> str:
    usual = default_journal(output, Path())
    return usual if not manifest or Path(usual).exists() else beside(output, manifest.journal)


def require_separate(config: JobConfig) -> None:
    if is_remote(config.files.journal):
        raise JobError("The journal must be a local file. Set journal to a path on this machine.")
    if (
        same_location(config.files.input, config.files.output)
        or same_location(config.files.journal, config.files.output)
        or same_location(config.files.journal, config.files.input)
    ):
        raise JobError("The input, the output and the journal must be three different files. Set output.")
    if lies_in(config.files.output, config.files.input) or (
        not Path(config.files.input).is_dir() and lies_in(config.files.journal, config.files.input)
    ):
        raise JobError("The output lies in the input folder, and would be read as input. Set output to another place.")
    if Path(config.files.output).suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl", ".json"):
        raise JobError("The output is always Parquet. Name it .parquet, and use `bulkgen export` for other formats.")


def is_read_with(file: str, input_name: str) -> bool:
    if not lies_in(file, input_name):
        return False
    with suppress(JobError):
        if Path(input_name).is_dir() and format_of(Path(input_name)).name == "parquet":
            return file.lower().endswith(PARQUET_SUFFIXES)
    return not is_remote(file) or file.rstrip("/").lower().endswith(tuple(FORMATS))
