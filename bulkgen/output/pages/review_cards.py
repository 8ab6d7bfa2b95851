"""The review page's cards, and the rules by which its script tests an editor's text as it is typed."""

import re
from contextlib import suppress
from typing import NamedTuple

import msgspec

from bulkgen.output.pages.cards import Card, Panel, build_panel, format_inputs
from bulkgen.output.review_cells import AnswerCells
from bulkgen.output.review_selection import ReviewItem
from bulkgen.records import Json, Problem
from bulkgen.text import load_json

# `[checks]` starts a message in this way if its rule covers more than the one string that breaks it.
PLACE_IN_MESSAGE = re.compile(r"In ([^:.\[]+)")


class PageRules(NamedTuple):
    """What an editor's text must pass in one job or step."""

    # The script receives this as an entry of `PAGE.rules`.
    shared: Json
    # By a row's id, these are the entries of each check whose templates use columns, or None where they are unknown.
    entries_by_row: dict[str, list[tuple[str, ...] | None]]


class Flag(msgspec.Struct, omit_defaults=True):
    """A problem that a run found in a text."""

    rule: str
    message: str
    excerpts: tuple[str, ...] = ()
    # This is the schema's field that has the problem, if it is known.
    field: str = ""
    may_overrule: bool = False


class ReviewCard(Card, omit_defaults=True):
    """One text, as review_card.js receives it."""

    step: str = ""
    flags: list[Flag] = msgspec.field(default_factory=list)
    # These are the values of a schema's fields. A cell does not show their types, or where a list's items end.
    values: Json | None = None
    check_entries: list[tuple[str, ...] | None] = msgspec.field(default_factory=list)
    decided: str = ""
    decided_note: str = ""


def build_review_card(position: int, item: ReviewItem, cells: AnswerCells, step: str, rules: PageRules) -> ReviewCard:
    fields: list[tuple[str, str | list[str]]] = list(zip(cells.headings, cells.to_cells(item.text), strict=True))
    problems = [(problem.rule, problem.describe(), problem.excerpts) for problem in item.problems]
    panels = [
        Panel(fields=fields, error=item.remark, note=item.note, problems=problems, can_withdraw=item.has_published_text)
    ]
    if item.previous_text:
        panels.append(build_panel("It replaces", item.previous_text, has_fields=cells.headings != ["content"]))
    names = [field["name"] for field in rules.shared["fields"]]
    return ReviewCard(
        position,
        item.id,
        format_inputs(item.inputs),
        panels,
        [step] if step else [],
        token=str(item.token),
        step=step,
        flags=[_build_flag(problem, names) for problem in item.problems],
        values=_parse_values(item.text) if names[0] else None,
        check_entries=rules.entries_by_row.get(item.id, []),
        decided=item.decided,
        decided_note=item.decided_note,
    )


def _parse_values(text: str) -> Json | None:
    with suppress(ValueError):
        if isinstance(values := load_json(text), dict):
            return values
    return None


def _build_flag(problem: Problem, field_names: list[str]) -> Flag:
    place = PLACE_IN_MESSAGE.match(problem.message)
    field = place[1] if place else problem.rule.rpartition(".")[0].partition(".")[0]
    message = f"{field}: {problem.message}" if field and not place else problem.message
    known_field = field if field in field_names else ""
    return Flag(problem.rule, message, problem.excerpts, known_field, problem.editor_may_overrule)
