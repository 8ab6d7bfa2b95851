"""Tests what `fill` does when a shop has respelled a generated text, or a merchant has edited it."""

import csv
import io

import pytest

from bulkgen.state.cell_hashes import hash_spelling, hash_wording

pytestmark = pytest.mark.usefixtures("numbered")


class Shop:
    """A shop with two plants, which exports after every change."""

    def __init__(self, ws, respell=str, **keys):
        self.ws = ws
        self.respell = respell
        self.rows = {name: {"code": name, "name": name, "blurb": "green", "tip": "water"} for name in ("fern", "moss")}
        self.edit()
        self.configure(**keys)

    def configure(self, **keys):
        defaults = {"input": "in.csv", "id": "code", "prompt": "{{ name }}", "fill": {"blurb": "{{ content }}"}}
        self.ws.job(**defaults | keys)

    def edit(self, **cells):
        self.rows["fern"] |= cells
        text = io.StringIO()
        csv.writer(text).writerows([self.rows["fern"].keys(), *(row.values() for row in self.rows.values())])
        self.ws.write("in.csv", text.getvalue())

    def changes(self):
        lines = csv.DictReader(io.StringIO(self.ws.fill(only_changed=True, all_columns=False)))
        return {line.pop("code"): line for line in lines}

    def night(self):
        """Run the job, import the changes, and return the codes that were imported."""
        self.ws.run()
        changes = self.changes()
        for code, cells in changes.items():
            self.rows[code] |= {name: self.respell(text) for name, text in cells.items()}
        self.edit()
        return list(changes)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("Sun & shade", "Sun &amp;amp; shade"),
        ("A<br>B", "<p>A<BR />\r\nB</p>"),
        ("<b>Tall</b> fern", '<strong class="x">Tall</strong>&nbsp;fern'),
        ('It\'s "tall" - very...', "It&#8217;s “tall” \u2013 very…"),
        ("A\nB's", "A\\nB\\'s"),
        ("Cafe\u0301 <5 cm", "Caf&eacute; &lt;5 cm"),
        ("- Tall", "'- Tall"),
        ("Tall", "<!-- wp:paragraph -->\n<p>Tall</p>\n<!-- /wp:paragraph -->"),
        ("<p>Tall</p>", "<style>#page > p{margin:0}</style><div>&lt;p&gt;Tall&lt;/p&gt;</div>"),
        ("Tall", "<![CDATA[Tall]]>"),
        ("shade, fern,hardy, fern", "fern, hardy, shade"),
    ],
)
def test_a_respelled_text_has_the_same_wording(ours, theirs):
    assert hash_wording(ours) == hash_wording(theirs)


@pytest.mark.parametrize("first, second", [("Tall.", "Tall!"), ("tall", "Tall"), ("<5 >2", "<6 >2"), ("<hr>", "")])
def test_other_words_are_another_wording(first, second):
    assert hash_wording(first) != hash_wording(second)


def test_the_stored_hashes_never_change():
    assert (hash_wording("<p>By  hand</p>"), hash_spelling(" Byhand\n")) == ("4759f85440f0", "4759f85440f0")


def test_a_respelled_text_is_not_bought_or_imported_again_and_can_be_withdrawn(ws, provider, maybe_lose_journal):
    shop = Shop(ws, "<p>{}</p>".format, prompt="{{ name }} {{ blurb }}", review="optional")
    shop.night()
    maybe_lose_journal()
    assert (shop.night(), len(provider.requests)) == ([], 2)
    assert "<p>fern green #1</p>" in ws.fill(all_columns=False)
    ws.decide(fern="reject")
    assert shop.changes() == {"fern": {"blurb": "green"}}


@pytest.mark.parametrize("respell", [str, "<p>{}</p>".format])
@pytest.mark.parametrize("correction", ["fern#1", "<b>fern</b> #1"])
def test_a_small_correction_is_written_until_it_is_imported(ws, respell, correction, maybe_lose_journal):
    shop = Shop(ws, respell, review="optional")
    shop.night()
    ws.decide(fern={"content": correction})
    assert shop.changes() == {"fern": {"blurb": correction}}
    maybe_lose_journal()
    assert [shop.night(), shop.night()] == [["fern"], []]


def test_a_text_that_only_adds_markup_to_the_original_is_imported_once(ws):
    shop = Shop(ws, fill={"blurb": "<p>{{ row.blurb }}</p>"})
    assert [shop.night(), shop.night()] == [["fern", "moss"], []]


@pytest.mark.parametrize("fills_first", [True, False])
@pytest.mark.parametrize("prompt", ["{{ name }}", "{{ name }} {{ blurb }}", "{{ row }}"])
def test_an_edit_stays_until_the_facts_change(ws, prompt, fills_first, maybe_lose_journal):
    shop = Shop(ws, prompt=prompt)
    shop.night()
    for words in ("Mine", "Mine again"):
        shop.edit(blurb=words)
        if fills_first:
            assert shop.changes() == {}
        maybe_lose_journal()
        assert shop.night() == []
    shop.edit(name="bracken")
    assert shop.night() == ["fern"]


@pytest.mark.parametrize("runs_first", [True, False])
def test_a_retry_replaces_an_edit_that_no_fill_has_seen(ws, runs_first, maybe_lose_journal):
    shop = Shop(ws, prompt="{{ name }} {{ blurb }}")
    shop.night()
    shop.edit(blurb="Mine")
    if runs_first:
        ws.run()
    ws.retry(ids=["fern"])
    maybe_lose_journal()
    assert shop.changes() == {"fern": {"blurb": ws.column("content")[0]}}


@pytest.mark.parametrize("prompt", ["{{ name }}", "{{ name }} {{ blurb }}"])
def test_a_feed_whose_values_all_change_at_once_is_filled_over(ws, prompt):
    shop = Shop(ws, prompt=prompt)
    shop.rows["ivy"] = shop.rows["moss"] | {"code": "ivy", "name": "ivy"}
    for blurb in ("green", "dark green", "brown"):
        for row in shop.rows.values():
            row["blurb"] = blurb
        shop.edit()
        ws.run()
        assert list(shop.changes()) == ["fern", "moss", "ivy"]


@pytest.mark.parametrize("runs_first", [True, False])
def test_a_correction_of_the_only_imported_text_stays(ws, runs_first, maybe_lose_journal):
    shop = Shop(ws, fill={"blurb": "Keep this {{ content }} in the shade, and water it daily."})
    ws.run()
    shop.edit(blurb=shop.changes()["fern"]["blurb"].replace("daily", "weekly"))
    maybe_lose_journal()
    if runs_first:
        ws.run()
    assert list(shop.changes()) == ["moss"]


def test_a_withdrawn_text_that_never_came_back_is_replaced_with_the_feed_s_value(ws, maybe_lose_journal):
    shop = Shop(ws, review="optional")
    ws.run()
    ws.fill()
    ws.decide(fern="reject")
    for blurb in ("green", "brown"):
        shop.edit(blurb=blurb)
        maybe_lose_journal()
        assert ws.fill(all_columns=False).splitlines()[1:] == [f"fern,{blurb}", "moss,moss #1"]
        assert shop.changes()["fern"] == {"blurb": blurb}


def test_an_edit_of_the_only_product_stays_when_another_is_added(ws):
    shop = Shop(ws)
    moss = shop.rows.pop("moss")
    shop.edit()
    shop.night()
    shop.rows["moss"] = moss
    shop.edit(blurb="Mine")
    ws.run()
    assert list(shop.changes()) == list(shop.changes()) == ["moss"]


def test_an_edit_stays_when_the_answer_to_it_is_approved_later(ws):
    shop = Shop(ws, prompt="{{ name }} {{ blurb }}", review="required")
    ws.run()
    ws.decide(fern="approve", moss="approve")
    shop.night()
    shop.edit(blurb="Mine")
    assert shop.night() == []
    ws.decide(fern="approve")
    assert shop.night() == []


def test_an_edit_stays_when_the_answer_to_it_is_undone(ws):
    shop = Shop(ws, prompt="{{ name }} {{ blurb }}")
    shop.night()
    shop.edit(blurb="Mine")
    shop.night()
    ws.open_job().undo()
    assert shop.changes() == {}


def test_an_edit_stays_when_a_template_or_another_edit_changes_its_text(ws):
    fill = {"tip": "{{ content }} {{ row.tip }}", "blurb": "{{ content }}"}
    shop = Shop(ws, prompt="{{ name }} {{ blurb }}", fill=fill)
    shop.night()
    for cells in ({"tip": "My tip"}, {"blurb": "Mine"}):
        shop.edit(**cells)
        assert shop.night() == []


def test_an_edit_stays_when_only_another_cell_s_text_changes(ws):
    shop = Shop(ws, fill={"blurb": "{{ content[:4] }}", "tip": "{{ content }}"})
    shop.night()
    shop.edit(blurb="Mine")
    shop.night()
    ws.retry(ids=["fern"])
    assert shop.changes() == {"fern": {"blurb": "Mine", "tip": "fern #2"}}


def test_a_text_that_was_withdrawn_for_a_while_does_not_replace_an_edit(ws):
    shop = Shop(ws)
    shop.night()
    shop.edit(blurb="Mine")
    shop.configure(where="name == 'moss'")
    shop.night()
    shop.configure()
    assert shop.night() == []


def create_shop(ws, template, has_steps):
    """Return a shop that has imported its first texts. In the template, ANSWER stands for the model's text."""
    keys = {"prompt": None, "steps": {"text": {"prompt": "{{ name }}"}}} if has_steps else {}
    fill = {"blurb": template.replace("ANSWER", "text" if has_steps else "content")}
    shop = Shop(ws, fill=fill, review="optional", **keys)
    assert shop.night() == ["fern", "moss"]
    return shop


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize("decision", ["reject", {"content": "Nothing to say"}])
def test_a_withdrawn_text_leaves_the_shop_although_its_replacement_prints_nothing(ws, decision, has_steps):
    shop = create_shop(ws, "{% if '#1' in ANSWER %}{{ ANSWER }}{% endif %}", has_steps)
    ws.decide(fern=decision)
    ws.run()
    assert shop.changes() == {"fern": {"blurb": "green"}}
    ws.lose_journal()
    assert [shop.night(), shop.night()] == [["fern"], []]


@pytest.mark.parametrize("has_steps", [False, True])
def test_a_text_that_was_only_replaced_stays_when_its_template_prints_nothing(ws, has_steps):
    shop = create_shop(ws, "{% if row.name != 'old fern' %}{{ ANSWER }}{% endif %}", has_steps)
    shop.edit(name="old fern")
    assert shop.night() == []
    ws.prune()
    assert (shop.night(), shop.rows["fern"]["blurb"]) == ([], "fern #1")
