"""Tests how `apply` orders the files that the review page saves, and takes an editor's corrections."""

import csv
import json
import os

import pytest
from provider import MockAnswer
from workspace import product_rows

pytestmark = pytest.mark.usefixtures("numbered")
FIRST_TEXT = "plant 0 #1"


def edit(text, **cells):
    return {"decision": "edit", "content": text, **cells}


APPROVE = {"decision": "approve"}
REJECT = {"decision": "reject"}


def start(ws, rows=1, **keys):
    """Run a job, and return the line of its first text."""
    ws.job(product_rows(rows), **{"id": "sku", "prompt": "{{ name }}", "review": "required"} | keys)
    ws.run()
    return ws.review()[0]


def saved(line, saves, cells):
    """Return a line as the page saves it. Each character of `saves` stands for one save's id."""
    return line | cells | {"seen": f"{line['seen']} saves-" + "-".join(save * 8 for save in saves)}


def apply(ws, *lines):
    """Apply the lines, and return the kinds of decision that they had."""
    result = ws.apply(list(lines), "saved.csv")
    return [kind for kind in ("approved", "edited", "rejected", "outdated", "invalid") if getattr(result, kind)]


@pytest.mark.parametrize(
    ("older", "newer", "content"),
    [
        (REJECT, APPROVE, FIRST_TEXT),
        (edit("Old."), APPROVE, FIRST_TEXT),
        (APPROVE, {}, None),
        ({"note": "Hm."}, {}, None),
    ],
)
def test_an_older_save_is_outdated(ws, maybe_lose_journal, older, newer, content):
    line = start(ws)
    apply(ws, saved(line, "12", newer))
    maybe_lose_journal()
    assert apply(ws, saved(line, "1", older)) == ["outdated"]
    assert ws.columns("content") == [(content,)]
    assert ws.review("all.csv", with_decided=True)[0]["note"] == ""
    assert ws.run().requests == 0


def test_an_older_edit_stays_outdated_after_the_text_is_replaced(ws, maybe_lose_journal):
    line = start(ws, review="optional")
    apply(ws, saved(line, "12", {}))
    ws.input([{"sku": "P0", "name": "fern"}])
    ws.run()
    maybe_lose_journal()
    assert apply(ws, saved(line, "1", edit("Old."))) == ["outdated"]


def test_an_editor_corrects_any_decision_of_her_own(ws, provider, maybe_lose_journal):
    line = start(ws)
    versions = [
        (edit("One."), "edited", "One."),
        (edit("Two."), "edited", "Two."),
        (edit("One."), "edited", "One."),
        (APPROVE, "edited", FIRST_TEXT),
        (REJECT, "rejected", None),
        (APPROVE, "edited", FIRST_TEXT),
        (edit("Three."), "edited", "Three."),
        (REJECT, "rejected", None),
        (REJECT | {"note": "Too dry."}, "rejected", None),
    ]
    for count, (cells, kind, content) in enumerate(versions, 1):
        version = saved(line, "123456789"[:count], cells)
        assert (count, apply(ws, version), ws.columns("content")) == (count, [kind], [(content,)])
        maybe_lose_journal()
        assert (count, apply(ws, version)) == (count, [])
    assert ws.run().requests == 1
    assert "Too dry." in provider.requests[-1].messages[-1]["content"]


def test_a_rejection_can_be_taken_back_only_until_its_text_is_replaced(ws, maybe_lose_journal):
    line = start(ws)
    apply(ws, saved(line, "1", REJECT))
    maybe_lose_journal()
    ws.run()
    assert apply(ws, saved(line, "12", APPROVE)) == ["outdated"]
    assert apply(ws, saved(ws.review("next.csv")[0], "123", REJECT)) == ["rejected"]
    assert ws.run().requests == 1


def test_rejecting_in_place_of_an_edit_rejects_the_approved_text_too(ws, maybe_lose_journal):
    line = start(ws)
    for saves, cells in (("1", APPROVE), ("12", edit("Mine.")), ("123", REJECT)):
        apply(ws, saved(line, saves, cells))
        maybe_lose_journal()
    assert ws.columns("content", "review") == [(None, "rejected")]


def test_another_editors_edit_makes_a_correction_outdated(ws, maybe_lose_journal):
    line = start(ws)
    apply(ws, saved(line, "1", edit("Mine.")))
    assert apply(ws, saved(line, "a", edit("From the same page."))) == ["outdated"]
    ws.decide(P0={"content": "Theirs."})
    maybe_lose_journal()
    for saves, cells in (("12", edit("Mine again.")), ("123", APPROVE), ("1234", REJECT)):
        assert apply(ws, saved(line, saves, cells)) == ["outdated"]
    assert ws.columns("content") == [("Theirs.",)]


def test_a_correction_makes_another_editors_edit_outdated(ws):
    line = start(ws)
    apply(ws, saved(line, "1", edit("Mine.")))
    theirs = ws.review("theirs.csv", with_decided=True)[0]
    apply(ws, saved(line, "12", edit("Mine again.")))
    assert apply(ws, theirs | {"content": "Theirs."}) == ["outdated"]


@pytest.mark.parametrize("cells", [APPROVE, REJECT, edit("Mine.")])
def test_clearing_an_applied_decision_is_reported_once(ws, cells):
    line = start(ws)
    apply(ws, saved(line, "1", cells))
    assert [apply(ws, saved(line, "12", {})) for _ in range(2)] == [["outdated"], []]


def test_a_note_without_a_decision_is_kept_changed_and_deleted(ws, maybe_lose_journal):
    line = start(ws)
    for count, note in enumerate(["Ask Kim.", "Ask Lee.", "Ask Kim.", ""], 1):
        assert apply(ws, saved(line, "1234"[:count], {"note": note})) == []
        maybe_lose_journal()
        assert ws.review("next.csv")[0]["note"] == note
        (ws.folder / "next.csv").unlink()


def test_a_correction_reaches_the_rows_that_share_the_text(ws, maybe_lose_journal):
    line = start(ws, rows=2, prompt="a plant", dedupe=True)
    for saves, text in (("1", "One."), ("12", "Two.")):
        apply(ws, saved(line, saves, edit(text)))
        maybe_lose_journal()
    assert apply(ws, saved(line, "1", edit("One."))) == ["outdated"]
    assert ws.columns("content") == [("Two.",)] * 2


@pytest.mark.parametrize("text", ["12.50", "#WOW!", "12.5 ??", "12.5 \ufffdC"])
def test_what_the_page_calls_an_edit_is_applied_as_typed(ws, provider, text):
    provider.script = lambda request: MockAnswer("12.5")
    assert apply(ws, saved(start(ws), "1", edit(text))) == ["edited"]
    assert ws.columns("content") == [(text,)]


def test_two_texts_can_be_exchanged_in_the_page(ws):
    start(ws, rows=2)
    first, second = ws.review()
    assert apply(ws, saved(first, "1", edit(second["content"])), saved(second, "1", edit(first["content"]))) == [
        "edited"
    ]


def test_a_correction_keeps_a_list_item_whole(ws, provider, maybe_lose_journal):
    fields = {"title": {"type": "string"}, "bullets": {"type": "array", "items": {"type": "string"}}}
    bullets = ["Tall,\nand green", "Cheap"]
    provider.script = lambda request: MockAnswer(json.dumps({"title": "Oak", "bullets": bullets}))
    ws.write("schema.json", json.dumps({"type": "object", "properties": fields}))
    line = start(ws, schema="schema.json")
    for saves, title in (("1", "An oak"), ("12", "The oak")):
        apply(ws, saved(line, saves, {"decision": "edit", "title": title}))
        maybe_lose_journal()
    assert ws.columns("title", "bullets") == [("The oak", bullets)]


@pytest.mark.parametrize("newer", [APPROVE, {}])
def test_the_order_of_saves_beats_the_times_of_their_files(ws, newer):
    line = start(ws, publish={"decisions": "inbox"})
    for name, time, version in (("a", 2000, saved(line, "1", REJECT)), ("b", 1000, saved(line, "12", newer))):
        path = ws.folder / "inbox" / f"{name}.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([version.keys(), version.values()])
        os.utime(path, (time, time))
    summary = ws.run()
    assert (summary.requests, [file.outdated for file in summary.applied]) == (0, [1, 0])
    assert ws.columns("review") == [("approved" if newer else None,)]


@pytest.mark.parametrize(
    ("older", "newer", "expected"),
    [
        (edit("Ann's."), APPROVE, ("Ann's.", "edited")),
        (edit("Ann's."), REJECT, ("Ann's.", "edited")),
        (edit("Ann's."), edit("Bob's."), ("Bob's.", "edited")),
        (APPROVE, edit("Bob's."), ("Bob's.", "edited")),
        (REJECT, edit("Bob's."), ("Bob's.", "edited")),
        (REJECT, APPROVE, (None, None)),
        (APPROVE, REJECT, (None, None)),
    ],
)
def test_between_two_editors_saves_an_edit_wins_and_then_a_rejection(ws, older, newer, expected):
    line = start(ws, publish={"decisions": "inbox"})
    for time, version in ((1000, saved(line, "a", older)), (2000, saved(line, "b", newer))):
        path = ws.folder / "inbox" / f"{time}.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([version.keys(), version.values()])
        os.utime(path, (time, time))
    assert ws.run().requests == (0 if expected[0] else 1)
    assert ws.columns("content", "review") == [expected]


@pytest.mark.parametrize(
    ("saves", "cells", "is_quoted"),
    [
        ("b", APPROVE, True),
        ("b", edit("Bob's."), True),
        ("b", {"note": "Ask Lee."}, True),
        ("b", APPROVE | {"note": "Wrong size? No."}, False),
        ("ab", APPROVE, False),
    ],
)
def test_closing_another_editors_note_is_reported(ws, maybe_lose_journal, saves, cells, is_quoted):
    line = start(ws)
    apply(ws, saved(line, "a", {"note": "Wrong size?"}))
    maybe_lose_journal()
    for _ in range(2):
        apply(ws, saved(line, saves, cells))
    assert ws.warnings.count("Wrong size?") == is_quoted


def test_a_note_on_a_text_that_another_editor_has_approved_is_reported(ws):
    line = start(ws)
    apply(ws, saved(line, "b", APPROVE))
    for _ in range(2):
        apply(ws, saved(line, "a", {"note": "Wrong size?"}))
    assert ws.warnings.count("Wrong size?") == 1
    assert ws.review("all.csv", with_decided=True)[0]["note"] == "Wrong size?"


def test_a_correction_reaches_a_later_step_after_an_output_is_deleted(ws, provider):
    steps = {
        "describe": {"prompt": "{{ name }}", "review": "required"},
        "shorten": {"prompt": "Shorten {{ describe }}"},
    }
    ws.job(product_rows(1), id="sku", steps=steps, publish={"decisions": "inbox"})
    ws.run()
    (line,) = ws.review()
    apply(ws, saved(line, "1", edit("One.")))
    ws.run()
    next(ws.folder.rglob("*describe*.parquet")).unlink()
    version = saved(line, "12", edit("Two."))
    with (ws.folder / "inbox/kim.csv").open("w", newline="") as file:
        csv.writer(file).writerows([version.keys(), version.values()])
    summary = ws.run()
    assert (summary.exit_code, summary.requests, summary.applied[0].edited) == (0, 1, 1)
    assert provider.requests[-1].messages[-1]["content"] == "Shorten Two."
    assert apply(ws, saved(line, "1", edit("One."))) == ["outdated"]
