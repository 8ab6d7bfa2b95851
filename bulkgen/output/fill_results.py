"""Reads the results of an output for `fill`, and turns those of a job without steps into answers."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bulkgen.io.arrow import python_rows
from bulkgen.output.chain import Chain, hash_text
from bulkgen.output.fill import AnswerSource, FillAnswer, FillTemplates
from bulkgen.output.parquet import read_tables
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.prompts.render import RenderContext
from bulkgen.records import DUPLICATE, STATE_COLUMN, Json, Shape, decode_row_state
from bulkgen.validation.schema import Schema


class PublishedRow(NamedTuple):
    """What `fill` uses of one row of an output."""

    id: str
    content: str | None
    source: AnswerSource
    each_values: Json
    # This mirrors the field of `RowState`.
    replaced_texts: list[str]

    @property
    def text_hash(self) -> str:
        return hash_text(self.content, None)

    @property
    def usable_hashes(self) -> list[str]:
        """The hashes of the row's texts that have not been withdrawn, and the blank one that stands for any text."""
        return [] if self.content is None else ["", self.text_hash, *self.replaced_texts]


class ResultReader:
    """Reads the first output of a chain. `shape` says how its rows come from those of the file that is filled."""

    def __init__(self, chain: Chain, shape: Shape, schema: Schema | None, prompt_columns: list[str] | None) -> None:
        self.chain = chain
        self.output = chain.outputs[0]
        self.shape = shape
        self.schema = schema
        self._prompt_columns = prompt_columns
        # Several rows had each of these base ids in the last run.
        self.repeated_ids: set[str] = set()
        # This counts the texts that were made from what an earlier job has withdrawn.
        self.withdrawn_rows = 0

    def read(self) -> Iterator[PublishedRow]:
        manifest = self.output.manifest
        each_columns = {name: manifest.input_columns[name] for name in self.shape.each}
        columns = ["id", "content", "error_code", "stale", STATE_COLUMN, *each_columns.values()]
        has_review = "review" in manifest.optional_columns
        if has_review:
            columns.append("review")
        for table in read_tables(self.output.path, columns):
            for values in python_rows(table):
                row = dict(zip(columns, values, strict=True))
                if row["error_code"] == DUPLICATE:
                    self.repeated_ids.add(row["id"].rsplit("/", len(each_columns))[0])
                    continue
                state = decode_row_state(row[STATE_COLUMN])
                is_edited = has_review and row["review"] == "edited"
                source = AnswerSource(state.content_hash or state.hash, row["stale"], is_edited, self._prompt_columns)
                if row["content"] is not None and self.chain.is_withdrawn(state):
                    row["content"] = None
                    self.withdrawn_rows += 1
                each_values = {name: row[column] for name, column in each_columns.items()}
                yield PublishedRow(row["id"], row["content"], source, each_values, state.replaced_texts)


class JobAnswers:
    """The answers of a job without steps. Each row of its output is one answer for all the templates."""

    def __init__(self, fill: Mapping[str, str], context: RenderContext, reader: ResultReader) -> None:
        self._reader = reader
        self._schema = reader.schema
        self._field_names = list(build_schema_columns(reader.schema.document)) if reader.schema else []
        self.readers = [reader]
        self.templates = FillTemplates(fill, context, ["content", *self._field_names], reader.shape.each)

    def read(self) -> Iterator[tuple[str, FillAnswer]]:
        """Yield each answer with its base id."""
        indexes = range(len(self.templates.cells))
        for result in self._reader.read():
            each_values = result.each_values
            if each_values and all(value is None for value in each_values.values()):
                continue  # The list that `each` runs over was empty for this row.
            answer = FillAnswer(
                row_id=result.id,
                key=result.id,
                headings=self.templates.render_headings(result.id, each_values, indexes),
                content=result.content,
                source=result.source,
                variables=self._build_variables(result.content, each_values),
                is_withdrawn=result.content is None,
                step_texts={"": (result.id, result.text_hash)},
                usable_hashes=result.usable_hashes,
            )
            yield result.id.rsplit("/", len(each_values))[0], answer

    def _build_variables(self, content: str | None, each_values: Json) -> Json | None:
        if content is None:
            return None
        fields = self._schema.parse_fields(content) if content and self._schema and self._field_names else {}
        if fields is None:
            return None
        return {"content": content} | dict.fromkeys(self._field_names) | fields | each_values
