"""Reads the texts that a step has published, in the forms that the later steps of its job use.

`output/chain.py` explains what a source is. A later step's row has one for each earlier step that it needs.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from bulkgen.io.arrow import python_rows
from bulkgen.output.chain import hash_source, hash_text
from bulkgen.output.parquet import read_tables
from bulkgen.output.schema_columns import SCALAR_COLUMNS, build_answer_column
from bulkgen.records import NO_SOURCE, STATE_COLUMN, Manifest, decode_row_state, digest
from bulkgen.validation.schema import Schema

# These are the parts that null items of `[each]` lists have added to the end of an id.
NULL_ID_PARTS = re.compile(rf"(/{digest(None)[:10]}(~\d+)?)+$")


class StepText(Struct, array_like=True, gc=False):
    """A step's text for one row. If the step has a schema, the text is JSON."""

    text: str
    # The result of `hash_text`, which is computed from `text` unless it is given.
    text_hash: str = ""
    # The hashes of the row's older texts that were not withdrawn.
    replaced_hashes: list[str] = []
    # Whether the step skips the row now, and has only kept its text.
    is_skipped: bool = False
    # Whether this is a placeholder for a text that does not exist yet. A row that sees one is never sent.
    is_estimate: bool = False

    def __post_init__(self) -> None:
        self.text_hash = self.text_hash or hash_text(self.text, None)


# These keep a text, or the lack of one, in a temporary table.
encode_step_text = msgspec.msgpack.Encoder().encode
decode_step_text = msgspec.msgpack.Decoder(StepText | None).decode


class StepColumn:
    """Turns a step's texts into the value that a template sees, and the cell that a later step's output holds."""

    def __init__(self, schema: Schema | None) -> None:
        self._schema = schema
        self.has_schema = schema is not None
        self._column = build_answer_column(schema.document) if schema else SCALAR_COLUMNS["string"]
        self.type = self._column.type

    def value(self, text: str) -> Any:
        """Return the text or its JSON value. A text from before the step had a schema may have none."""
        if self._schema is None:
            return text
        return _with_declared_fields(self._schema.parse_answer(text).value, self.type)

    def cell(self, text: str) -> Any:
        return self.to_cell(self.value(text))

    def to_cell(self, value: Any) -> Any:
        return self._column.convert(value)


def read_step_texts(path: Path, manifest: Manifest) -> Iterator[tuple[str, StepText | None]]:
    """Yield the id of every row of a step's output, with the text that later steps may use, if it has one."""
    template = manifest.last_request_template
    schema = Schema(template.schema) if template and template.schema else None
    for table in read_tables(path, ["id", "status", "stale", "content", "tool_calls", STATE_COLUMN]):
        for row_id, status, is_stale, content, tool_calls, encoded_state in python_rows(table):
            # A stale text may be from before the step had its schema, and then it has no fields to print.
            lacks_fields = schema and is_stale and content and schema.parse_answer(content).value is None
            if lacks_fields or not (content or tool_calls):
                yield row_id, None
                continue
            replaced_hashes = decode_row_state(encoded_state).replaced_texts
            text_hash = hash_text(content, tool_calls)
            yield row_id, StepText(content or tool_calls, text_hash, replaced_hashes, status == "skipped")


def join_sources(texts: Iterable[tuple[str, StepText | None]]) -> tuple[str, str]:
    """Return the `source` and the `replaced_sources` of a row that needs these texts.

    Each text comes with the id of its own row, which is "" if the input has no ids.
    """
    sources = []
    replaced = []
    for row_id, text in texts:
        if text is None:
            return NO_SOURCE, ""
        sources.append(hash_source(row_id, text.text_hash))
        replaced += [hash_source(row_id, text_hash) for text_hash in text.replaced_hashes]
    return " ".join(sources), " ".join(replaced)


def earlier_id(row_id: str, dimension_values: Sequence[Any], suffix_count: int) -> str:
    """Return the id that a row has in an earlier step, whose ids have `suffix_count` values of `[each]` and `samples`.

    `dimension_values` are the row's cells in the columns that `shape.each` names. They end in nulls if the row could
    not be expanded, and its id then has fewer values.
    """
    count = len(dimension_values)
    while count and dimension_values[count - 1] is None:
        count -= 1
    if count < len(dimension_values) and (null_parts := NULL_ID_PARTS.search(row_id)):
        count += null_parts[0].count("/")
    return row_id.rsplit("/", max(0, count - suffix_count))[0]


def _with_declared_fields(value: Any, arrow_type: Any) -> Any:
    """Give each object all the fields of its schema, in that order, so that a prompt does not depend on the model's."""
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        declared = {field.name: _with_declared_fields(value.get(field.name), field.type) for field in arrow_type}
        return declared | {name: item for name, item in value.items() if name not in declared}
    if isinstance(value, list) and pa.types.is_list(arrow_type):
        return [_with_declared_fields(item, arrow_type.value_type) for item in value]
    return value
