"""`row` in a template."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bulkgen.inputs.cells import printed
from bulkgen.inputs.columns import find_column
from bulkgen.text import Json, json_text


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
