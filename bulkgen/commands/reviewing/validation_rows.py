"""Gives `apply` the rows that an editor's texts are validated against, as a run would pass them to the validators.

The output has a copy of each row's columns, but not a group's `rows`. The input is read only for a rule that needs more
than that copy.
"""

import pickle
from collections.abc import Iterator

from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.plan.fingerprint import digest_input
from bulkgen.plan.prepare import prepare_job
from bulkgen.plan.reader import InputReader
from bulkgen.plan.scan import convert_row_for_check
from bulkgen.records import DataTable, Json
from bulkgen.state.filled import FilledCells
from bulkgen.validation.pipeline import ValidatorPipeline
from bulkgen.validation.validators import RowValues, load_row_values


class UntestableTextError(Exception):
    """A rule that binds an editor cannot be applied to a row now. The message says why, and what to do."""


class ValidationRows:
    """The pickled `RowValues` of the rows with these ids."""

    def __init__(
        self,
        session: Session,
        config: JobConfig,
        tables: dict[str, DataTable],
        validators: ValidatorPipeline,
        ids: set[str],
    ) -> None:
        self._session = session
        self._config = config
        self._check_cancelled = session.context.interrupts.raise_if_interrupted
        self._rows: dict[str, bytes] = {}
        # The ids of the rows for which the output is not enough.
        self._incomplete: set[str] = set()
        self._input_problem = ""
        if validators.needs_row:
            self._filled = FilledCells(session.journal)
            self._read_output(tables, validators, ids)

    def get(self, row_id: str) -> bytes | None:
        """Return what is known of a row without the input, or None if the output lacks it or no validator needs it."""
        return self._rows.get(row_id)

    def require(self, row_id: str) -> bytes | None:
        """Return all that the validators need from a row, or raise UntestableTextError."""
        if row_id in self._incomplete and not self._input_problem:
            try:
                self._read_input()
                self._input_problem = "The input has no row with this id now."
            except JobError as error:
                self._input_problem = str(error)
        if row_id in self._incomplete:
            raise UntestableTextError(
                f"A rule of [checks] needs the input to test this text. {self._input_problem} "
                "Put back the last run's input or run the job, and then apply the sheet again."
            )
        return self.get(row_id)

    def _read_output(self, tables: dict[str, DataTable], validators: ValidatorPipeline, ids: set[str]) -> None:
        session = self._session
        manifest = session.require_output()
        convert = convert_cell if session.journal.state().last_run.has_text_cells else convert_value
        checks = validators.checks
        renderer = checks and checks.create_renderer(self._config, tables, convert, self._check_cancelled)
        # Such a template may read `rows` without naming it, and so without failing.
        may_read_group = bool(renderer and self._config.reading.group and renderer.binding_rules_read_any_column)
        for row_id, cells in InputColumnsReader(session.output_path, manifest).rows(manifest.input_columns):
            if row_id in ids and row_id not in self._rows:
                row = {"id": row_id} | self._filled.original_inputs(row_id, cells)
                values = RowValues(convert_row_for_check(row, convert), renderer.render_known(row) if renderer else ())
                self._rows[row_id] = pickle.dumps(values)
                if may_read_group or (renderer and renderer.lacks_binding_rule(values.checks)):
                    self._incomplete.add(row_id)

    def _read_input(self) -> None:
        """Render the checks of the incomplete rows from the input. Raise JobError if it is not the last run's."""
        journal = self._session.journal
        with prepare_job(self._config, journal, self._check_cancelled) as prepared:
            # A newer input has not passed the guard, and may have lost some of a group's rows.
            if digest_input(prepared.input_path) != journal.state().last_run.input_digest:
                raise JobError(f"{self._config.files.input} has changed since the last run.")
            reader = InputReader(prepared, journal, self._filled, self._check_cancelled)
            assert reader.check_renderer
            for row_id, row in self._list_input_rows(reader):
                if row_id in self._incomplete:
                    self._incomplete.remove(row_id)
                    values = load_row_values(self._rows[row_id])
                    # A template that still fails does so in a run too, which then does not apply its rule either.
                    values.checks = reader.check_renderer.render_known(row)
                    self._rows[row_id] = pickle.dumps(values)

    def _list_input_rows(self, reader: InputReader) -> Iterator[tuple[str, Json]]:
        for chunk in reader.read_rows():
            self._check_cancelled()
            if chunk.origins:
                for row, origin in zip(chunk.rows, chunk.origins, strict=True):
                    yield (reader.get_id(row) if origin.group is None else origin.group) + origin.suffix, row
            else:
                yield from ((reader.get_id(row), row) for row in chunk.rows)
