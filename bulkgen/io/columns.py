"""Finds a column by the name that a person would type for it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from bulkgen.errors import JobError
from bulkgen.io.cells import printed
from bulkgen.records import Json
from bulkgen.text import json_text

# Bounds Finder's cache, for an input whose rows all have different keys.
MAX_KEY_SETS = 1024


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The exact name, else its one match ignoring case, spaces, `_` and `-`."""
    if name in columns:
        return name
    wanted = normalize_name(name)
    matches = [column for column in columns if normalize_name(column) == wanted]
    if len(matches) > 1:
        raise JobError(f'"{name}" could be the column "{matches[0]}" or "{matches[1]}". Write the exact name.')
    return matches[0] if matches else None


class ColumnFinder:
    """Finds a fixed set of names in rows whose keys may differ, and remembers which it ever found."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self.found: set[str] = set()
        self._optional: set[str] = set()
        self._by_keys: dict[tuple[str, ...], dict[str, str]] = {}

    def add(self, names: Iterable[str], optional: Iterable[str]) -> None:
        """The optional ones are never `missing`."""
        self._optional |= set(optional) - set(self.names)
        self.names = tuple(dict.fromkeys([*self.names, *names]))
        self._by_keys.clear()

    def columns(self, row: Json) -> dict[str, str]:
        """Name to column, for the names that this row has."""
        columns = self._by_keys.get(keys := tuple(row))
        if columns is None:
            if len(self._by_keys) >= MAX_KEY_SETS:
                self._by_keys.clear()
            columns = {name: column for name in self.names if (column := find_column(name, row)) is not None}
            self._by_keys[keys] = columns
            self.found.update(columns)
        return columns

    @property
    def missing(self) -> list[str]:
        return [name for name in self.names if name not in self.found | self._optional]


def free_names(names: Iterable[str], taken: Iterable[str], prefix: str) -> dict[str, str]:
    """A name for each that clashes with nothing. Names that were free keep theirs."""
    names, taken = list(names), set(taken)
    used, chosen = taken | set(names), {}
    for name in names:
        chosen[name] = name
        while name in taken and chosen[name] in used:
            chosen[name] = prefix + chosen[name]
        used.add(chosen[name])
    return chosen


# `row` in a template.


class RowView(Mapping[str, Any]):
    """Finds any column, as in `row["Pot size (L)"]`, and converts only those that are asked for."""

    def __init__(self, row: Json, convert: Callable[[Any], Any]) -> None:
        self._row, self._convert = row, convert

    def __getitem__(self, name: str) -> Any:
        column = find_column(name, self._row)
        return self._convert(None if column is None else self._row[column])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_column(name, self._row) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __str__(self) -> str:
        return json_text({name: printed(value) for name, value in self._row.items()})
