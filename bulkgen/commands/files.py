"""Where a job's input, output and journal are, and which other names would clash with them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.folder import PARQUET_SUFFIXES
from bulkgen.inputs.given import is_lasting
from bulkgen.inputs.source import FORMATS, format_of
from bulkgen.job.invocation import Invocation
from bulkgen.job.load import default_journal
from bulkgen.job.settings import Job
from bulkgen.journal.file import has_journal
from bulkgen.output.parquet import read_manifest
from bulkgen.output.stored import Manifest
from bulkgen.storage.place import is_remote, lies_in, require_file, same_place


class Files(NamedTuple):
    """Where a job's three files are, and how this command named the job."""

    input: str
    output: str
    journal: str
    asked: Invocation

    @classmethod
    def of(cls, job: Job) -> "Files":
        return cls(job.input, job.output, job.journal, job.invocation)

    def require_other(self, file: str) -> None:
        if Path(file).is_dir():
            raise JobError(f"{file} is a folder. Name a file.")
        if any(same_place(file, own) for own in (self.input, self.output, self.journal)):
            raise JobError(f"{file} is the job's own input, output or journal. Choose another name.")
        if is_read_with(file, self.input):
            raise JobError(f"{file} lies in the input folder, and would be read as input. Choose another place.")


def files_for(where: str, job: Job | None, published: Path, manifest: Manifest | None) -> Files:
    if job:
        files = Files.of(job)
    else:
        source = beside(where, manifest.input if manifest else where)
        files = Files(source, where, _journal_of(where, manifest), Invocation())
    if manifest or has_journal(Path(files.journal)):
        return files
    if job and Path(job.input).is_file() and read_manifest(Path(job.input)):
        raise JobError(f"There is no output at {files.output}. For the output {job.input} itself, add -o {job.input}.")
    if job or is_remote(files.output):
        raise JobError(f"There is no output at {files.output} yet. Run the job first.")
    require_file(published, "output")
    raise JobError(f"{where} is neither a job file nor an output of bulkgen. Name one of those.")


def beside(output: str, name: str) -> str:
    return name if is_remote(name) or is_remote(output) or not is_lasting(name) else str(Path(output).parent / name)


def _journal_of(output: str, manifest: Manifest | None) -> str:
    usual = default_journal(output, Path())
    return usual if not manifest or Path(usual).exists() else beside(output, manifest.journal)


def require_separate(job: Job) -> None:
    if is_remote(job.journal):
        raise JobError("The journal must be a local file. Set journal to a path on this machine.")
    if same_place(job.input, job.output) or same_place(job.journal, job.output) or same_place(job.journal, job.input):
        raise JobError("The input, the output and the journal must be three different files. Set output.")
    if lies_in(job.output, job.input) or (not Path(job.input).is_dir() and lies_in(job.journal, job.input)):
        raise JobError("The output lies in the input folder, and would be read as input. Set output to another place.")
    if Path(job.output).suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl", ".json"):
        raise JobError("The output is always Parquet. Name it .parquet, and use `bulkgen export` for other formats.")


def is_read_with(file: str, input_name: str) -> bool:
    if not lies_in(file, input_name):
        return False
    with suppress(JobError):
        if Path(input_name).is_dir() and format_of(Path(input_name)).name == "parquet":
            return file.lower().endswith(PARQUET_SUFFIXES)
    return not is_remote(file) or file.rstrip("/").lower().endswith(tuple(FORMATS))
