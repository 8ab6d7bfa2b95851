"""Finds the texts that the earlier steps of a job have published for the rows of a later step."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from bulkgen.cancellation import CancelCheck
from bulkgen.config.settings import ReadConfig, StepConfig
from bulkgen.io.arrow import is_text_type, python_rows
from bulkgen.io.cells import format_value
from bulkgen.io.column_store import mixed_cell_text
from bulkgen.io.storage import get_storage
from bulkgen.output.chain import hash_source, is_output_table
from bulkgen.output.parquet import OUTPUT_COLUMNS, read_manifest, read_schema, read_tables
from bulkgen.output.step_texts import StepText, decode_step_text, encode_step_text, read_step_texts
from bulkgen.output.withdrawals import has_misread_answers
from bulkgen.records import NO_SOURCE, Json, LastRun, Manifest, Shape, digest
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import KeyedRecords, SourceSet


class EarlierResults:
    """The outputs of a job's earlier steps. `paths` has a local path for each by name, which need not exist.

    A subclass can give the later step other texts than the published ones, by overriding `replace`.
    """

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = paths

    def replace(self, step: str, row_id: str, published: StepText | None) -> StepText | None:
        """Return the text to use for the row that has this id in an earlier step, under the current input."""
        return published

    def manifest(self, step: str) -> Manifest | None:
        """Return the manifest of a step's output, or None if the step has no output whose texts can be used."""
        path = self.paths[step]
        manifest = read_manifest(path) if path.is_file() else None
        return None if manifest is None or has_misread_answers(path, manifest) else manifest

    def version(self, step: str) -> str:
        manifest = self.manifest(step)
        return manifest.version if manifest else ""


@contextmanager
def fetch_earlier_results(step: StepConfig, check_cancelled: CancelCheck) -> Iterator[EarlierResults]:
    """Fetch the outputs of the steps before this one."""
    with ExitStack() as stack:
        yield EarlierResults(
            {
                earlier.name: stack.enter_context(get_storage(earlier.output).fetch(check_cancelled))
                for earlier in step.earlier
            }
        )


class TextFinder:
    """Finds one earlier step's text for each row, during one pass over the input.

    Without ids, a row's number is valid only for the input that the step last saw. A row is therefore known by the
    cells that its request was made from, and equal rows are matched in order, as the step itself matches them.
    """

    def __init__(self, path: Path, manifest: Manifest, reading: ReadConfig, scratch: Journal) -> None:
        self._path = path
        self._manifest = manifest
        self._scratch = scratch
        self._matches_cells = not can_match_ids(manifest, reading)
        # This maps each cell that identifies a row to its column in the output.
        self._columns: dict[str, str] = {}
        self._text_columns: set[str] = set()
        self._records: KeyedRecords | None = None

    def find(self, row_id: str, cells: Json) -> StepText | None:
        """Return the row's text. `row_id` is "" if it has no id. Call this once for each row, in order."""
        if self._records is None:
            self._records = KeyedRecords(self._scratch, self._list_records(cells))
        if self._matches_cells:
            record = self._records.find(self._hash_cells([cells.get(name) for name in self._columns]), remove=True)
        else:
            record = self._records.find(row_id)
        text: StepText | None = decode_step_text(record) if record else None
        return text

    def _list_records(self, first_cells: Json) -> Iterator[tuple[str, bytes]]:
        texts = read_step_texts(self._path, self._manifest)
        if not self._matches_cells:
            return ((row_id, encode_step_text(text)) for row_id, text in texts if text)
        schema = read_schema(self._path)
        self._columns = _select_key_columns(self._manifest, first_cells)
        self._text_columns = {name for name, column in self._columns.items() if is_text_type(schema.field(column).type)}
        return ((key, encode_step_text(text)) for key, (_, text) in zip(self._read_keys(), texts, strict=True))

    def _read_keys(self) -> Iterator[str]:
        columns = ["id", *self._columns.values()]
        for table in read_tables(self._path, list(dict.fromkeys(columns))):
            for _, *values in python_rows(table.select(columns)):
                yield self._hash_cells(values)

    def _hash_cells(self, values: list[Any]) -> str:
        """Hash cells so that the input and its copy in an output give the same result."""
        return digest(
            [
                format_value(mixed_cell_text(value) if name in self._text_columns else value)
                for name, value in zip(self._columns, values, strict=True)
            ]
        )


class EarlierChanges:
    """Tells the guard which rows change because an earlier step's text has, since that step's guard counts those."""

    def __init__(self, results: EarlierResults, needed_steps: list[str], last_run: LastRun, journal: Journal) -> None:
        self._results = results
        self._journal = journal
        self._needed_steps = needed_steps
        self._last_needed_steps = last_run.needed_steps
        # Naming another step in a template is a change of the job, and not of a text.
        self._common_steps = [name for name in needed_steps if name in last_run.needed_steps]
        self.needs_another_step = self._common_steps != needed_steps

    def has_new_text(self, old_source: str, new_source: str) -> bool:
        """Return whether an earlier step has another text for a row than the one that its answer was made from."""
        old = _split_by_step(old_source, self._last_needed_steps)
        new = _split_by_step(new_source, self._needed_steps)
        return bool(old and new) and any(old[name] != new[name] for name in self._common_steps)

    def has_lost_text(self, source: str) -> bool:
        """Return whether a row that has left was made from a text that the earlier step no longer publishes."""
        old = _split_by_step(source, self._last_needed_steps)
        return bool(old) and any(old[name] not in self._published_sources for name in self._common_steps)

    @cached_property
    def _published_sources(self) -> SourceSet:
        return SourceSet(self._journal, self._list_published_sources())

    def _list_published_sources(self) -> Iterator[str]:
        for name in self._common_steps:
            if manifest := self._results.manifest(name):
                for row_id, text in read_step_texts(self._results.paths[name], manifest):
                    if text:
                        yield hash_source(row_id if manifest.has_ids else "", text.text_hash)


def can_match_ids(manifest: Manifest, reading: ReadConfig) -> bool:
    """Return whether the ids in an earlier step's output are those that the job gives its rows now."""
    shape = manifest.last_run.shape or Shape()
    # A step may have taken over the output of a chained job, whose ids came through the job before it.
    has_same_ids = shape.group == reading.group and (reading.id is None or shape.id in (None, reading.id))
    return manifest.has_ids and (has_same_ids or (not shape.group and is_output_table(manifest.input_columns)))


def _select_key_columns(manifest: Manifest, row: Json) -> dict[str, str]:
    """Return the input columns that decide which text a row gets, each with its name in the output."""
    last_run = manifest.last_run
    if is_output_table(manifest.input_columns) and not is_output_table(row):
        # The step is about to take over from a chained job, whose input had the row's cells among other columns.
        names_in_chain = {name: _find_in_chain(name, manifest.input_columns) for name in row}
        return {name: manifest.input_columns[other] for name, other in names_in_chain.items() if other}
    if last_run.reads_any_column or last_run.columns_used is None:
        return manifest.input_columns
    names = {*last_run.columns_used, *(last_run.shape or Shape()).each}
    return {name: column for name, column in manifest.input_columns.items() if name in names}


def _find_in_chain(name: str, columns: Collection[str]) -> str | None:
    """Return the name that a column of the first input has, once each job of a chain has added any prefix to it."""
    while f"input_{name}" in columns:
        name = f"input_{name}"
    return name if name in columns and name not in OUTPUT_COLUMNS.names else None


def _split_by_step(source: str, steps: list[str]) -> dict[str, str]:
    """Return a row's source in each of these steps, which follow any from an earlier job. It may have none."""
    sources = [] if source == NO_SOURCE else source.split()
    if not steps or len(sources) < len(steps):
        return {}
    return dict(zip(steps, sources[-len(steps) :], strict=True))
