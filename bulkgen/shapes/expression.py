"""A setting that is a column's name, or else a Jinja expression."""

from typing import TYPE_CHECKING, Any

from bulkgen.errors import JobError
from bulkgen.inputs.columns import Finder
from bulkgen.prompts.render import Source
from bulkgen.text import Json

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template


class Expression:
    def __init__(self, key: str, text: str, source: Source) -> None:
        self.key, self.text = key, text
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
            return self._template.value_or_none(row)
        return row.get(self._column.columns(row).get(self.text, self.text))
