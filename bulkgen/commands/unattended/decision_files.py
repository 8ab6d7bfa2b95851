"""Apply the files that editors have put into the folder of `[publish] decisions`, and move them to `applied`.

Applying a file twice is harmless, so a file is moved last, and only if it is still the one that was read.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from bulkgen.commands.apply import FolderPosition, validate_apply
from bulkgen.errors import JobError
from bulkgen.io.storage import file_digest
from bulkgen.output.review_reader import list_saved_lines
from bulkgen.results import DECISION_KINDS, ApplyResult, DecisionFile
from bulkgen.runtime import Observer, StoppedEarlyError
from bulkgen.state.journal import Journal
from bulkgen.text import format_count, shorten

APPLIED_FOLDER = "applied"
# These are hidden files, the lock files of spreadsheets, and the files that Windows hides by an attribute.
IGNORED_PREFIXES = (".", "~$")
IGNORED_NAMES = ("thumbs.db", "desktop.ini")
MAX_LISTED_LINES = 5
MAX_REMEMBERED_FILES = 20


def apply_folder(
    folder: Path, apply: Callable[[str, FolderPosition], ApplyResult], journal: Journal, observer: Observer
) -> list[DecisionFile]:
    """Apply each file in the folder, and say what has become of it. `journal` remembers the files that were moved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _take_back_changed_files(folder, journal)
        paths = _list_newest_first(folder)
    except OSError as error:
        problem = f"The folder cannot be read: {error.strerror or error}."
        observer.alert(f"{folder}: {problem}")
        return [DecisionFile(file=str(folder), problem=problem)]

    position = FolderPosition("", {})
    results: list[tuple[Path, str | None, ApplyResult | Exception]] = []
    try:
        for path in paths:
            digest = file_digest(path)
            try:
                validate_apply(str(path))
                results.append((path, digest, apply(str(path), position._replace(file_digest=digest or ""))))
            except (JobError, OSError) as error:
                results.append((path, digest, error))
    except StoppedEarlyError:
        # The run records the signal. Every file stays, so that the newest decision wins the next time too.
        return []
    # The oldest is moved first, so that a kill cannot leave it to be applied without the files that overrule it.
    return [_finish_file(path, digest, result, journal, observer) for path, digest, result in reversed(results)]


def _list_newest_first(folder: Path) -> list[Path]:
    """List the files by their times, except that a save of the page always comes before the saves that it replaces."""
    times = {}
    for path in folder.iterdir():
        if not (path.name.startswith(IGNORED_PREFIXES) or path.name.lower() in IGNORED_NAMES) and path.is_file():
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
    saved_lines = {path: list_saved_lines(path) for path in times}

    def rank(path: Path) -> tuple[int, int, int, str]:
        replaced_ids = {line_id for saves in saved_lines[path] for line_id in saves[:-1]}
        replaced = [other for other in times if any(saves[-1] in replaced_ids for saves in saved_lines[other])]
        return max(times[other] for other in (path, *replaced)), len(replaced), times[path], path.name

    return sorted(times, key=rank, reverse=True)


def _finish_file(
    path: Path, digest: str | None, result: ApplyResult | Exception, journal: Journal, observer: Observer
) -> DecisionFile:
    """Move a file if nothing in it is left to apply, and warn of the lines that were not applied."""
    if isinstance(result, Exception):
        observer.alert(f"{path} was not applied, and stays where it is. {result}")
        return DecisionFile(file=str(path), problem=str(result))

    moved_to = None
    problem = None
    if digest is None or file_digest(path) != digest:
        observer.warn(f"{path} changed while it was being applied, so the next run applies it again.")
    elif result.invalid:
        problem = f"It has {format_count(result.invalid, 'invalid line')}. {_describe_lines(result, 'invalid')}"
    else:
        try:
            moved_to = str(_move_to_applied(path, digest, journal))
        except OSError as error:
            problem = f"It is applied, but cannot be moved: {error.strerror or error}."
    if problem:
        observer.alert(f"{path} stays where it is. {problem}")
    if result.outdated:
        observer.alert(
            f"{path} has {format_count(result.outdated, 'outdated line')}. {_describe_lines(result, 'outdated')}"
        )
    kinds = {kind: getattr(result, kind) for kind in DECISION_KINDS}
    return DecisionFile(file=str(path), moved_to=moved_to, problem=problem, problems=result.problems, **kinds)


def _describe_lines(result: ApplyResult, kind: str) -> str:
    problems = [problem for problem in result.problems if problem.kind == kind][:MAX_LISTED_LINES]
    return " ".join(
        f"Line {problem.line}, row {shorten(problem.id, 60)}: {shorten(problem.reason, 400)}" for problem in problems
    )


def _move_to_applied(path: Path, digest: str, journal: Journal) -> Path:
    applied = path.parent / APPLIED_FOLDER
    applied.mkdir(exist_ok=True)
    destination = _find_free_name(applied / path.name)
    with journal.update_state() as job_state:
        earlier = [item for item in job_state.applied_files.items() if item[0] != destination.name]
        job_state.applied_files = dict([*earlier, (destination.name, digest)][-MAX_REMEMBERED_FILES:])
    return path.rename(destination)


def _take_back_changed_files(folder: Path, journal: Journal) -> None:
    """Move back each file that has changed since it was applied. A copy that had stalled goes on in the moved file."""
    for name, digest in journal.state().applied_files.items():
        path = folder / APPLIED_FOLDER / name
        if file_digest(path) not in (digest, None):
            path.rename(_find_free_name(folder / name))


def _find_free_name(path: Path) -> Path:
    """Return the path, with a number added to its name if that is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    free = (other for other in numbered if not other.exists())
    return next(free) if path.exists() else path
