"""Find a job's input, output and journal, and keep the files that commands write from clashing with them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.config.load import default_journal_path
from bulkgen.config.settings import FileConfig, JobConfig
from bulkgen.errors import JobError, command_name, option_name
from bulkgen.io.formats import FORMATS_BY_SUFFIX, PARQUET_SUFFIXES, detect_format
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import get_storage, is_inside, is_remote, is_same_location, require_file
from bulkgen.output.parquet import read_manifest
from bulkgen.records import Invocation, Manifest
from bulkgen.state.database import has_journal

# If a web page is given one of these names, the arguments were mixed up.
NON_PAGE_SUFFIXES = (".toml", ".py", ".journal", ".md", *FORMATS_BY_SUFFIX)
NON_PARQUET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json")


class JobFiles(NamedTuple):
    """The locations of a job's three files, and how the current command named the job."""

    input: str
    output: str
    journal: str
    invocation: Invocation

    @classmethod
    def from_config(cls, config: JobConfig) -> "JobFiles":
        return cls(config.files.input, config.files.output, config.files.journal, config.invocation)

    @property
    def has_journal_beside_output(self) -> bool:
        """Return whether the journal has its default name, in which case the output's lock covers it too."""
        return self.journal == f"{self.output}.journal"

    def validate_destination(self, file: str) -> None:
        """Raise JobError if writing this file would replace one of the job's files, or add to its input."""
        if Path(file).is_dir():
            raise JobError(f"{file} is a folder. Name a file.")
        if any(is_same_location(file, name) for name in (self.input, self.output, self.journal)):
            raise JobError(f"{file} is the job's own input, output or journal. Choose another name.")
        if _would_be_read_as_input(file, self.input):
            raise JobError(f"{file} lies in the input folder, and would be read as input. Choose another place.")


def locate_files(job: JobConfig | str, output_path: Path, manifest: Manifest | None) -> JobFiles:
    """Return the files of a job, given its config or its output. Raise JobError if it has never been run."""
    if isinstance(job, JobConfig):
        files = JobFiles.from_config(job)
    else:
        input_name = resolve_against_output(job, manifest.input if manifest else job)
        files = JobFiles(input_name, job, _find_journal(job, manifest), Invocation())
    if manifest or has_journal(Path(files.journal)):
        return files

    has_config = isinstance(job, JobConfig)
    if has_config and Path(files.input).is_file() and read_manifest(Path(files.input)):
        raise JobError(
            f"There is no output at {files.output}. "
            f"For the output {files.input} itself, add {option_name('output', files.input)}."
        )
    if has_config or is_remote(files.output):
        raise JobError(f"There is no output at {files.output} yet. Run the job first.")
    require_file(output_path, "output")
    raise JobError(f"{files.output} is neither a job file nor an output of bulkgen. Name one of those.")


def require_job_files(files: FileConfig) -> None:
    """Raise JobError if the job has neither a journal nor an output. This creates nothing, not even a lock."""
    if has_journal(Path(files.journal)):
        return
    with get_storage(files.output).fetch() as output_path:
        if not output_path.exists():
            raise never_run_error(files)


def never_run_error(files: FileConfig) -> JobError:
    """Return the error for a command that needs the job's input and an earlier run, when there has been no run."""
    problem = f"There is no output at {files.output} yet."
    if Path(files.input).is_file() and read_manifest(Path(files.input)):
        return JobError(f"{problem} {files.input} is itself an output: name the job file or the input that made it.")
    return JobError(f"{problem} Run the job first.")


def resolve_against_output(output: str, name: str) -> str:
    """Resolve a path from an output's manifest, which is relative to the output's folder."""
    if is_remote(name) or is_remote(output) or not is_rereadable(name):
        return name
    return str(Path(output).parent / name)


def validate_locations(files: FileConfig) -> None:
    """Raise JobError if the job's input, output and journal would get in each other's way."""
    if is_remote(files.journal):
        raise JobError("The journal must be a local file. Set journal to a path on this machine.")
    pairs = [(files.input, files.output), (files.journal, files.output), (files.journal, files.input)]
    if any(is_same_location(first, second) for first, second in pairs):
        raise JobError("The input, the output and the journal must be three different files. Set output.")
    glob_matches_journal = not Path(files.input).is_dir() and is_inside(files.journal, files.input)
    if is_inside(files.output, files.input) or glob_matches_journal:
        raise JobError("The output lies in the input folder, and would be read as input. Set output to another place.")
    if Path(files.output).suffix.lower() in NON_PARQUET_SUFFIXES:
        raise JobError(
            f"The output is always Parquet. Name it .parquet, and use `{command_name('export')}` for other formats."
        )


def validate_page_name(file: str) -> None:
    if file.rstrip("/").lower().endswith(NON_PAGE_SUFFIXES):
        raise JobError(f"{file} would be replaced by a web page. Give it a name that ends in .html.")


def _find_journal(output: str, manifest: Manifest | None) -> str:
    default = default_journal_path(output, Path())
    if manifest is None or Path(default).exists():
        return default
    return resolve_against_output(output, manifest.journal)


def _would_be_read_as_input(file: str, input_name: str) -> bool:
    if not is_inside(file, input_name):
        return False
    with suppress(JobError):
        if Path(input_name).is_dir() and detect_format(Path(input_name)).name == "parquet":
            return file.lower().endswith(PARQUET_SUFFIXES)
    return not is_remote(file) or file.rstrip("/").lower().endswith(tuple(FORMATS_BY_SUFFIX))
