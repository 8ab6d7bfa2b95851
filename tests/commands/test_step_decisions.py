"""`review`, `apply`, `undo` and `prune` for a job with steps, and how a withdrawal reaches the later steps."""

import json
from contextlib import contextmanager
from itertools import chain, repeat
from unittest import mock

import openpyxl
import pytest
from browser import visit
from judges import WriterAndJudge, judge_table
from provider import MockAnswer
from workspace import PRICES

from bulkgen.errors import JobError, RunError
from bulkgen.output import writer
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.output.review_sheet import name_worksheets

ENGLISH = {"prompt": "en {{ name }}", "review": "optional"}
GERMAN = {"prompt": "de {{ english }}", "review": "optional"}
SHORT = {"prompt": "short {{ german }}"}
FACTS = {"prompt": "facts {{ name }}", "schema": "facts.json", "review": "optional"}
ANSWERS = {"prompt": "why {{ item }}", "each": {"item": "facts.items"}}
FIELDS = {"title": {"type": "string"}, "items": {"type": "array", "items": {"type": "string"}}}


def reply(request):
    """Repeat the prompt and number the take. "facts fern a b" gets a title and a list of items."""
    if not request.prompt.startswith("facts"):
        return MockAnswer(f"{request.prompt} #{request.occurrence}")
    title, *items = request.prompt.split()[1:]
    return MockAnswer(json.dumps({"title": title, "items": items}))


@pytest.fixture(autouse=True)
def _reply(ws):
    ws.provider.script = reply
    ws.write("facts.json", json.dumps({"type": "object", "properties": FIELDS}))


def write_names(ws, *names):
    ws.input([{"sku": sku, "name": name} for sku, name in zip("ABCD", names, strict=False)])


def start(ws, names=("fern", "moss"), keys=None, **steps):
    """Write a job, by default with an English and a German step, and run it."""
    write_names(ws, *names)
    ws.job(steps=steps or {"english": ENGLISH, "german": GERMAN}, **{"id": "sku"} | (keys or {}))
    return ws.run()


def buy(ws, *names):
    """Run the job, with these names if any are given, and return the prompts that were sent."""
    if names:
        write_names(ws, *names)
    count = len(ws.provider.requests)
    ws.run()
    return sorted(request.prompt for request in ws.provider.requests[count:])


def list_lines(ws, step, **options):
    (ws.folder / "sheet.csv").unlink(missing_ok=True)
    ws.open_job().review("sheet.csv", step=step, **options)
    return ws.table("sheet.csv")


def decide(ws, step, **edits):
    cells = {row_id: {"decision": edit} if isinstance(edit, str) else edit for row_id, edit in edits.items()}
    return ws.apply([line | cells.get(line["id"], {}) for line in list_lines(ws, step, all=True)])


def step_rows(ws, step, *columns):
    return [tuple(row[column] for column in columns) for row in ws.rows(f"out.{step}.parquet")]


@contextmanager
def edit_workbook(ws, **options):
    path = ws.open_job().review("sheet.xlsx", **options)
    book = openpyxl.load_workbook(path)
    yield book
    book.save(path)


def set_cell(sheet, row_id, heading, value):
    header, *lines = sheet.iter_rows()
    column = [cell.value for cell in header].index(heading)
    next(line for line in lines if line[0].value == row_id)[column].value = value


@contextmanager
def failing_write(number):
    """Fill the disk when the output of a step is written for this time, counting from 1."""
    error = OSError(28, "No space left on device")
    effects = chain([mock.DEFAULT] * (number - 1), repeat(error))
    with (
        mock.patch.object(writer, "write_parquet", wraps=writer.write_parquet, side_effect=effects),
        pytest.raises(RunError),
    ):
        yield


# A withdrawal reaches every later step.


def test_a_rejection_passes_through_every_step_without_the_input(ws, maybe_lose_journal):
    languages = {"prompt": "{{ lang }} {{ english }}", "each": {"lang": ["de", "at"]}}
    start(ws, english=ENGLISH, german=languages, short=SHORT, tags={"prompt": "tag {{ name }}"})
    maybe_lose_journal()
    (ws.folder / "in.jsonl").unlink()
    result = decide(ws, "english", A="reject")
    assert (result.rejected, result.rows, result.pending, result.steps["short"].skipped) == (1, 4, 2, 2)
    assert ws.columns("english", "german", "short")[:2] == [(None, None, None)] * 2 and all(ws.column("tags"))
    assert step_rows(ws, "short", "german")[:3] == [(None,), (None,), ("de en moss #1 #1",)]
    assert len(buy(ws, "fern", "moss")) == 5


def test_later_steps_go_back_with_the_earlier_one_at_no_cost(ws):
    start(ws, english=ENGLISH, german=GERMAN, short=SHORT)
    before = ws.columns("english", "german", "short")
    decide(ws, "english", A="approve")
    buy(ws, "rose", "moss")
    decide(ws, "english", A="reject")
    assert ws.columns("english", "german", "short") == before
    assert step_rows(ws, "short", "status", "stale") == [("ok", False)] * 2
    assert not buy(ws, "fern", "moss")


def test_an_approval_makes_the_waiting_rows_pending_but_not_those_that_are_left_out(ws, maybe_lose_journal):
    start(ws, english=ENGLISH | {"review": "required"}, german=GERMAN | {"where": "name != 'moss'"})
    maybe_lose_journal()
    decide(ws, "english", A="approve", B="approve")
    assert step_rows(ws, "german", "status", "english") == [("pending", "en fern #1"), ("skipped", "en moss #1")]
    maybe_lose_journal()
    assert buy(ws) == ["de en fern #1"]


def test_an_edit_leaves_the_later_text_stale_until_the_next_run(ws):
    start(ws, keys={"limits": {"max_changed": 0}})
    decide(ws, "english", A={"content": "Mine."})
    assert ws.columns("status", "stale", "german")[0] == ("pending", True, "de en fern #1 #1")
    assert buy(ws) == ["de Mine."]


def test_an_editors_later_text_is_withheld_and_needs_one_more_look(ws, maybe_lose_journal):
    start(ws, english=ENGLISH | {"review": "required"}, german=GERMAN)
    decide(ws, "english", A="approve")
    buy(ws)
    decide(ws, "german", A={"content": "Meins."})
    decide(ws, "english", A="reject")
    assert ws.column("german") == [None, None]
    maybe_lose_journal()
    buy(ws)
    decide(ws, "english", A={"content": "Mine."})
    assert ws.columns("stale", "german")[0] == (True, "Meins.")
    assert [(line["id"], line["english"]) for line in list_lines(ws, "german")] == [("A", "Mine.")]
    decide(ws, "german", A="approve")
    assert not buy(ws) and ws.columns("stale", "german")[0] == (False, "Meins.") and not list_lines(ws, "german")


def test_an_edit_of_a_field_changes_only_the_steps_that_print_it(ws):
    title = {"prompt": "title {{ facts.title }}"}
    start(ws, ["fern a"], facts=FACTS, slogan=title, everything={"prompt": "all {{ facts }}"})
    decide(ws, "facts", A={"items": "b"})
    assert step_rows(ws, "slogan", "status", "stale") == [("ok", False)]
    assert step_rows(ws, "everything", "status", "stale") == [("pending", True)]
    decide(ws, "facts", A="reject")
    assert ws.column("slogan") == [None]


def test_the_rows_of_a_computed_list_follow_an_edit_and_an_undo(ws):
    start(ws, ["fern a b", "moss c"], facts=FACTS, answer=ANSWERS, short={"prompt": "short {{ answer }}"})
    before = ws.columns("id", "item", "answer", "short")
    buy(ws, "fern b d e", "moss c")
    ws.undo()
    assert ws.columns("id", "item", "answer", "short") == before
    assert not buy(ws, "fern a b", "moss c")
    decide(ws, "facts", A={"items": "b\nf"}, B="reject")
    assert ws.columns("id", "status", "short") == [
        ("A/b", "ok", "short why b #1 #1"),
        ("A/f", "pending", None),
        ("B", "pending", None),
    ]
    assert [prompt for prompt in buy(ws) if prompt.startswith("why")] == ["why f"]


def test_nested_lists_get_the_rows_that_a_run_would_give_them(ws, monkeypatch):
    read_tables = InputColumnsReader.tables
    # The rows of one product must be kept together, wherever a chunk of the output ends.
    monkeypatch.setattr(
        InputColumnsReader,
        "tables",
        lambda self: (table.slice(start, 3) for table in read_tables(self) for start in range(0, len(table), 3)),
    )
    facts = FACTS | {"prompt": "facts {{ name }} {{ size }}", "each": {"size": ["s", "l"]}}
    parts = FACTS | {"prompt": "facts {{ item }} x {{ item }}", "each": {"item": "facts.items"}}
    last = {"prompt": "{{ lang }} {{ part }} {{ parts.title }}", "each": {"part": "parts.items", "lang": ["de", "at"]}}
    start(ws, ["fern a", "moss b", "sage c"], facts=facts, parts=parts, last=last)
    decide(ws, "parts", **{"C/s/c": {"items": "x\ny"}, "C/l/c": "reject"})
    decide(ws, "facts", **{"A/s": {"items": "a\nz"}, "A/l": "reject", "B/s": {"items": ""}})
    columns = ("id", "status", "stale", "size", "item", "part", "lang", "parts", "last")
    updated = ws.columns(*columns)
    assert ws.run(limit=0).requests == 0 and ws.columns(*columns) == updated


def test_an_approved_list_becomes_its_rows(ws):
    start(ws, ["fern a b", "moss"], facts=FACTS | {"review": "required"}, answer=ANSWERS)
    decide(ws, "facts", A="approve", B="approve")
    assert step_rows(ws, "answer", "id", "status") == [("A/a", "pending"), ("A/b", "pending"), ("B", "skipped")]
    assert buy(ws) == ["why a", "why b"]


def test_a_shared_answer_stays_with_the_rows_whose_own_text_stays(ws):
    ws.provider.script = lambda request: MockAnswer("Green." if request.prompt.startswith("en") else "Grün.")
    start(ws, keys={"dedupe": True, "prices": PRICES})
    decide(ws, "english", A={"content": "Mine."})
    assert step_rows(ws, "german", "status", "attempts") == [("pending", 0), ("ok", 1)]
    decide(ws, "english", A="reject")
    assert ws.column("german") == [None, "Grün."]


def test_going_back_buys_no_verdict_again(ws, provider):
    script = WriterAndJudge(provider)
    start(ws, keys={"judge": judge_table()})
    buy(ws, "rose", "moss")
    counts = script.counts
    ws.undo()
    assert step_rows(ws, "german", "status", "content")[0] == ("ok", "de en fern #1 #1")
    assert not buy(ws, "fern", "moss") and script.counts == counts


def test_a_batch_that_was_made_from_a_rejected_text_is_never_published(ws, batches, maybe_lose_journal):
    batches.script = reply
    batches.keeps_batches_open = True
    write_names(ws, "fern")
    steps = {"english": ENGLISH, "german": GERMAN | {"batch": True}}
    ws.batch_job(limits={"wait": 0}, id="sku", steps=steps, batch=None)
    ws.run()
    decide(ws, "english", A="reject")
    maybe_lose_journal()
    batches.process_batches(ending="completed")
    ws.run()
    assert ws.columns("status", "german") == [("pending", None)]


@pytest.mark.parametrize("failed_write", [1, 2, 3])
def test_nothing_is_published_until_a_failed_apply_has_been_finished(ws, failed_write):
    start(ws, english=ENGLISH, german=GERMAN, short=SHORT)
    ws.job(name="next.toml", input="out.short.parquet", output="next.parquet", prompt="{{ content }}")
    with failing_write(failed_write):
        decide(ws, "english", A="reject")
    with pytest.raises(JobError, match="withdrawn texts"):
        ws.run("next.toml")
    if failed_write > 1:
        with pytest.raises(JobError, match="withdrawn"):
            ws.open_job().review("short.csv", step="short")
    ws.apply()
    assert ws.columns("english", "german", "short")[0] == (None, None, None)


def test_a_rejection_reaches_a_step_whose_run_was_cut_off(ws):
    start(ws)
    with failing_write(2):
        buy(ws, "fern", "rose", "sage")
    decide(ws, "english", A="reject")
    assert step_rows(ws, "german", "id", "content", "english")[0] == ("A", None, None)
    assert [prompt for prompt in buy(ws) if "rose" in prompt or "sage" in prompt] == []


# `review` and `apply`.


def test_a_workbook_holds_decisions_on_two_steps_of_one_row(ws):
    start(ws, english=ENGLISH, german=GERMAN, short=SHORT)
    with edit_workbook(ws) as book:
        assert book.sheetnames == ["english", "german", "How to review"]
        assert [cell.value for cell in book["german"][2]][:3] == ["A", "en fern #1", "de en fern #1 #1"]
        set_cell(book["english"], "A", "content", "Mine.")
        set_cell(book["german"], "A", "content", "Meins.")
        set_cell(book["english"], "B", "decision", "reject")
        set_cell(book["german"], "B", "decision", "perhaps")
        book["german"].title = "Deutsch"
    with pytest.raises(JobError, match="not applied"):
        ws.open_job().review("sheet.xlsx", step="short")
    result = ws.apply(name="sheet.xlsx")
    assert (result.edited, result.rejected, result.steps["german"].edited) == (2, 1, 1)
    assert [(problem.step, problem.id, problem.line) for problem in result.problems] == [("german", "B", 3)]
    assert ws.columns("english", "german") == [("Mine.", "Meins."), (None, None)]
    assert ws.apply(name="sheet.xlsx").edited == 0
    with pytest.raises(JobError, match="Run 2 is an apply"):
        ws.undo(2)
    with pytest.raises(JobError, match="no run 3"):
        ws.undo(3)


def test_a_damaged_worksheet_keeps_the_others_from_being_applied(ws):
    start(ws)
    with edit_workbook(ws) as book:
        set_cell(book["english"], "A", "decision", "reject")
        set_cell(book["german"], "A", "decision", "approve")
        set_cell(book["german"], "A", "id", "B")
    with pytest.raises(JobError, match=r"german.*sorted without"):
        ws.apply(name="sheet.xlsx")
    assert ws.open_job().apply("sheet.xlsx", step="english").rejected == 1


def test_the_options_of_review_apply_to_each_step(ws):
    languages = {"prompt": "{{ lang }} {{ english }}", "each": {"lang": ["de", "at"]}}
    start(ws, english={"prompt": "en {{ name }}"}, german=languages)

    def list_ids(target="job.toml", **options):
        *sheets, _ = openpyxl.load_workbook(ws.open_job(target).review("sheet.xlsx", **options))
        return {sheet.title: [cell.value for cell in sheet["A"][1:]] for sheet in sheets}

    assert list_ids("out.parquet", limit=1) == {"english": ["A"], "german": ["A/de"]}
    assert list_ids(where="name == 'moss'") == {"english": ["B"], "german": ["B/de", "B/at"]}
    assert list_ids(where="lang == 'at'") == {"german": ["A/at", "B/at"]}
    with pytest.raises(JobError, match="no such column"):
        list_ids(where="colour == 'red'")
    with pytest.raises(JobError, match='step="english"'):
        ws.review()


def test_the_sheet_of_a_single_job_still_applies_when_it_has_become_a_step(ws):
    write_names(ws, "fern")
    ws.job(id="sku", output="english.parquet", **ENGLISH)
    ws.run()
    with edit_workbook(ws) as book:
        set_cell(book["Review"], "A", "decision", "reject")
    start(ws, ["fern"], keys={"output": "other.parquet"})
    with pytest.raises(JobError, match="another output"):
        ws.apply(name="sheet.xlsx")
    start(ws, ["fern"], english=ENGLISH | {"output": "english.parquet"}, german=GERMAN)
    assert ws.apply(name="sheet.xlsx").rejected == 1 and ws.column("german") == [None]


def test_an_edit_of_a_later_step_is_checked_against_the_earlier_text_and_the_group(ws):
    checks = {"require": ["{{ english }}", "{{ rows[0].name }}"]}
    start(ws, keys={"id": None, "group": "sku"}, english=ENGLISH, german=GERMAN | {"checks": checks})
    result = decide(ws, "german", A={"content": "Meins."}, B={"content": "Gut: en moss #1"})
    assert (result.invalid, result.edited) == (1, 1)


def test_one_page_holds_steps_with_different_fields(ws, page):
    start(ws, ["fern a"], facts=FACTS, slogan={"prompt": "title {{ facts.title }}", "review": "optional"})
    visit(page, ws.review("review.html"))
    page.locator("textarea").nth(1).fill("b\nc")
    page.select_option("#filter", "slogan")
    page.get_by_label("Text", exact=True).fill("Mine.")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(ws.folder / "sheet.csv")
    assert ws.apply().edited == 2
    assert ws.columns("facts", "slogan") == [({"title": "fern", "items": ["b\nc"]}, "Mine.")]


def test_worksheets_get_names_that_excel_accepts():
    names = name_worksheets(["history", "text", "Text", "x" * 32, "x" * 33]).values()
    assert list(names) == ["history (1)", "text", "Text (3)", "x" * 31, "x" * 27 + " (5)"]


# `undo` and `prune`.


def test_a_run_is_undone_in_every_step_and_stays_undone(ws):
    start(ws)
    before = ws.columns("english", "german")
    buy(ws, "rose", "moss")
    result = ws.open_job("out.parquet").undo()
    assert (result.run, result.withdrawn, result.pending, result.steps["german"].withdrawn) == (2, 2, 1, 1)
    assert ws.columns("english", "german") == before and not buy(ws)
    assert ws.undo(2).already_undone


def test_an_approved_text_goes_when_the_one_that_it_was_made_from_is_undone(ws):
    start(ws)
    decide(ws, "english", B="approve")
    decide(ws, "german", A="approve", B="approve")
    result = ws.undo()
    assert (result.withdrawn, result.kept) == (2, 2) and ws.column("german") == [None, "de en moss #1 #1"]


def test_prune_first_finishes_what_a_failed_undo_has_left(ws):
    start(ws)
    buy(ws, "rose", "moss")
    with failing_write(2):
        ws.undo()
    ws.prune()
    assert ws.column("german")[0] == "de en fern #1 #1"


def test_undo_can_be_narrowed_to_one_step(ws):
    start(ws, english=ENGLISH, german=GERMAN, short=SHORT)
    assert ws.open_job().undo(step="german").withdrawn == 2
    assert ws.columns("english", "german", "short")[0] == ("en fern #1", None, None)
    assert ws.undo().run == 1 and ws.column("english") == [None, None]


def test_repeating_an_undo_that_failed_between_two_steps_finishes_it(ws):
    start(ws)
    buy(ws, "rose", "moss")
    with failing_write(2):
        ws.undo()
    assert ws.undo().run == 2 and ws.column("german")[0] == "de en fern #1 #1"


def test_an_undo_without_ids_withdraws_the_later_text_of_the_right_row(ws):
    start(ws, keys={"id": None}, english={"prompt": "en {{ name }}"}, german={"prompt": "de {{ english }}"})
    buy(ws, "rose", "fern", "moss")
    ws.undo()
    assert ws.column("german") == [None, "de en fern #1 #1", "de en moss #1 #1"] and not buy(ws)


def test_no_step_is_undone_if_one_has_lost_its_earlier_texts(ws):
    start(ws)
    buy(ws, "rose", "moss")
    assert ws.open_job().prune(keep=0, step="german").freed_answers == 1
    with pytest.raises(JobError, match=r"german.*was pruned"):
        ws.undo()
    assert ws.run().requests == 0 and ws.column("english")[0] == "en rose #1"
    result = ws.prune()
    assert (result.freed_answers, list(result.steps)) == (1, ["english", "german"])
    (ws.folder / "out.german.parquet.journal").unlink()
    with pytest.raises(JobError, match="lost with the journal"):
        ws.undo()


@pytest.mark.parametrize("step", ["english", "german"])
def test_an_edit_is_tested_by_a_rule_that_reads_the_rows_of_a_group(ws, step):
    ws.input([{"name": name, "size": size} for name, size in [("fern", "small"), ("fern", "tall"), ("moss", "flat")]])
    sizes = "{{ rows | map(attribute='size') | join(' ') }}"
    checks = {"require": "{% for member in rows %}{{ member.size }}\n{% endfor %}"}
    german = {"prompt": "{{ lang }} {{ english }}", "each": {"lang": ["de"]}}
    steps = {"english": {"prompt": f"en {sizes}"}, "german": german}
    ws.job(steps=steps, group="name", review="optional", checks=checks)
    assert ws.run().ok == 2
    suffix = "/de" if step == "german" else ""
    edits = {f"fern{suffix}": {"content": "Only small."}, f"moss{suffix}": {"content": "Quite flat."}}
    result = decide(ws, step, **edits)
    assert (result.edited, [problem.id for problem in result.problems]) == (1, [f"fern{suffix}"])
    assert "tall" in result.problems[0].reason and ws.column(step)[1] == "Quite flat."
