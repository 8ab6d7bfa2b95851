"""A setting that is a column's name, or else a Jinja expression."""

from typing import Any

from bulkgen.errors import JobError
from bulkgen.inputs.columns import Finder
from bulkgen.prompts.filters import is_missing
from bulkgen.prompts.render import Source
from bulkgen.prompts.templates import Template
from bulkgen.text import Json


class Expression:
    def __init__(self, key: str, text: str, source: Source) -> None:
        self.key, self.text, self._convert = key, text, source.convert
        self._column = Finder([text])
        self._is_a_column = False
        try:
            self._template: Template | None = source.compile(key, text, is_expression=True)
        except JobError:  # a name such as "Product ID"
            self._template = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.text, *(self._template.finder.names if self._template else ())

    @property
    def finder(self) -> Finder:
        """That of the columns which it needs."""
        return self._template.finder if self._template and not self._is_a_column else self._column

    def value(self, row: Json) -> Any:
        """A column's is as the input has it. Raises RowError."""
        if self.text in row:
            self._is_a_column = True
            return row[self.text]
        if self._template and not self._is_a_column:
            value = self._template.value(row)
            return None if is_missing(value) else value
        return row.get(self._column.columns(row).get(self.text, self.text))
