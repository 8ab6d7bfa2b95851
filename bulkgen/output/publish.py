"""Writes the output from the journal and the carried input, and replaces the old one with it."""

import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from bulkgen.decide import DONE
from bulkgen.errors import RunError
from bulkgen.facts.attempt import Attempt
from bulkgen.journal.journal import Journal, open_journal
from bulkgen.journal.listing import Listed, Stamp, Stamps, listed_rows, request_behind
from bulkgen.money.books import Books, total_usage
from bulkgen.output import parquet
from bulkgen.output.parquet import COLUMNS, STATE, Manifest, RowState, free_names, table_of, write_parquet
from bulkgen.output.restore import confirm
from bulkgen.plan.survey import Survey
from bulkgen.storage.background import WhileWaiting
from bulkgen.storage.place import Place, is_remote
from bulkgen.text import encode_json, json_text
from bulkgen.wire.reply import Usage

BATCH_BYTES = 4 << 20
REMEMBERED = ("recipe", "forced", "kept", "pace", "taken_over", "invocation")
NO_ATTEMPT = Attempt(0, 0, "", 0.0, None, Usage())


def publish(survey: Survey, place: Place, while_waiting: WhileWaiting) -> None:
    """It has its own connection, so that it may run on a thread while rows are being sent."""
    with open_journal(Path(survey.job.journal)) as journal:
        publication, stamps = uuid.uuid4().hex, Stamps(journal)
        try:
            with place.replacing(while_waiting) as draft:
                with journal.snapshot():
                    books = journal.books()
                    _Writer(survey, journal, stamps).write(draft, publication, books)
                # After a kill or a lost reply it may have landed unknown to us, and must not look like a stranger's.
                journal.remember("unconfirmed", (journal.recall("unconfirmed") or {}) | {publication: books})
        except OSError as error:
            advice = "The answers are safe in the journal: mend that, and run again."
            raise RunError(f"Cannot write {survey.job.output}: {error.strerror or error}. {advice}") from error
        with journal.transaction():
            stamps.apply()
            confirm(journal, publication, books)


class _Writer:
    def __init__(self, survey: Survey, journal: Journal, stamps: Stamps) -> None:
        self._survey, self._journal, self._stamps = survey, journal, stamps
        self._now_us = time.time_ns() // 1000
        self._changes: list[Stamp] = []
        self._schema, self._fields = survey.kit.schema, {}
        if self._schema:
            from bulkgen.answers.fields import columns_of

            self._fields = columns_of(self._schema.document)
        self._field_names = free_names(self._fields, COLUMNS.names, "output_")
        left_out = {STATE, "id"} if survey.scanned.id_is_own_column else {STATE}
        carried = [name for name in survey.carry.schema.names if name not in left_out]
        self._carried = free_names(carried, [*COLUMNS.names, *self._field_names.values()], "input_")

    def write(self, path: Path, publication: str, books: Books) -> None:
        job, journal, inputs = self._survey.job, self._journal, self._survey.carry.schema
        manifest = Manifest(
            format=parquet.FORMAT,
            publication=publication,
            input=_relative(job.input, job.output),
            journal=_relative(job.journal, job.output),
            has_ids=self._survey.scanned.has_ids,
            books=books,
            recipes=journal.recipes(),
            carried=self._carried,
            memory={name: journal.recall(name) for name in REMEMBERED},
        )
        fields = [pa.field(self._field_names[name], column.type) for name, column in self._fields.items()]
        carried = [pa.field(new, inputs.field(name).type) for name, new in self._carried.items()]
        *own, state = COLUMNS
        schema = pa.schema([*own, *fields, *carried, state], metadata={"bulkgen": encode_json(manifest)})
        write_parquet(path, schema, self._tables(schema))

    def _tables(self, schema: Any) -> Iterator[Any]:
        listed = listed_rows(self._journal)
        for inputs in self._survey.carry.tables():
            while inputs.num_rows:
                rows, size, wanted = [], 0, inputs.num_rows
                for row in listed:
                    rows.append(self._cells(row))
                    size += len(row.records or b"") + len(rows[-1][2] or "")
                    if len(rows) == wanted or size > BATCH_BYTES:
                        break
                if not rows:
                    raise RunError("The journal lost rows while the output was written. Run again.")
                *own, state = table_of(rows, COLUMNS).columns
                carried = inputs.slice(0, len(rows)).select(list(self._carried)).columns
                yield pa.Table.from_arrays([*own, *self._typed(rows), *carried, state], schema=schema)
                inputs = inputs.slice(len(rows))
                self._stamps.add(self._changes)
                self._changes.clear()

    def _typed(self, rows: list[tuple[Any, ...]]) -> list[Any]:
        """Content that answers an earlier schema may not fit this one, and then has no fields."""
        if not self._schema:
            return []
        found = (self._schema.find(row[2] or "") for row in rows)
        objects = [value if not problem and isinstance(value, dict) else {} for _, value, problem in found]
        return [pa.array([c.value(each.get(name)) for each in objects], c.type) for name, c in self._fields.items()]

    def _cells(self, row: Listed) -> tuple[Any, ...]:
        attempts = row.attempts()
        last = attempts[-1] if attempts else NO_ATTEMPT
        if len(attempts) == 1 and last.restored is None:
            usage, estimated, count = last.usage, last.usage_estimated, 1
        else:
            usage, estimated = total_usage(attempts), any(each.usage_estimated for each in attempts)
            count = sum(1 if each.restored is None else each.restored for each in attempts)
        answer = last if last.number == row.content else self._attempt(row.content)
        served = answer if row.status == "ok" else last
        if row.content != row.published:
            self._stamp(row, answer)
        failed = row.status == "failed"
        error = (row.error_code, row.error_message, last.http_status) if failed else (None, None, None)
        state = RowState(
            DONE if row.answered else row.fate,
            row.hash,
            row.recipe,
            "" if row.keyless else row.key,
            row.rules if failed else None,
        )
        if row.content and not row.answered:
            state.content_hash, state.content_recipe = request_behind(self._journal, row.content)
        # In the order of COLUMNS.
        return (
            row.id, row.status, answer.text, bool(row.stale),
            (answer if row.content else last).finish_reason, answer.reasoning,
            answer.message and json_text(answer.tool_calls), *error, served.model, served.model_requested,
            last.request_id, last.completion_id, last.billing_source, *msgspec.structs.astuple(usage),
            estimated, count, last.latency_ms, row.changed_at, encode_json(state),
        )  # fmt: skip

    def _attempt(self, number: int | None) -> Attempt:
        return NO_ATTEMPT if number is None else self._journal.attempt(number)

    def _stamp(self, row: Listed, answer: Attempt) -> None:
        before = self._attempt(row.published)
        if before is NO_ATTEMPT or answer.text != before.text or answer.tool_calls != before.tool_calls:
            row.changed_at = self._now_us
        self._changes.append((row.position, row.content, row.changed_at, row.answered))


def _relative(name: str, output_name: str) -> str:
    if is_remote(name) or is_remote(output_name):
        return name
    try:
        return os.path.relpath(name, Path(output_name).parent)
    except ValueError:  # on another drive
        return name
