"""The tables behind `to_arrow`, `to_pandas` and `to_polars` of the summary of a job with steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from bulkgen.commands.steps.support.joined import open_joined_rows
from bulkgen.commands.steps.support.session import StepSessions, open_steps_to_read
from bulkgen.commands.support.result_tables import OutputTable, ReadOutput, read_request_hashes
from bulkgen.config.settings import JobConfig
from bulkgen.results import Summary
from bulkgen.runtime import Interrupts, Observer, RunContext
from bulkgen.state.journal import Journal


def with_tables(summary: Summary, sessions: StepSessions) -> Summary:
    """Return a summary whose table has the joined rows, and whose steps each have their own output's."""
    config = sessions.config
    assert config
    journals = {name: session.journal for name, session in sessions.steps.items()}
    steps = {
        name: step.with_source(OutputTable(config.steps[name], journals[name])) for name, step in summary.steps.items()
    }
    return replace(summary, steps=steps).with_source(_JoinedTable(config, next(iter(journals.values()))))


class _JoinedTable(OutputTable):
    """Joins the steps' outputs each time that it is asked to. `journal` is that of the first step."""

    def __init__(self, config: JobConfig, journal: Journal) -> None:
        super().__init__(config, journal)
        self._config = config

    def _read(self) -> ReadOutput:
        with _open_outputs(self._config) as sessions, open_joined_rows(sessions) as rows:
            table: Any = pa.concat_tables([rows.schema.empty_table(), *rows.tables()])
            first = next(iter(sessions.steps.values()))
            requests = read_request_hashes(first.output_path) if first.manifest else ()
            return ReadOutput(table, rows.input_columns, self._digest_requests(requests))


@contextmanager
def _open_outputs(config: JobConfig) -> Iterator[StepSessions]:
    with open_steps_to_read(config, RunContext(Observer(), Interrupts()), with_journal=False) as sessions:
        yield sessions
