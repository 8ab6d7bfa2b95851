"""Tests `fill` for a job with steps, as a shop meets it over several nights."""

import csv
import io
import json

import openpyxl
import pytest
from provider import MockAnswer, MockError

from bulkgen import JobError
from bulkgen.commands.steps import fill as fill_command
from bulkgen.commands.steps.support import update

pytestmark = pytest.mark.usefixtures("numbered")

WRITE = {"prompt": "{{ name }} {{ blurb }}"}
DUTCH = {"prompt": "nl {{ write }} {{ dutch }}"}
BY_LANGUAGE = {"prompt": "{{ lang }} {{ write }}", "each": {"lang": ["dutch", "polish"]}}
FILL = {"blurb": "<p>{{ write }}</p>", "dutch": "{{ translate }}"}
FERN = {"blurb": "<p>fern green #1</p>", "dutch": "nl fern green #1 groen #1"}
ORIGINAL = {"blurb": "green", "dutch": "groen"}
CARD = {"type": "object", "properties": {"title": {"type": "string"}, "uses": {"type": "array"}}}


class Shop:
    """A shop that exports after every change."""

    def __init__(self, ws, steps=None, fill=FILL, names=("fern", "moss"), **keys):
        self.ws = ws
        self.rows = {name: {"code": name, "name": name, **ORIGINAL, "polish": "zielony"} for name in names}
        self.export()
        self.configure(steps or {"write": WRITE, "translate": DUTCH}, fill, **keys)

    def configure(self, steps, fill=FILL, **keys):
        self.ws.job(**{"input": "in.csv", "id": "code", "steps": steps, "fill": fill} | keys)

    def export(self):
        text = io.StringIO()
        writer = csv.DictWriter(text, list({name: None for row in self.rows.values() for name in row}))
        writer.writeheader()
        writer.writerows(self.rows.values())
        self.ws.write("in.csv", text.getvalue())

    def edit(self, code="fern", **cells):
        self.rows[code] |= cells
        self.export()

    def take(self, **options):
        """Import the changes, and return the cells that this has changed, by code."""
        changes = {}
        for line in csv.DictReader(io.StringIO(self.ws.fill(only_changed=True, all_columns=False, **options))):
            row = self.rows[line["code"]]
            changes[row["code"]] = {name: text for name, text in line.items() if text != row.get(name, "")}
            row |= line
        self.export()
        return changes

    def night(self, **options):
        self.ws.run(**options)
        return self.take()

    def decide(self, step, **edits):
        self.ws.open_job(step=step).review("sheet.csv", all=True)
        cells = {row_id: {"decision": edit} if isinstance(edit, str) else edit for row_id, edit in edits.items()}
        self.ws.apply([line | cells.get(line["id"], {}) for line in self.ws.table("sheet.csv")])
        (self.ws.folder / "sheet.csv").unlink()

    def is_settled(self):
        return (self.ws.plan().to_send, self.ws.run().requests, self.take()) == (0, 0, {})


def test_a_shop_goes_through_a_week_of_nights(ws, provider, maybe_lose_journal):
    shop = Shop(ws, {"write": WRITE | {"review": "optional"}, "translate": DUTCH})
    assert shop.night()["fern"] == FERN
    maybe_lose_journal()
    assert shop.is_settled()

    shop.edit(name="ivy")
    assert shop.night() == {"fern": {"blurb": "<p>ivy green #1</p>", "dutch": "nl ivy green #1 groen #1"}}
    maybe_lose_journal()
    shop.decide("write", moss={"content": "Soft & low."})
    assert shop.take() == {"moss": {"blurb": "<p>Soft &amp; low.</p>"}}
    assert shop.night() == {"moss": {"dutch": "nl Soft & low. groen #1"}}

    maybe_lose_journal()
    shop.edit(dutch="Van ons.")
    assert (shop.night(), shop.night()) == ({}, {})
    assert len(provider.requests) == 4 + 2 + 1 + 1


def test_a_stale_translation_stays_in_the_shop_until_there_is_a_new_one(ws, maybe_lose_journal):
    shop = Shop(ws)
    shop.night()
    for name in ("ivy", "rue"):
        shop.edit(name=name)
        ws.run(step="write")
        maybe_lose_journal()
        assert shop.take() == {"fern": {"blurb": f"<p>{name} green #1</p>"}}
        maybe_lose_journal()
        assert shop.take() == {}


def test_a_cell_waits_only_for_the_steps_that_it_names(ws):
    fill = FILL | {"both": "{{ write }} / {{ translate }}", "state": "ready"}
    shop = Shop(ws, {"write": WRITE | {"review": "required"}, "translate": DUTCH}, fill)
    assert shop.night() == {}
    shop.decide("write", fern="approve")
    assert shop.take() == {"fern": {"blurb": FERN["blurb"], "state": "ready"}}
    assert shop.night() == {"fern": {"dutch": FERN["dutch"], "both": f"fern green #1 / {FERN['dutch']}"}}


def test_a_rejection_takes_the_text_and_its_translations_out_of_the_shop(ws, maybe_lose_journal):
    fill = {"blurb": "{{ write }}", "{{ lang }}": "{{ translate }}"}
    shop = Shop(ws, {"write": WRITE | {"review": "optional"}, "translate": BY_LANGUAGE}, fill)
    assert shop.night()["fern"] == {
        "blurb": "fern green #1",
        "dutch": "dutch fern green #1 #1",
        "polish": "polish fern green #1 #1",
    }
    shop.decide("write", fern="reject")
    maybe_lose_journal()
    assert shop.take() == {"fern": ORIGINAL | {"polish": "zielony"}}
    assert shop.night()["fern"]["polish"] == "polish fern green #2 #1"


def test_a_failed_language_does_not_take_another_out_of_a_column_that_they_share(ws, provider):
    provider.script = lambda request: MockError(400) if "polish moss" in request.prompt else MockAnswer(request.prompt)
    fill = {"dutch": "{% if lang == 'dutch' %}{{ translate }}{% endif %}"}
    shop = Shop(ws, {"write": WRITE, "translate": BY_LANGUAGE}, fill)
    assert shop.night()["moss"] == {"dutch": "dutch moss green"}
    assert shop.night() == {}


def test_the_columns_of_a_withdrawn_list_get_their_values_back(ws, provider):
    card = json.dumps({"title": "A <fern>", "uses": ["dutch", "polish"]})
    provider.script = lambda request: MockAnswer(card if request.prompt == "fern green" else request.prompt)
    ws.write("card.json", json.dumps(CARD))
    steps = {
        "card": WRITE | {"schema": "card.json", "review": "optional"},
        "tip": {"prompt": "Tip on {{ use }}", "each": {"use": "card.uses"}},
    }
    shop = Shop(ws, steps, {"blurb": "<b>{{ card.title }}</b>", "{{ use }}": "{{ tip }}"}, names=["fern"])
    assert shop.night()["fern"] == {
        "blurb": "<b>A &lt;fern&gt;</b>",
        "dutch": "Tip on dutch",
        "polish": "Tip on polish",
    }
    assert shop.is_settled()
    shop.decide("card", fern="reject")
    assert shop.take() == {"fern": ORIGINAL | {"polish": "zielony"}}


def test_a_cell_that_moves_to_a_new_step_keeps_its_text_until_that_is_withdrawn(ws):
    write = WRITE | {"review": "optional"}
    shop = Shop(ws, {"write": write}, {"blurb": "{{ write }}"})
    shop.night()
    trim = {"prompt": "trim {{ write }}", "review": "required"}
    shop.configure({"write": write, "trim": trim}, {"blurb": "{{ trim }}"})
    assert shop.night() == {}
    shop.decide("write", fern="reject")
    assert shop.take() == {"fern": {"blurb": "green"}}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_new_step_sees_the_original_values_and_keeps_them_when_the_others_go(ws, provider, is_first):
    shop = Shop(ws)
    shop.night()
    old_steps = {"write": WRITE, "translate": DUTCH}
    tags = {"tags": {"prompt": "tags {{ name }} {{ blurb }} {{ dutch }}"}}
    shop.configure(tags | old_steps if is_first else old_steps | tags)
    assert ws.plan().to_send == 2
    ws.run()
    assert sorted(request.prompt for request in provider.requests[4:]) == [
        "tags fern green groen",
        "tags moss green groen",
    ]
    shop.configure(tags, None)
    ws.lose_journal()
    assert ws.run().requests == 0


def test_reordered_steps_buy_nothing_again(ws, maybe_lose_journal):
    steps = {"write": WRITE, "translate": {"prompt": "nl {{ name }} {{ blurb }} {{ dutch }}"}}
    shop = Shop(ws, steps)
    shop.night()
    maybe_lose_journal()
    shop.configure(dict(reversed(steps.items())))
    assert shop.is_settled()


def test_a_step_that_runs_later_than_the_fill_knows_the_text(ws, maybe_lose_journal):
    shop = Shop(ws, {"write": WRITE, "translate": {"prompt": "nl {{ write }} {{ blurb }}"}})
    assert shop.night(step="write")["fern"] == {"blurb": FERN["blurb"]}
    maybe_lose_journal()
    assert shop.night(step="translate")["fern"] == {"dutch": "nl fern green #1 green #1"}
    assert shop.is_settled()


def test_step_narrows_a_fill_to_the_cells_that_name_it(ws):
    shop = Shop(ws, {"write": WRITE, "translate": DUTCH, "tags": {"prompt": "tags {{ name }}"}})
    ws.run()
    assert ws.fill(all_columns=False, step="translate").splitlines()[1] == f"fern,{FERN['dutch']}"
    assert shop.take(step="translate")["fern"] == {"dutch": FERN["dutch"]}
    assert ws.run().requests == 0
    with pytest.raises(JobError, match='names the step "tags"'):
        ws.fill(step="tags")


def test_the_texts_of_two_single_jobs_stay_known_when_they_become_steps(ws, maybe_lose_journal):
    shop = Shop(ws)
    shop.configure(None, {"blurb": "<p>{{ content }}</p>"}, review="optional", **WRITE)
    chained = {"input": "out.parquet", "output": "nl.parquet", "prompt": "nl {{ content }} {{ dutch }}"}
    ws.job(name="nl.toml", id="code", fill={"dutch": "{{ content }}"}, **chained)
    ws.run()
    ws.run("nl.toml")
    shop.take()
    ws.open_job("nl.toml", input="in.csv").fill("in2.csv", all_columns=True)
    shop.rows = {line["code"]: line for line in ws.table("in2.csv")}
    shop.export()
    assert shop.rows["fern"].items() >= FERN.items()

    maybe_lose_journal()
    steps = {
        "write": WRITE | {"output": "out.parquet", "review": "optional"},
        "translate": DUTCH | {"output": "nl.parquet"},
    }
    shop.configure(steps, output="all.parquet")
    assert (ws.plan().to_send, ws.run().requests) == (0, 0)
    shop.decide("write", fern="reject")
    assert shop.take() == {"fern": ORIGINAL}


@pytest.mark.parametrize("point", ["between the journals", "between the outputs"])
def test_a_fill_that_is_cut_short_writes_no_file_and_is_mended(ws, monkeypatch, point, maybe_lose_journal):
    def copy_to_first_step(merged, journals):
        copy_records(merged, {"write": journals["write"]})
        raise KeyboardInterrupt

    def fail(*_):
        raise KeyboardInterrupt

    copy_records = fill_command.copy_records
    shop = Shop(ws)
    ws.run()
    with monkeypatch.context() as patch:
        if point == "between the journals":
            patch.setattr(fill_command, "copy_records", copy_to_first_step)
        else:
            patch.setattr(update, "_update_step", fail)
        with pytest.raises(KeyboardInterrupt):
            shop.take()
    assert not (ws.folder / "shop.csv").exists()
    maybe_lose_journal()
    assert shop.take()["fern"] == FERN
    maybe_lose_journal()
    assert shop.is_settled()


def test_a_translation_is_not_filled_after_a_rejection_that_reached_only_the_first_step(ws, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    shop = Shop(ws, {"write": WRITE | {"review": "optional"}, "translate": DUTCH})
    ws.run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(update, "_update_step", fail)
        shop.decide("write", fern="reject")
    assert list(shop.take()) == ["moss"]


@pytest.mark.parametrize("first_run", [{}, {"step": "translate"}])
def test_a_shop_s_edit_stays_although_it_changes_an_earlier_step(ws, first_run):
    steps = {"write": {"prompt": "{{ name }} {{ dutch }}"}, "translate": {"prompt": "nl {{ write }}"}}
    shop = Shop(ws, steps, {"dutch": "{{ translate }}"})
    shop.night()
    shop.night()
    shop.edit(dutch="Van ons.")
    assert [shop.night(**first_run), shop.night(), shop.night()] == [{}, {}, {}]
    ws.retry(ids=["fern"], step="translate")
    assert shop.take() == {"fern": {"dutch": "nl fern Van ons. #1 #2"}}


@pytest.mark.parametrize("runs_first", [True, False])
def test_an_export_that_only_the_last_step_s_guard_refuses_is_not_filled(ws, runs_first):
    shop = Shop(ws, names=["fern", "moss", "ivy", "rue"])
    ws.run()
    for code in shop.rows:
        shop.edit(code, dutch="")
    if runs_first:
        ws.refusal()
    for options in ({}, {"step": "write"}):
        with pytest.raises(JobError, match=r"Step translate: .*guard refuses"):
            shop.take(**options)
    assert not (ws.folder / "shop.csv").exists()
    assert len(shop.take(on_change="redo")) == 4


@pytest.mark.parametrize(
    "fill, message",
    [
        ({"blurb": "{{ content }}"}, 'uses "content"'),
        ({"blurb": "{{ write"}, "not valid Jinja"),
        ({"{{ write }}": "{{ write }}"}, "The heading"),
        ({"blurb": "{{ write.title }}"}, "has no schema"),
        ({"blurb": "{{ card.titel }}"}, '"title"'),
        ({"Code": "{{ write }}"}, "matched by it"),
        ({"blurb": "{{ translate }}"}, 'for each "lang"'),
        ({"blurb": "{{ write }} {{ row.colour }}"}, "row.colour"),
    ],
)
def test_a_mistake_in_fill_is_refused_before_anything_is_sent(ws, fill, message):
    ws.write("card.json", json.dumps(CARD))
    Shop(ws, {"write": WRITE, "card": WRITE | {"schema": "card.json"}, "translate": BY_LANGUAGE}, fill)
    assert message in ws.refusal()
    with pytest.raises(JobError, match=message):
        ws.plan()


def test_one_column_takes_the_language_that_where_leaves(ws):
    shop = Shop(ws, {"write": WRITE, "translate": BY_LANGUAGE | {"where": "lang == 'dutch'"}})
    assert shop.night()["fern"]["dutch"] == "dutch fern green #1 #1"


def test_a_file_that_a_row_chooses_cannot_use_a_step_that_the_cell_does_not_wait_for(ws):
    ws.write("fern.txt", "{{ write }} {{ translate }}")
    shop = Shop(ws, fill={"blurb": "{% if write %}{% include row.name ~ '.txt' %}{% endif %}"}, names=["fern"])
    with pytest.raises(JobError, match='uses "translate" only in a file'):
        shop.night()


def test_every_step_of_a_job_with_fill_refuses_chatter(ws, provider):
    chatter = "Sure! Here is the translation: varen"
    provider.script = lambda request: MockAnswer(chatter if request.messages[0]["content"][:2] == "nl" else "Tall.")
    assert Shop(ws).night()["fern"] == {"blurb": "<p>Tall.</p>"}


def test_an_id_with_a_slash_is_not_taken_for_a_row_of_another_product(ws):
    fill = {"blurb": "{{ write }}", "{{ lang }}": "{{ translate }}"}
    shop = Shop(ws, {"write": WRITE, "translate": BY_LANGUAGE}, fill, names=["fern/2", "fern"])
    assert shop.night()["fern/2"]["dutch"] == "dutch fern/2 green #1 #1"
    ws.lose_journal()
    assert shop.is_settled()


def test_a_workbook_of_variants_is_filled_by_group(ws):
    book = openpyxl.Workbook()
    for line in (
        ["Handle", "Title", "Body (HTML)", "Option1 Value"],
        ["fir", "Fir", "tall", "S"],
        ["fir", "", "", "L"],
    ):
        book.active.append(line)
    book.save(ws.folder / "in.xlsx")
    steps = {"write": {"prompt": '{{ Title }} {{ row["Body (HTML)"] }}'}, "translate": BY_LANGUAGE}
    fill = {
        "Body (HTML)": "{% if row.Title %}{{ write }}{% endif %}",
        "Body ({{ lang }})": "{% if row.Title %}{{ translate }}{% endif %}",
    }
    ws.job(input="in.xlsx", group="Handle", steps=steps, fill=fill)
    ws.run()
    path = ws.open_job().fill("out.xlsx", all_columns=True)
    assert list(openpyxl.load_workbook(path).active.values) == [
        ("Handle", "Title", "Body (HTML)", "Option1 Value", "Body (dutch)", "Body (polish)"),
        ("fir", "Fir", "Fir tall #1", "S", "dutch Fir tall #1 #1", "polish Fir tall #1 #1"),
        ("fir", None, None, "L", None, None),
    ]
    path.replace(ws.folder / "in.xlsx")
    assert ws.run().requests == 0


def test_an_editor_sees_the_value_that_the_step_s_own_text_has_replaced(ws):
    Shop(ws).night()
    ws.open_job(step="translate").review("sheet.csv")
    assert ws.table("sheet.csv")[0]["replaces"] == "groen"


def fill_feed(ws):
    """Fill the shop's export from the second job of a chain, and return the first product's line."""
    return ws.open_job("next.toml", input="in.csv").fill("import.csv").read_text().splitlines()[1]


def test_steps_that_follow_another_job_fill_its_feed_and_follow_its_rejections(ws):
    Shop(ws).configure(None, None, review="optional", **WRITE)
    steps = {"write": {"prompt": "trim {{ content }}"}, "translate": BY_LANGUAGE}
    ws.job(
        name="next.toml", input="out.parquet", output="n.parquet", steps=steps, fill={"{{ lang }}": "{{ translate }}"}
    )
    ws.run()
    ws.run("next.toml")
    assert fill_feed(ws) == "fern,dutch trim fern green #1 #1 #1,polish trim fern green #1 #1 #1"
    ws.decide(fern="reject")
    assert fill_feed(ws) == "fern,groen,zielony"


def test_a_job_that_follows_steps_fills_their_feed_unless_a_step_prints_or_refuses_it(ws):
    def follow(fill):
        ws.job(name="next.toml", input="out.parquet", output="n.parquet", prompt="trim {{ translate }}", fill=fill)

    shop = Shop(ws, {"write": WRITE, "translate": BY_LANGUAGE}, None, names=["fern", "moss", "ivy"])
    follow({"{{ lang }}": "{{ content }}"})
    ws.run()
    ws.run("next.toml")
    assert fill_feed(ws) == "fern,trim dutch fern green #1 #1 #1,trim polish fern green #1 #1 #1"
    follow({"blurb": "{% if lang == 'dutch' %}{{ content }}{% endif %}"})
    with pytest.raises(JobError, match='cannot write "blurb"'):
        fill_feed(ws)
    for code in shop.rows:
        shop.edit(code, blurb="")
    ws.refusal()
    with pytest.raises(JobError, match="guard refused"):
        fill_feed(ws)
