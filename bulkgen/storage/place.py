"""Where an input, an output or an export lives. The rest of bulkgen sees only local files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from bulkgen.errors import JobError, suggest
from bulkgen.storage import atomic, lock
from bulkgen.storage.background import WhileWaiting, keep_waiting
from bulkgen.storage.patterns import matches, may_match, split_glob


class Place(Protocol):
    def fetched(self, while_waiting: WhileWaiting = keep_waiting) -> AbstractContextManager[Path]:
        """A local path with the place's content. It does not exist if the place does not."""

    def replacing(self, while_waiting: WhileWaiting = keep_waiting) -> AbstractContextManager[Path]:
        """A local path to write, which replaces the place's content whole or not at all."""

    def held(self, term_s: float, while_waiting: WhileWaiting) -> AbstractContextManager[None]:
        """Keep other runs out. The arguments are for a lock that outlives its holder, and so has to expire."""

    def hold_has_lapsed(self) -> bool:
        """Whether another run could take over just now. Raises LockedError once one has."""

    def is_held(self) -> bool:
        """Whether any run holds the place."""

    def touch(self) -> None:
        """Mark the content as current, for whoever watches its age."""


class LocalPlace:
    def __init__(self, name: str) -> None:
        self._path, self._held = Path(name), False

    @contextmanager
    def fetched(self, while_waiting: WhileWaiting = keep_waiting) -> Iterator[Path]:
        yield self._path

    def replacing(self, while_waiting: WhileWaiting = keep_waiting) -> AbstractContextManager[Path]:
        return atomic.replacing(self._path, exclusive=self._held)

    @contextmanager
    def held(self, term_s: float, while_waiting: WhileWaiting) -> Iterator[None]:
        with lock.holding(self._path):
            self._held = True
            yield

    def hold_has_lapsed(self) -> bool:
        return False

    def is_held(self) -> bool:
        return lock.is_held(self._path)

    def touch(self) -> None:
        with suppress(PermissionError):  # it is another user's file
            self._path.touch()


def is_remote(name: str) -> bool:
    return "://" in name


def place_of(name: str) -> Place:
    if not is_remote(name):
        return LocalPlace(name)
    if not name.startswith("s3://"):
        raise JobError(f"{name} is neither a path nor an s3:// URL. Download the file first.")
    if find_spec("obstore") is None:
        raise JobError(f"{name} needs object storage. Install bulkgen with its s3 extra.")
    from bulkgen.storage.s3 import S3Place

    return S3Place(name)


def require_file(path: Path, what: str) -> None:
    if not path.is_file():
        beside = sorted(each.name for each in path.parent.iterdir()) if path.parent.is_dir() else []
        hint = suggest(path.name, beside)
        raise JobError(f"The {what} {path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def same_place(one: str, other: str) -> bool:
    if is_remote(one) or is_remote(other):
        return one.rstrip("/") == other.rstrip("/")
    first, second = Path(one), Path(other)
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def lies_in(name: str, folder: str) -> bool:
    if is_remote(name) or is_remote(folder):
        return name.startswith(folder.rstrip("/") + "/") or (
            name.count("/") == folder.count("/") and may_match(name, folder)
        )
    if glob := split_glob(Path(folder)):
        return matches(Path(name), *glob)
    return Path(folder).is_dir() and Path(name).resolve().is_relative_to(Path(folder).resolve())
