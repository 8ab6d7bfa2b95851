"""Where an input, an output or an export lives. The rest of bulkgen sees only local files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from bulkgen.core.errors import JobError
from bulkgen.store import atomic, lock


class Place(Protocol):
    def fetched(self) -> AbstractContextManager[Path]:
        """A local path with the place's content. It does not exist if the place does not."""

    def replacing(self) -> AbstractContextManager[Path]:
        """A local path to write, which replaces the place's content whole or not at all."""

    def held(self) -> AbstractContextManager[None]:
        """Keep other runs out."""

    def touch(self) -> None:
        """Mark the content as current, for whoever watches its age."""


class LocalPlace:
    def __init__(self, name: str) -> None:
        self._path, self._held = Path(name), False

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        yield self._path

    def replacing(self) -> AbstractContextManager[Path]:
        return atomic.replacing(self._path, exclusive=self._held)

    @contextmanager
    def held(self) -> Iterator[None]:
        with lock.holding(self._path):
            self._held = True
            yield

    def touch(self) -> None:
        with suppress(PermissionError):  # it is another user's file
            self._path.touch()


def is_remote(name: str) -> bool:
    return "://" in name


def place_of(name: str) -> Place:
    if is_remote(name):
        raise JobError(f"{name} is not a local path.")
    return LocalPlace(name)
