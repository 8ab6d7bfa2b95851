"""Find a job's input, output and journal, and keep the files that commands write from clashing with them."""

import glob
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.config.job_files import list_job_files, require_variables_to_plan
from bulkgen.config.settings import FileConfig, JobConfig
from bulkgen.config.variables import Unexpanded
from bulkgen.errors import BulkgenError, JobError, command_name, option_name
from bulkgen.io.formats import FORMATS_BY_SUFFIX, PARQUET_SUFFIXES, detect_format
from bulkgen.io.storage import get_storage, is_inside, is_remote, is_same_location, require_file
from bulkgen.output.checksum import TRAILER_BYTES
from bulkgen.output.locations import find_journal, resolve_against_output
from bulkgen.output.parquet import JOINED_COLUMNS, looks_like_output, read_joined_manifest, read_manifest
from bulkgen.records import Invocation, Manifest
from bulkgen.state.database import has_journal, open_to_read
from bulkgen.state.journal_copy import peek_at_copy

# If a web page is given one of these names, the arguments were mixed up.
NON_PAGE_SUFFIXES = (".toml", ".py", ".journal", ".md", *FORMATS_BY_SUFFIX)
PAGE_SUFFIXES = (".html", ".htm")
# Every page of bulkgen has these lines near its start. See layout.html.
PAGE_SIGNATURE = b"""script-src 'unsafe-inline'">\n<link rel="icon" href="data:,">\n<title>"""
PAGE_HEAD_BYTES = 1024
# The last bytes of a file that is not Parquet can give any length for its footer.
MAX_JOINED_FOOTER_BYTES = 64 << 20
FIRST_FORMAT_WITH_STEPS = 3
NON_PARQUET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json")


class JobFiles(NamedTuple):
    """The locations of a job's three files, and how the current command named the job."""

    input: str
    output: str
    journal: str
    invocation: Invocation
    # The job also reads these files and folders, such as its tables and included files.
    others: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: JobConfig, included: Iterable[str] = ()) -> "JobFiles":
        """`included` has the names of the files that the job's templates include."""
        others = tuple(list_job_files(config, included))
        return cls(config.files.input, config.files.output, config.files.journal, config.invocation, others)

    @property
    def has_journal_beside_output(self) -> bool:
        """Return whether the journal has its default name, in which case the output's lock covers it too."""
        return self.journal == f"{self.output}.journal"

    def validate_destination(self, file: str, *, may_replace_sheet: bool = False) -> None:
        """Raise JobError if writing this file would replace one of the job's files, any output or a review sheet."""
        if Path(file).is_dir():
            raise JobError(f"{file} is a folder. Name a file.")
        if any(is_same_location(file, name) for name in (self.input, self.output, self.journal)):
            raise JobError(f"{file} is the job's own input, output or journal. Choose another name.")
        if _would_be_read_as_input(file, self.input):
            raise JobError(f"{file} lies in the input folder, and would be read as input. Choose another place.")
        if any(is_same_location(file, name) or _would_be_read_as_input(file, name) for name in self.others):
            raise JobError(f"{file} is read by the job, so it was not overwritten. Choose another name.")
        with get_storage(file).fetch() as path:
            if not path.is_file():
                return
            if read_manifest(path) or read_joined_manifest(path):
                raise JobError(f"{file} is the output of another job, so it was not overwritten. Choose another name.")

            from bulkgen.output.review_reader import is_review_sheet  # A plain run needs none of the review modules.

            if not may_replace_sheet and is_review_sheet(path):
                raise JobError(f"{file} is a review sheet, which may hold an editor's work. Choose another name.")


def locate_files(job: JobConfig | str, output_path: Path, manifest: Manifest | None) -> JobFiles:
    """Return the files of a job, given its config or its output. Raise JobError if it has never been run."""
    if isinstance(job, JobConfig):
        template = manifest.last_request_template if manifest else None
        files = JobFiles.from_config(job, template.files if template else ())
        if manifest and isinstance(files.input, Unexpanded):
            files = files._replace(input=resolve_against_output(files.output, manifest.input))
    else:
        input_name = resolve_against_output(job, manifest.input if manifest else job)
        files = JobFiles(input_name, job, find_journal(job, manifest), Invocation())
    if manifest:
        # The command may name only the output, or another input than the last run had.
        last_read = (
            resolve_against_output(files.output, name) for name in (manifest.input, *manifest.last_run.files_read)
        )
        return files._replace(others=(*files.others, *last_read))
    reject_joined_output(files.output, output_path)
    if has_history(files):
        return files

    has_config = isinstance(job, JobConfig)
    if has_config and Path(files.input).is_file() and read_joined_manifest(Path(files.input)):
        raise never_run_error(files)
    if has_config and Path(files.input).is_file() and read_manifest(Path(files.input)):
        raise JobError(
            f"There is no output at {files.output}. If {files.input} is the output that you mean, add "
            f"{option_name('output', files.input)}."
        )
    if has_config or is_remote(files.output):
        raise JobError(f"There is no output at {files.output} yet. Run the job first.")
    require_file(output_path, "output")
    raise JobError(f"{files.output} is neither a job file nor an output of bulkgen. Name one of those.")


def find_step_outputs(output: str) -> dict[str, str]:
    """Return the location of each step's output, in order. There are none unless `output` is a joined output."""
    if not (is_remote(output) or Path(output).exists()):
        return _find_step_outputs_in_journals(output)
    storage = get_storage(output)
    # Only the footer is read, so that the remote output of a single job is not downloaded twice.
    footer_length = int.from_bytes(storage.read_end(TRAILER_BYTES)[:4], "little")
    if not 0 < footer_length < MAX_JOINED_FOOTER_BYTES:
        return {}
    manifest = read_joined_manifest(storage.read_end(footer_length + TRAILER_BYTES))
    return {step.name: resolve_against_output(output, step.output) for step in manifest.steps} if manifest else {}


def find_joined_output(output: str) -> tuple[str, str] | None:
    """Return the joined output and the name of the step, if this is the local output of a job's step."""
    manifest = None if is_remote(output) else read_manifest(Path(output))
    if manifest is None or manifest.format < FIRST_FORMAT_WITH_STEPS:
        return None
    journal_path = Path(find_journal(output, manifest))
    if not has_journal(journal_path):
        return None
    with suppress(BulkgenError), open_to_read(journal_path, lambda _: None) as journal:
        if relative := journal.state().joined_output:
            joined = resolve_against_output(output, relative)
            # The step may have been removed from that job since.
            steps = find_step_outputs(joined).items()
            return next(((joined, name) for name, step in steps if is_same_location(step, output)), None)
    return None


def reject_joined_output(output: str, path: Path) -> None:
    """Raise JobError if a job without steps has a joined output as its own. `path` is the local copy."""
    if manifest := read_joined_manifest(path):
        example = resolve_against_output(output, manifest.steps[0].output)
        raise JobError(
            f"{output} is the joined output of a job with steps, so it was not overwritten. Set another output. To "
            f"continue with one of those steps alone, set that step's output, such as {example}."
        )


def require_replaceable_by_joined(output: str, path: Path) -> None:
    """Raise JobError if a joined output would replace a file that cannot be made again. `path` is its local copy."""
    if not path.exists() or read_joined_manifest(path):
        return
    if read_manifest(path):
        raise JobError(
            f"{output} is the output of a single job, and the joined output would replace its answers. To keep them, "
            "give that file to a step as its output, and set another output for the whole job."
        )
    # A joined output that was changed or damaged is kept as a copy. With a journal, it may be a single job's output.
    if not looks_like_output(path, JOINED_COLUMNS.names) or has_journal(Path(find_journal(output, None))):
        raise JobError(
            f"{output} exists, and is not a joined output of a job with steps, so it was not overwritten. Move it, or "
            "set output to another file."
        )


def has_history(files: FileConfig | JobFiles) -> bool:
    """Return whether the job has a journal, or a copy of one beside its output."""
    return has_journal(Path(files.journal)) or peek_at_copy(files.output) is not None


def has_job_files(files: FileConfig) -> bool:
    """Return whether the job has a journal or an output. This creates nothing, not even a lock."""
    if has_history(files):
        return True
    with get_storage(files.output).fetch() as output_path:
        return output_path.exists()


def require_job_files(files: FileConfig) -> None:
    """Raise JobError if the job has neither a journal nor an output."""
    if not has_job_files(files):
        raise never_run_error(files)


def never_run_error(files: FileConfig | JobFiles) -> JobError:
    """Return the error for a command that needs the job's input and an earlier run, when there has been no run."""
    problem = f"There is no output at {files.output} yet."
    input_path = Path(files.input)
    if input_path.is_file() and (read_manifest(input_path) or read_joined_manifest(input_path)):
        return JobError(f"{problem} {files.input} is itself an output: name the job file or the input that made it.")
    return JobError(f"{problem} Run the job first.")


def validate_locations(config: JobConfig) -> None:
    """Raise JobError if the job's files would get in each other's way, or if a variable is missing."""
    require_variables_to_plan(config)
    files = config.files
    for name in list_job_files(config):
        if is_same_location(name, files.output) or is_same_location(name, files.journal):
            raise JobError(
                f"{name} is read by the job, so it cannot be its output or its journal. Set output or journal to "
                "another file."
            )
    if is_remote(files.journal):
        raise JobError("The journal must be a local file. Set journal to a path on this machine.")
    pairs = [(files.input, files.output), (files.journal, files.output), (files.journal, files.input)]
    if any(is_same_location(first, second) for first, second in pairs):
        raise JobError(
            "The input, the output and the journal must be three different files. Set output or journal to another "
            "file."
        )
    glob_matches_journal = not Path(files.input).is_dir() and is_inside(files.journal, files.input)
    if is_inside(files.output, files.input) or glob_matches_journal:
        raise JobError("The output lies in the input folder, and would be read as input. Set output to another place.")
    if Path(files.output).suffix.lower() in NON_PARQUET_SUFFIXES:
        raise JobError(
            f"The output is always Parquet. Name it .parquet, and use `{command_name('export')}` for other formats."
        )


def validate_page_name(file: str, *, is_default: bool) -> None:
    """Raise JobError if a page would replace another kind of file, or, under its default name, someone else's page."""
    name = file.rstrip("/").lower()
    wrong_name = JobError(f"{file} would be replaced by a web page. Give it a name that ends in .html.")
    if name.endswith(NON_PAGE_SUFFIXES):
        raise wrong_name
    if name.endswith(PAGE_SUFFIXES) and not is_default:
        return
    with get_storage(file).fetch() as path:
        if not path.is_file() or not path.stat().st_size or _is_replaceable_page(path):
            return
    if is_default:
        raise JobError(f"{file} exists, and is not the page that this command writes. Move it, or name another file.")
    raise wrong_name


def _find_step_outputs_in_journals(output: str) -> dict[str, str]:
    """Find the steps of a joined output that the first run has yet to write, or that has been deleted."""
    path = Path(output)
    if has_journal(Path(find_journal(output, None))):
        return {}
    latest: dict[str, str] = {}
    latest_run = 0
    for journal_path in path.parent.glob(f"{glob.escape(path.stem)}.*.journal"):
        with suppress(BulkgenError), open_to_read(journal_path, lambda _: None) as journal:
            job_state = journal.state()
            # The journal of a step that has been removed names the steps as they once were.
            if job_state.joined_output == path.name and journal.next_run_number() > latest_run:
                latest = job_state.step_outputs
                latest_run = journal.next_run_number()
    return {name: resolve_against_output(output, step_output) for name, step_output in latest.items()}


def _is_replaceable_page(path: Path) -> bool:
    """Return whether a file is a report or a comparison that any version of bulkgen wrote."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(PAGE_HEAD_BYTES).replace(b"\r", b"")
        return PAGE_SIGNATURE in head and b"<title>Review: " not in head
    return False


def _would_be_read_as_input(file: str, input_name: str) -> bool:
    if not is_inside(file, input_name):
        return False
    with suppress(JobError):
        if Path(input_name).is_dir() and detect_format(Path(input_name)).name == "parquet":
            return file.lower().endswith(PARQUET_SUFFIXES)
    return not is_remote(file) or file.rstrip("/").lower().endswith(tuple(FORMATS_BY_SUFFIX))
