"""Packs the output's rows for the report: all of them if they fit, and else failed and changed ones first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from bulkgen.commands.republish import last_schema
from bulkgen.commands.session import Session
from bulkgen.io.arrow import python_rows
from bulkgen.output.pages.cards import LONGEST_TEXT, Card, PageData, Panel, compress_cards, cut, inputs_of, panel_of
from bulkgen.output.parquet import read_tables
from bulkgen.records import Json, Manifest, Shape
from bulkgen.state.filled import FilledCells
from bulkgen.state.output_rows import Change, changed_rows, news_at
from bulkgen.text import count_of

# In the page this takes a third more, and in a mail a third more again, which stays under the usual 25 MB.
MAX_BYTES = 12_000_000
# Before any row is left out, texts are cut to each of these lengths in turn.
LENGTHS = (LONGEST_TEXT, 2000, 600, 200)
FAILED, CHANGED, OTHER = range(3)
OWN = ("id", "status", "stale", "content", "tool_calls", "error_code", "error_message", "request_id", "total_tokens")


@dataclass
class Rows:
    packs: list[PageData] = field(default_factory=list)
    # Of the whole output.
    statuses: Counter[str] = field(default_factory=Counter)
    longest_text: int = LONGEST_TEXT
    # The run whose changes are marked.
    changed_in: int = 0

    @property
    def held(self) -> int:
        return sum(pack.cards for pack in self.packs)


def choose_rows(session: Session, manifest: Manifest) -> Rows:
    changed_in = max(changed_rows(session.journal), default=0)
    rows, maker = Rows(changed_in=changed_in), _CardMaker(session, manifest, changed_in)
    for table in read_tables(session.output_path, ["status"]):
        rows.statuses.update(table["status"].to_pylist())
    for length in LENGTHS:
        rows.longest_text, rows.packs, room = length, [], MAX_BYTES
        for kind in (FAILED, CHANGED, OTHER):
            leaves_room = kind == FAILED and length == LENGTHS[-1] and maker.has_changes
            rows.packs.append(pack := compress_cards(maker.cards(kind, length), room // 2 if leaves_room else room))
            room -= len(pack.data)
            if not pack.is_whole and length != LENGTHS[-1]:
                break
        else:
            break
    return rows


class _CardMaker:
    def __init__(self, session: Session, manifest: Manifest, changed_in: int) -> None:
        journal = self._journal = session.journal
        self._path, self._optional = session.output_path, manifest.optional
        self._schema, self._filled = last_schema(journal), FilledCells(journal)
        self._news = news_at(journal, changed_in)
        # To mark every row of a first run would say nothing.
        self.has_changes = len(changed_rows(journal)) > 1 or any(run.command == "restore" for run in journal.runs())
        shape, used = manifest.last_run.shape or Shape(), manifest.last_run.columns_used or ()
        repeats_id = (shape.id or shape.group) if not shape.each else None
        names = sorted((name for name in manifest.carried if name != repeats_id), key=lambda name: name not in used)
        self._inputs = {name: manifest.carried[name] for name in names}

    def cards(self, kind: int, length: int) -> Iterator[Card]:
        first = 1
        for table in read_tables(self._path, [*OWN, *self._optional, *self._inputs.values()]):
            news = self._news(first, first + table.num_rows) if self.has_changes else {}
            kinds = [
                FAILED if code else CHANGED if line in news else OTHER
                for line, code in enumerate(table["error_code"].to_pylist(), first)
            ]
            places = [place for place, own in enumerate(kinds) if own == kind]
            for place, cells in zip(places, python_rows(table.take(places)) if places else (), strict=True):
                line = dict(zip(table.column_names, cells, strict=True))
                yield self._card(first + place, line, news.get(first + place), length)
            first += table.num_rows

    def _card(self, position: int, line: Json, change: Change | None, length: int) -> Card:
        draft, code = line.get("draft"), line["error_code"]
        tags = [f"failed: {cut(code, 80)}" if code else line["status"], *filter(None, [line.get("review")])]
        if line["stale"]:
            tags.append("stale")
        texts = [("Draft", draft), ("Published" if draft else "", line["content"] or line["tool_calls"])]
        if change:
            tags.append("changed" if change.before else "new")
        if change and change.before and not draft:
            texts = [("Now", texts[1][1]), ("Before", self._text_of(change.before))]
        panels = [
            panel_of(title, text, has_fields=self._schema is not None, most=length) for title, text in texts if text
        ] or [Panel()]
        panels[0].error = cut(line["error_message"] or "", length)
        if note := line.get("review_note"):
            panels[0].note = f"Editor's note: {cut(note, length)}"
        tokens = count_of(line["total_tokens"], "token") if line["total_tokens"] else ""
        # Ids of requests are random, and would take more room than short texts do.
        request_id = cut(line["request_id"] or "", 200) if code or length > LENGTHS[-1] else ""
        cells = {name: line[own] for name, own in self._inputs.items()}
        inputs = inputs_of(self._filled.unmasked(line["id"], cells), length)
        return Card(
            position, cut(line["id"], 200), inputs, panels, tags, " · ".join(filter(None, [tokens, request_id]))
        )

    def _text_of(self, attempt: int) -> str:
        text = self._journal.attempt(attempt).text
        if text is None:
            return "(pruned)"
        return self._schema.find(text).text if self._schema else text
