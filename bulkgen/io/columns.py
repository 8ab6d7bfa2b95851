"""Lookup of columns by the names that people type, so that `pot_size` finds the column "Pot size"."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from bulkgen.errors import JobError
from bulkgen.io.cells import format_value
from bulkgen.records import STATE_COLUMN, Json
from bulkgen.text import to_json_text

# This bounds the cache of a `ColumnFinder` when every row of the input has different keys.
MAX_CACHED_KEY_SETS = 1024


def normalize_name(name: str) -> str:
    """Return the name in lower case, without spaces, underscores or hyphens."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return the column with exactly this name, or else the one whose normalized name matches.

    Return None if no column matches, and raise JobError if several do.
    """
    if name in columns:
        return name
    normalized = normalize_name(name)
    matches = [column for column in columns if normalize_name(column) == normalized]
    if len(matches) > 1:
        raise JobError(f'"{name}" could be the column "{matches[0]}" or "{matches[1]}". Write the exact name.')
    return matches[0] if matches else None


def make_unique_names(names: Iterable[str], taken: Iterable[str], prefix: str) -> dict[str, str]:
    """Map each name to one that is not taken.

    A name that is not taken maps to itself. Any other gets `prefix`, as many times as it takes to be unique.
    """
    names = list(names)
    taken = set(taken)
    used = taken | set(names)
    new_names = {}
    for name in names:
        new_name = name
        while name in taken and new_name in used:
            new_name = prefix + new_name
        new_names[name] = new_name
        used.add(new_name)
    return new_names


class ColumnFinder:
    """Looks up a set of names in rows whose keys may differ, and records which names it has found in any row."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self.found_names: set[str] = set()
        self._optional: set[str] = set()
        self._cache: dict[tuple[str, ...], dict[str, str]] = {}

    def add(self, names: Iterable[str], optional: Iterable[str]) -> None:
        """Look up these names too. Those that are new and in `optional` are never reported as missing."""
        self._optional |= set(optional) - set(self.names)
        self.names = tuple(dict.fromkeys([*self.names, *names]))
        self._cache.clear()

    def resolve(self, row: Json) -> dict[str, str]:
        """Map each name to its column in this row, leaving out the names that the row lacks."""
        keys = tuple(row)
        columns = self._cache.get(keys)
        if columns is None:
            if len(self._cache) >= MAX_CACHED_KEY_SETS:
                self._cache.clear()
            columns = {name: column for name in self.names if (column := find_column(name, row)) is not None}
            self._cache[keys] = columns
            self.found_names.update(columns)
        return columns

    @property
    def missing_names(self) -> list[str]:
        """Return the required names that no row so far has had."""
        return [name for name in self.names if name not in self.found_names | self._optional]


class RowWithState(dict[str, Any]):
    """A row whose private column a `RowView` lists. See `plan/earlier_rows.py`."""


class RowView(Mapping[str, Any]):
    """The `row` variable of a template, which reaches any column, as in `row["Pot size (L)"]`.

    It converts a value only when the template asks for it. It does not list an output's private column, which can
    change while the row's text stays the same.
    """

    def __init__(self, row: Json, convert: Callable[[Any], Any]) -> None:
        self._row = row
        self._convert = convert

    def __getitem__(self, name: str) -> Any:
        column = find_column(name, self._row)
        return self._convert(None if column is None else self._row[column])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_column(name, self._row) is not None

    def __iter__(self) -> Iterator[str]:
        if STATE_COLUMN in self._row and type(self._row) is not RowWithState:
            return (name for name in self._row if name != STATE_COLUMN)
        return iter(self._row)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        return to_json_text({name: format_value(self._row[name]) for name in self})
