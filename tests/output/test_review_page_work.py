"""The review page never loses or misapplies an editor's work."""

import json

import pytest
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer
from workspace import prompt_rows

BLOCK_STORAGE = """for (const name of ["localStorage", "sessionStorage"])
  Object.defineProperty(window, name, { get() { throw new DOMException("Blocked", "SecurityError"); } });"""
FILL_STORAGE = """for (let size = 1 << 22, index = 0; size; index++)
  try { localStorage.setItem(`other ${index}`, "x".repeat(size)); } catch { size >>= 1; }"""


def start(ws, page, count=4):
    ws.job(prompt_rows(count), review="required", on_change="redo")
    ws.run()
    visit(page, ws.review("review.html"))


def change_texts(ws, count=4):
    ws.input([row | {"prompt": f"new {row['prompt']}"} for row in prompt_rows(count)])
    ws.run()


def card(page, row_id):
    return page.locator(".row").filter(has=page.get_by_role("heading", name=row_id, exact=True))


def text_box(page, row_id):
    return card(page, row_id).locator(".editor textarea").first


def click(page, row_id, name):
    card(page, row_id).get_by_role("button", name=name, exact=True).click()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def reload(page):
    page.reload()
    page.wait_for_selector("body.ready")


def forget_everything(page):
    page.evaluate("localStorage.clear(); Storage.prototype.setItem = () => {}; sessionStorage.clear()")
    reload(page)


def save(ws, page, name="saved.csv"):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(ws.folder / name)
    assert download.value.suggested_filename in page.inner_text("#announcement")
    return {line["id"]: line for line in ws.table(name)}


def load(ws, page, name="saved.csv"):
    page.evaluate("announceAndKeep()")
    page.set_input_files("#load-file", ws.folder / name)
    return page.wait_for_selector("#announcement:not(:empty)").inner_text()


def tally(page):
    """Return the numbers of undecided, approved, edited and rejected texts."""
    return tuple(int(part.split()[0]) for part in page.inner_text("#tally").split(", "))


def focused_id(page):
    return page.evaluate("document.activeElement.closest('.row')?.row.id")


def warns_before_closing(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_a_bulk_approval_says_what_it_covers_and_is_one_step_to_undo(ws, page):
    rows = [{"sku": f"q{n}", "kind": "Tools" if n < 70 else "Tools for children"} for n in range(75)]
    ws.job(rows, id="sku", prompt="{{ sku }} {{ kind }}", review="required")
    ws.run()
    visit(page, ws.review("review.html"))
    page.get_by_label("Column of filter 1").select_option("kind")
    page.get_by_label("Value of kind").select_option("Tools (70)")
    card(page, "q0").locator(".editor-note").fill("Ask the buyer")
    click(page, "q1", "Reject")
    assert page.inner_text("#approve-all") == "Approve 68 undecided texts"
    page.click("#approve-all")
    assert "Approved 68 texts" in page.inner_text("#announcement") and tally(page) == (6, 68, 0, 1)
    assert "1 text with a problem, a note" in page.inner_text("#announcement")
    page.click("#undo")
    assert tally(page) == (74, 0, 0, 1) and page.inner_text("#announcement") == "Undone: Approved 68 texts."
    page.click("#redo")
    assert tally(page) == (6, 68, 0, 1)


def test_stray_letters_are_announced_and_can_be_undone_even_after_a_reload(ws, page):
    start(ws, page)
    text_box(page, "q0").fill("")
    page.keyboard.type("Mine")
    press(page, "Escape", "j", "a")
    assert page.inner_text("#announcement") == "Approved q1."
    page.keyboard.type("are you")
    assert tally(page) == (0, 2, 1, 1)
    reload(page)
    press(page, *["Control+z"] * 4)
    assert tally(page) == (3, 0, 1, 0) and focused_id(page) == "q1"
    press(page, "Control+z")
    assert tally(page) == (4, 0, 0, 0) and not warns_before_closing(page)
    press(page, "Control+Shift+z")
    assert text_box(page, "q0").input_value() == "Mine"


def test_a_reload_keeps_the_place_and_a_key_means_one_thing(ws, page):
    start(ws, page, 70)
    press(page, *"j" * 56, "a", "k")
    reload(page)
    assert focused_id(page) == "q55"
    press(page, "a")
    assert tally(page) == (69, 1, 0, 0) and focused_id(page) == "q56"
    press(page, "r", "Escape", "r", "Escape")
    assert tally(page) == (68, 1, 0, 1)
    # The card leaves the list at the reload, so the place is the next one.
    page.select_option("#filter", "undecided")
    card(page, "q20").focus()
    press(page, "a", "k")
    reload(page)
    assert focused_id(page) == "q21"
    # A key that is held down approves one text, and one that is pressed far from the card approves none.
    for _ in range(3):
        page.keyboard.down("a")
    page.keyboard.up("a")
    page.evaluate("scrollBy(0, 3000)")
    press(page, "a")
    assert tally(page) == (66, 3, 0, 1)


def test_a_copy_under_another_name_has_its_own_place_and_steps_to_undo(ws, page):
    start(ws, page)
    press(page, "j", "a")
    visit(page, ws.write("copy.html", (ws.folder / "review.html").read_bytes()))
    assert focused_id(page) is None and page.is_disabled("#undo")
    visit(page, ws.folder / "review.html")
    assert focused_id(page) == "q1" and page.is_enabled("#undo")


def test_an_edit_that_would_be_refused_is_counted_and_named_on_saving(ws, page):
    start(ws, page)
    text_box(page, "q1").fill("")
    press(page, "Escape", "a")
    assert "cannot be approved" in page.inner_text("#announcement") and focused_id(page) == "q1"
    save(ws, page)
    assert "have to correct 1 text" in page.inner_text("#announcement")
    page.select_option("#filter", "to correct")
    assert visible_row_ids(page) == ["q1"] and page.inner_text("#tally").endswith("1 to correct")


def test_the_keyboard_shows_the_top_of_a_tall_card(ws, provider, page):
    provider.script = lambda request: MockAnswer(f"{request.prompt}\n" * 60)
    start(ws, page)
    for key in "jjjkk":
        press(page, key)
        bar = page.locator("#saving").bounding_box()
        assert 0 <= card(page, focused_id(page)).bounding_box()["y"] - bar["y"] - bar["height"] < 200


def test_a_rewrite_is_kept_beside_a_changed_text_and_is_saved_only_if_it_is_chosen(ws, page):
    start(ws, page)
    text_box(page, "q0").fill(UNSAFE_HTML)
    text_box(page, "q1").fill("Second thoughts")
    click(page, "q2", "Approve")
    text_box(page, "q3").fill("Of a row that goes")
    change_texts(ws, 3)
    visit(page, ws.review("review.html"))
    assert tally(page) == (3, 0, 0, 0) and UNSAFE_HTML in card(page, "q0").locator(".earlier").inner_text()
    assert "Of a row that goes" in page.text_content("#elsewhere") and page.is_disabled("#undo")
    page.click("#approve-all")
    assert list(save(ws, page)) == ["q2"] and "leaves out 2 rewrites" in page.inner_text("#announcement")
    page.click("#show-earlier")
    assert visible_row_ids(page) == ["q0", "q1"]
    click(page, "q0", "Use my rewrite")
    click(page, "q1", "Discard it")
    assert page.locator(".earlier").count() == 0
    page.click("#undo")
    assert "Second thoughts" in card(page, "q1").inner_text()
    save(ws, page)
    assert ws.apply(name="saved.csv").problems == [] and ws.column("content")[:2] == [UNSAFE_HTML, None]


def test_an_edit_is_corrected_in_the_same_page_and_an_older_file_is_outdated(ws, page):
    start(ws, page)
    text_box(page, "q0").fill("First")
    click(page, "q1", "Approve")
    save(ws, page, "first.csv")
    assert ws.apply(name="first.csv").edited == 1
    text_box(page, "q0").fill("Second")
    click(page, "q2", "Approve")
    save(ws, page, "second.csv")
    page.click("#undo")
    assert warns_before_closing(page)
    save(ws, page, "third.csv")
    assert ws.apply(name="third.csv").edited == 1 and ws.apply(name="second.csv").outdated == 1
    assert ws.columns("content", "review")[::2] == [("Second", "edited"), (None, None)]


def test_decided_texts_show_their_decision_and_are_not_saved_again(ws, page):
    start(ws, page)
    text_box(page, "q0").fill("Mine")
    click(page, "q1", "Approve")
    save(ws, page)
    ws.apply(name="saved.csv")
    visit(page, ws.review("review.html", with_decided=True))
    assert page.locator(".earlier").count() == 0
    ws.decide(q0={"content": "A colleague's"}, q2="approve")
    visit(page, ws.review("review.html", with_decided=True))
    assert page.locator(".earlier").count() == 0
    forget_everything(page)
    assert tally(page) == (1, 2, 1, 0) and not warns_before_closing(page)
    assert "edited" in card(page, "q0").locator("header").inner_text()
    page.click("#approve-all")
    click(page, "q1", "Reject")
    assert {row_id: line["decision"] for row_id, line in save(ws, page).items()} == {"q1": "reject", "q3": "approve"}


def test_a_saved_file_brings_the_work_to_another_browser(ws, page):
    start(ws, page)
    text = '=1, "two";\nthree'
    text_box(page, "q0").fill(text)
    click(page, "q1", "Approve")
    click(page, "q2", "Reject")
    card(page, "q3").locator(".editor-note").fill("- Is it hardy?")
    assert warns_before_closing(page) and page.inner_text("#unsaved") == "4 not saved"
    lines = save(ws, page)
    assert not warns_before_closing(page) and "4 texts" in page.inner_text("#announcement")
    forget_everything(page)
    assert tally(page) == (4, 0, 0, 0) and "Loaded the work on 4 texts" in load(ws, page)
    page.click("#undo")
    assert tally(page) == (4, 0, 0, 0) and "Loaded the work on 4 texts" in load(ws, page)
    assert text_box(page, "q0").input_value() == text and not warns_before_closing(page)
    assert save(ws, page) == lines
    assert ws.apply(name="saved.csv").problems == [] and ws.review()[-1]["note"] == "'- Is it hardy?"
    change_texts(ws)
    visit(page, ws.review("review.html", with_decided=True))
    forget_everything(page)
    assert "changed after" in load(ws, page) and not page.inner_text("#unsaved")


def test_loading_keeps_newer_work_and_what_the_file_replaces(ws, page):
    start(ws, page)
    text_box(page, "q0").fill("First")
    click(page, "q1", "Approve")
    click(page, "q2", "Approve")
    older = save(ws, page, "older.csv")
    text_box(page, "q0").fill("Second")
    click(page, "q1", "Clear decision")
    newer = save(ws, page, "newer.csv")
    assert newer["q0"]["seen"].startswith(older["q0"]["seen"] + "-") and newer["q2"] == older["q2"]
    assert newer["q1"]["decision"] == "" and "same or newer work for 3 texts" in load(ws, page, "older.csv")
    assert text_box(page, "q0").input_value() == "Second" and tally(page) == (2, 1, 1, 0)
    forget_everything(page)
    text_box(page, "q0").fill("Typed here")
    assert "It replaced what you had here for 1 text" in load(ws, page, "newer.csv")
    assert text_box(page, "q0").input_value() == "Second" and "Typed here" in page.inner_text(".earlier")


def test_a_sheet_loads_and_other_files_change_nothing(ws, page):
    start(ws, page)
    lines = ws.review()
    lines[0]["content"] = "From a sheet"
    lines[1]["decision"] = "Rejected"
    ws.write("sheet.csv", "".join(";".join(cells) + "\n" for cells in [lines[0], *(line.values() for line in lines)]))
    assert "on 2 texts" in load(ws, page, "sheet.csv") and tally(page) == (2, 0, 1, 1)
    ws.write("feed.csv", "sku,name\nA,tee\n")
    ws.write("cut.csv", 'id,content,decision,note,seen\nq2,"Half a')
    for name in ("feed.csv", "cut.csv", ws.review("sheet.xlsx")):
        assert load(ws, page, name).startswith("Nothing was loaded")
    ws.write("other.csv", f"id,content,decision,note,seen\nq2,Text,approve,,seen-000000{lines[2]['seen'][11:]}\n")
    assert "also has 1 text" in load(ws, page, "other.csv") and tally(page) == (2, 0, 1, 1)


def test_two_tabs_keep_each_others_work(ws, page):
    start(ws, page)
    with page.expect_popup() as popup:
        page.evaluate("void open(location.href, '_blank', 'noopener')")
    other = popup.value
    other.wait_for_selector("body.ready")
    text_box(page, "q0").fill("Mine")
    click(other, "q1", "Approve")
    page.wait_for_selector("#tally:has-text('1 approved')")
    page.keyboard.type(" too")
    other.wait_for_function("() => document.querySelector('.editor textarea').value === 'Mine too'")
    text_box(page, "q2").fill("Here")
    other.wait_for_selector("#tally:has-text('2 edited')")
    text_box(other, "q2").fill("There")
    page.wait_for_function("() => getWork(viewer.rows[2]).cells[0] === 'There'")
    page.click("#undo")
    assert "another tab" in page.inner_text("#announcement")
    assert [line["content"] for line in save(ws, page).values()][::2] == ["Mine too", "There"]
    other.wait_for_selector("#unsaved:empty", state="attached")


@pytest.mark.parametrize("storage", ["blocked", "full"])
def test_without_storage_the_page_says_so_and_still_saves(ws, page, storage):
    if storage == "blocked":
        page.add_init_script(BLOCK_STORAGE)
    start(ws, page)
    if storage == "full":
        # If an init script uses the storage, Chromium sometimes keeps none of that page's changes to it.
        page.evaluate(FILL_STORAGE)
    text_box(page, "q0").fill("Mine")
    click(page, "q1", "Approve")
    assert page.is_visible("#storage-error") and warns_before_closing(page)
    assert list(save(ws, page)) == ["q0", "q1"]
    reload(page)
    load(ws, page)
    assert tally(page) == (2, 1, 1, 0)
    if storage == "full":
        page.evaluate("localStorage.removeItem('other 0')")
        click(page, "q2", "Approve")
        assert page.is_hidden("#storage-error")
        reload(page)
        assert tally(page) == (1, 2, 1, 0)


def test_work_that_a_page_of_version_0_2_left_is_taken_over_once(ws, page):
    start(ws, page)
    tokens = page.evaluate("viewer.rows.map((row) => row.token)")
    changed = tokens[2][:27] + "0" * 12 + tokens[2][39:]
    work = {tokens[0]: {"cells": ["Old"]}, tokens[1]: {"decision": "reject", "note": "Dull"}, changed: {"cells": ["B"]}}
    page.evaluate("(work) => localStorage.setItem(`bulkgen review ${PAGE.token}`, work)", json.dumps(work))
    reload(page)
    assert tally(page) == (2, 0, 1, 1) and card(page, "q2").locator(".earlier").is_visible()
    text_box(page, "q0").fill("New")
    reload(page)
    lines = save(ws, page)
    assert (lines["q0"]["content"], lines["q1"]["note"], len(lines)) == ("New", "Dull", 2)


def test_a_bulk_approval_leaves_an_edit_whose_row_has_changed(ws, page):
    start(ws, page)
    ws.decide(q1={"content": "It is 11 cm long."})
    change_texts(ws)
    visit(page, ws.review("next.html"))
    page.click("#approve-all")
    assert sorted(save(ws, page)) == ["q0", "q2", "q3"]
