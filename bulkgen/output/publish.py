"""Replaces the output with a new edition, and tells the journal that it is out."""

import os
import shutil
import time
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from bulkgen.errors import RunError
from bulkgen.inputs.given import is_lasting
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.file import open_again
from bulkgen.journal.journal import Journal
from bulkgen.journal.ledger import total_books
from bulkgen.journal.lines import Lines
from bulkgen.journal.memory import LastRun
from bulkgen.journal.rows import recipes_shown
from bulkgen.money.books import Books
from bulkgen.output import parquet
from bulkgen.output.edition import Columns, Edition, Tables
from bulkgen.output.parquet import write_parquet
from bulkgen.output.previous import PreviousOutput
from bulkgen.output.seal import BLANK_SEAL, seal, unbroken_seal
from bulkgen.output.stored import Manifest
from bulkgen.prompts.request import Recipe
from bulkgen.storage.background import WhileWaiting
from bulkgen.storage.digests import file_digest
from bulkgen.storage.place import Place, is_remote, place_of
from bulkgen.text import encode_json


def publish(edition: Edition, place: Place, last: Path, while_waiting: WhileWaiting, *, is_final: bool) -> None:
    """`last` is a local copy of the output that this replaces.

    It has its own connection, so that it may run on a thread while rows are being sent. Then it is not final, and
    no row counts as settled by it.
    """
    places = edition.places
    with open_again(Path(places.journal)) as journal:
        publication, lines, now = uuid.uuid4().hex, Lines(journal), time.time()
        try:
            with place.replacing(while_waiting) as draft:
                with journal.snapshot():
                    books, batches = total_books(journal), BatchBook(journal).all()
                    _write(draft, edition, journal, lines, last, _Imprint(publication, books, now))
                written = seal(draft)
                with journal.remembering() as memory:
                    memory.publications.unconfirmed[publication] = books
        except OSError as error:
            advice = "The answers are safe in the journal: mend that, and run again."
            raise RunError(f"Cannot write {places.output}: {error.strerror or error}. {advice}") from error
        with journal.remembering() as memory:
            lines.apply(edition.run, now, may_settle=is_final)
            memory.publications.confirm(publication, books, written)
            memory.publications.batches = [batch.token for batch in batches]
            memory.is_amended = False
            if is_final and edition.run:
                memory.has_unpublished_rows = False


class _Imprint(NamedTuple):
    publication: str
    books: Books
    at: float


def _write(draft: Path, edition: Edition, journal: Journal, lines: Lines, last: Path, imprint: _Imprint) -> None:
    places, memory, columns = edition.places, journal.memory(), Columns(edition)
    manifest = Manifest(
        format=parquet.FORMAT,
        publication=imprint.publication,
        input=_relative(places.input, places.output),
        journal=_relative(places.journal, places.output),
        has_ids=edition.has_ids,
        books=imprint.books,
        recipes=_recipes_to_carry(journal, memory.last_run),
        carried=columns.carried,
        memory=memory.last_run,
        optional=edition.optional,
        batches=BatchBook(journal).all(),
        unlisted_lines=list(BatchBook(journal).lines_of_unlisted()),
    )
    with ExitStack() as stack:
        previous = None
        if lines.has_settled_rows() and memory.publications.wrote(unbroken_seal(last)):
            reader = stack.enter_context(pq.ParquetFile(last, pre_buffer=False))
            if reader.schema_arrow.names[: len(columns.answers) - 1] == columns.answers.names[:-1]:
                previous = PreviousOutput(reader, columns.answers.names)
        tables = Tables(edition, columns, journal, lines, imprint.at).read(previous)
        write_parquet(draft, columns.whole.with_metadata({"bulkgen": encode_json(manifest)}), tables, BLANK_SEAL)


def _recipes_to_carry(journal: Journal, last_run: LastRun) -> dict[str, Recipe]:
    """Those that hold files can be large, so they travel only while something rests on them."""
    recipes = journal.recipes()
    idle = {name for name, recipe in recipes.items() if recipe.files or recipe.data}
    idle -= {last_run.recipe, *(last_run.kept or ()), *(batch.recipe for batch in BatchBook(journal).open())}
    if idle:
        idle -= set(recipes_shown(journal))
    return {name: recipe for name, recipe in recipes.items() if name not in idle}


def _relative(name: str, output_name: str) -> str:
    if is_remote(name) or is_remote(output_name) or not is_lasting(name):
        return name
    try:
        return os.path.relpath(name, Path(output_name).parent)
    except ValueError:  # on another drive
        return name


def keep_aside(last: Path, output: str) -> str:
    """Copy an output that someone has changed to a name of its own, which is returned."""
    stem = f"{output.removesuffix('.parquet')}.changed-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    name = f"{stem}-{(file_digest(last) or '')[:4]}.parquet"
    with place_of(name).replacing() as draft:
        shutil.copyfile(last, draft)
    return name
