"""How a later step gets its rows from the input and from the texts of the earlier steps."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, MockError
from workspace import PRICES, WorkspaceJob, product_rows

import bulkgen
from bulkgen.output.step_texts import earlier_id
from bulkgen.records import AWAITS_STEP, SKIPPED, decode_row_state, digest

PLANTS = [{"sku": "A", "name": "fern", "size": 1}, {"sku": "B", "name": "moss", "size": 2}]
ENGLISH = {"prompt": "en {{ name }}"}
GERMAN = {"prompt": "de {{ english }}"}
FACTS_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "note": {"type": "string"}, "items": {"type": "array"}},
}
FACTS = {"prompt": "facts {{ name }}", "schema": "facts.json"}


def reply(request):
    """Repeat the prompt in brackets. A prompt such as "facts fern" gets JSON that is made from its words."""
    if not request.prompt.startswith("facts"):
        return MockAnswer(f"[{request.prompt}]")
    title, *items = request.prompt.split()[1:]
    return MockAnswer(json.dumps({"items": items, "title": title}))


@pytest.fixture(autouse=True)
def _echo(ws):
    ws.provider.script = reply
    ws.write("facts.json", json.dumps(FACTS_SCHEMA))


def write_job(ws, rows=PLANTS, keys=None, **steps):
    ws.job(rows, steps=steps, **{"id": "sku"} | (keys or {}))


class StepJob(WorkspaceJob):
    step = ""

    def _load_config(self, options):
        return super()._load_config(options).steps[self.step]


def step_job(ws, name):
    """Return one step as a job by itself, so that a test decides what the other steps have seen."""
    job = StepJob(ws, "job.toml", {})
    job.step = name
    return job


def run(ws, *names):
    """Run the named steps or all of them, and return the prompts that were sent."""
    count = len(ws.provider.requests)
    for name in names or ws.load().steps:
        step_job(ws, name).run()
    return sorted(request.prompt for request in ws.provider.requests[count:])


def read(ws, step, *columns):
    return [tuple(row[name] for name in columns) for row in ws.rows(f"out.{step}.parquet")]


def fail_on(ws, *prompts):
    ws.provider.script = lambda request: MockError(400, "odd_row") if request.prompt in prompts else reply(request)


def test_a_later_step_prints_the_earlier_text_and_copies_it(ws, maybe_lose_journal):
    write_job(ws, english=ENGLISH, german=GERMAN, tags={"prompt": "tags {{ sku }}"})
    assert len(run(ws)) == 6
    assert read(ws, "german", "id", "english", "content")[0] == ("A", "[en fern]", "[de [en fern]]")
    assert "english" not in ws.rows("out.tags.parquet")[0]
    maybe_lose_journal()
    ws.input([PLANTS[0] | {"name": "ivy"}, PLANTS[1]])
    assert run(ws) == ["de [en ivy]", "en ivy"]


def test_a_waiting_row_is_told_from_one_that_where_skips(ws):
    write_job(ws, english=ENGLISH, german=GERMAN | {"where": "size == 1"}, long={"prompt": "x", "where": "english"})
    assert run(ws, "german", "long") == []
    assert read(ws, "german", "status") == [("skipped",)] * 2
    for step, expected in [("german", [AWAITS_STEP, SKIPPED]), ("long", [AWAITS_STEP] * 2)]:
        assert [decode_row_state(state).exclusion for (state,) in read(ws, step, "bulkgen_state")] == expected
    assert not ws.warnings.count("blank")


def test_a_row_that_an_earlier_step_skips_keeps_its_later_text(ws):
    write_job(ws, english=ENGLISH, german=GERMAN)
    run(ws)
    write_job(ws, english=ENGLISH | {"where": "size == 2"}, german=GERMAN)
    assert run(ws) == []
    assert read(ws, "german", "status", "content")[0] == ("skipped", "[de [en fern]]")


@pytest.mark.parametrize("text", ["TRUE", "12.0", "#N/A"])
def test_an_earlier_text_is_not_read_as_a_cell_of_a_csv_file(ws, text):
    ws.write("in.csv", "sku,name\nA,fern\n")
    ws.provider.script = lambda request: MockAnswer(text)
    write_job(ws, None, {"input": "in.csv"}, english=ENGLISH, german=GERMAN)
    assert f"de {text}" in run(ws)


def test_only_a_changed_field_is_bought_again(ws):
    write_job(ws, facts=FACTS, title={"prompt": "t {{ facts.title }}{{ facts.note }}"}, all={"prompt": "a {{ facts }}"})
    assert 'a {"title":"fern","note":null,"items":[]}' in run(ws)
    ws.input([PLANTS[0] | {"name": "fern tall"}, PLANTS[1]])
    assert [prompt[0] for prompt in run(ws)] == ["a", "f"]
    facts = {"title": "fern", "note": None, "items": '["tall"]'}
    assert read(ws, "title", "status", "stale", "facts")[0] == ("ok", False, facts)


def test_a_check_sees_steps_that_the_row_does_not_wait_for(ws):
    ws.write("rules.py", "def check(row, answer):\n    return None if row['english'] is None else row['english']\n")
    write_job(ws, english=ENGLISH, tags={"prompt": "tags", "check": "rules.py:check", "limits": {"repairs": 0}})
    fail_on(ws, "en fern")
    run(ws)
    assert read(ws, "tags", "status", "error_message") == [("ok", None), ("failed", "[en moss]")]


@pytest.mark.parametrize(
    "keys",
    [
        {"system": "{{ english }}"},
        {"where": "not english.startswith('x')"},
        {"system": "{{ row.get('english', 'none') }}"},
        {"checks": {"forbid": ["{{ english }}"]}},
        {"judge": {"criteria": "Like {{ english }}"}},
    ],
)
def test_any_template_makes_a_step_wait(ws, keys):
    write_job(ws, english=ENGLISH, other={"prompt": "{{ sku }}"} | keys)
    assert run(ws, "other") == []


def test_a_whole_row_leaves_out_the_steps_that_no_template_names(ws):
    write_job(ws, PLANTS[:1], english=ENGLISH, other={"prompt": "{{ row | tojson }}"})
    assert [json.loads(prompt) for prompt in run(ws)[1:]] == PLANTS[:1]


def test_lists_multiply_the_rows_of_all_later_steps(ws):
    write_job(
        ws,
        [{"sku": "A/1", "name": "fern", "lang": "la"}],
        english=ENGLISH | {"samples": 2},
        local={"prompt": "{{ lang }} {{ english }} {{ sample }}", "each": {"lang": ["de", "fr"]}},
        tags={"prompt": "tags {{ input_lang }} {{ lang }}"},
    )
    assert len(run(ws)) == 10
    assert read(ws, "tags", "id", "content") == [
        (f"A/1/{sample}/{lang}", f"[tags la {lang}]") for sample in (1, 2) for lang in ("de", "fr")
    ]


def test_a_list_can_come_from_an_earlier_answer(ws, maybe_lose_journal):
    rows = [PLANTS[0] | {"name": "fern sun soil"}, PLANTS[1], {"sku": "C", "name": "ivy sun"}]
    write_job(
        ws,
        rows,
        facts=FACTS,
        tips={"prompt": "tip {{ topic }}", "each": {"topic": "facts.items"}},
        local={"prompt": "{{ lang }} {{ tips }}", "each": {"lang": ["de"]}},
    )
    fail_on(ws, "facts ivy sun")
    run(ws)
    statuses = [("A/sun/de", "ok"), ("A/soil/de", "ok"), ("B", "skipped"), ("C", "skipped")]
    assert read(ws, "local", "id", "status") == statuses
    maybe_lose_journal()
    ws.input([PLANTS[0] | {"name": "fern soil water"}, *rows[1:]])
    assert run(ws) == ["de [tip water]", "facts fern soil water", "tip water"]


def test_an_id_gives_the_id_in_an_earlier_step():
    null = digest(None)[:10]
    assert earlier_id("a/b/sun/de", ["sun", "de"], 1) == "a/b/sun"
    assert earlier_id("a/b/sun", ["sun", None], 0) == "a/b"
    assert earlier_id("a/b", [None, None], 1) == "a/b"
    assert earlier_id(f"a/{null}~2", [None, None], 0) == "a"


def test_a_group_s_rows_reach_a_later_step(ws):
    rows = [{"sku": "A", "name": "fern", "size": 1}, {"sku": "A", "size": 2}]
    german = {"prompt": "de {{ english }} {{ rows | map(attribute='size') | join }}"}
    write_job(ws, rows, {"id": None, "group": "sku"}, english=ENGLISH, german=german)
    assert run(ws) == ["de [en fern] 12", "en fern"]


def test_without_ids_a_text_follows_its_row(ws, maybe_lose_journal):
    steps = {"english": ENGLISH, "german": GERMAN, "last": {"prompt": "{{ size }} {{ german }}"}}
    write_job(ws, [*PLANTS, PLANTS[0]], {"id": None}, **steps)
    assert len(run(ws)) == 9
    maybe_lose_journal()
    ws.input([{"name": "ivy", "size": 3}, PLANTS[1] | {"sku": "other"}, PLANTS[0], PLANTS[0], PLANTS[0]])
    assert run(ws, "last") == []
    assert [text for (text,) in read(ws, "last", "german")] == [None, "[de [en moss]]", *["[de [en fern]]"] * 2, None]
    assert len(run(ws)) == 6
    assert read(ws, "last", "id", "content")[0] == ("1", "[3 [de [en ivy]]]")


@pytest.mark.parametrize(
    "values",
    [
        [1.0, "one", None, True, [1.0], {"a": 2}, 10**30, " x\r\n"],
        [1, 2.5, None],
        [{"a": [1, 2.5]}, {"a": []}],
        pa.array([2.1, float("nan")], pa.float32()),
        pa.array([datetime(2020, 1, 1), datetime(2020, 1, 1, 5)], pa.timestamp("s", "Europe/Paris")),
        pa.array(["a", "b"]).dictionary_encode(),
    ],
)
def test_without_ids_a_cell_of_any_type_finds_its_text(ws, values):
    keys = {"id": None}
    if isinstance(values, list):
        ws.input([{"name": value} for value in values])
    else:
        pq.write_table(pa.table({"name": values}), ws.folder / "in.parquet")
        keys["input"] = "in.parquet"
    write_job(ws, None, keys, english=ENGLISH, german=GERMAN)
    run(ws)
    assert read(ws, "german", "english") == read(ws, "english", "content")


def test_a_step_is_not_taken_for_a_column_whose_name_differs_in_case(ws):
    rows = [{"Name": "fern"}]
    write_job(ws, rows, {"id": "name"}, name={"prompt": "en {{ Name }}"}, german={"prompt": "{{ Name }} {{ name }}"})
    run(ws)
    assert read(ws, "german", "id", "content") == [("fern", "[fern [en fern]]")]


def test_a_changed_id_column_joins_no_text_to_another_row(ws):
    rows = [{"sku": "1", "ean": "2", "name": "fern"}, {"sku": "2", "ean": "1", "name": "moss"}]
    write_job(ws, rows, english=ENGLISH, german=GERMAN)
    run(ws, "english")
    write_job(ws, rows, {"id": "ean"}, english=ENGLISH, german=GERMAN)
    run(ws, "german")
    assert read(ws, "german", "name", "english") == [("fern", "[en fern]"), ("moss", "[en moss]")]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"german": GERMAN, "english": ENGLISH}, "has not run by then"),
        ({"english": ENGLISH | {"each": {"word": "english.split()"}}}, "has not run by then"),
        ({"english": ENGLISH, "size": GERMAN}, "both a step and a column"),
        ({"facts": FACTS, "german": {"prompt": "{{ facts.titel | upper }}"}}, 'Did you mean "title"'),
        ({"facts": FACTS, "german": {"prompt": "{{ x }}", "each": {"x": "facts.itmes"}}}, 'Did you mean "items"'),
        ({"facts": FACTS, "german": {"prompt": "{{ x }}", "each": {"x": "facts.itmes[:2]"}}}, 'Did you mean "items"'),
        ({"facts": FACTS, "german": {"prompt": "x", "where": "size and facts.titel != ''"}}, "where uses facts.titel"),
        ({"facts": FACTS, "german": {"prompt": "x", "where": "row.facts.titel.split()"}}, 'Did you mean "title"'),
        ({"english": ENGLISH, "german": {"prompt": "x", "where": "english.score > 3"}}, "has no schema"),
        ({"english": ENGLISH, "german": {"prompt": "{{ english.title }}"}}, "has no schema"),
        ({"english": ENGLISH, "german": {"prompt": "{{ english }} {{ nmae }}"}}, "no row of"),
    ],
)
def test_a_wrong_name_is_refused_before_there_is_any_text(ws, steps, message):
    write_job(ws, **steps)
    with pytest.raises(bulkgen.JobError, match=message):
        [step_job(ws, name).plan() for name in steps]


@pytest.mark.parametrize(
    "where",
    [
        "facts.title.startswith('f')",
        "facts.get('rank', 1)",
        "facts.rank | default(1) > 0",
        "facts.rank is not defined or facts.rank > 0",
    ],
)
def test_a_condition_may_call_a_method_or_allow_for_a_missing_field(ws, where):
    write_job(ws, facts=FACTS, german={"prompt": "de {{ name }}", "where": where})
    run(ws, "facts")
    run(ws, "german")
    assert read(ws, "german", "status")[0] == ("ok",)


def test_a_batch_that_the_budget_cannot_bound_is_refused_before_there_is_any_text(ws):
    keys = {"provider": "openai", "prices": PRICES, "limits": {"budget": 1}}
    write_job(ws, keys=keys, english=ENGLISH, german=GERMAN | {"batch": True})
    with pytest.raises(bulkgen.JobError, match="needs max_tokens"):
        step_job(ws, "german").plan()


def test_the_guard_does_not_count_the_rows_of_a_list_that_an_earlier_answer_has_replaced(ws):
    tips = {"prompt": "tip {{ topic }}", "each": {"topic": "facts.items"}}
    write_job(ws, [{"sku": "A", "name": "fern " + "sun " * 101}], facts=FACTS, tips=tips)
    run(ws)
    write_job(ws, None, facts=FACTS, tips=tips | {"each": {"topic": "facts.items[:0]"}})
    assert "drop 101" in step_job(ws, "tips").plan().guard
    write_job(ws, [{"sku": "A", "name": "fern soil"}], facts=FACTS, tips=tips)
    assert run(ws) == ["facts fern soil", "tip soil"]


@pytest.mark.parametrize("id_column", ["sku", None])
def test_the_guard_counts_a_step_s_own_changes_only(ws, id_column):
    languages = {"prompt": "{{ lang }} {{ english }}", "each": {"lang": ["de", "fr", "it"]}}
    steps = {"english": ENGLISH, "tags": {"prompt": "tags {{ sku }}"}}
    write_job(ws, product_rows(34), {"id": id_column}, **steps, local=languages)
    run(ws)
    ws.input([row | {"name": f"new {row['sku']}"} for row in product_rows(34)])
    run(ws, "english")
    assert step_job(ws, "local").plan().guard is None
    ws.input(product_rows(34))
    run(ws, "english")
    for prompt in ("{{ lang }}, {{ english }}", "{{ lang }} {{ english }} {{ tags }}", "{{ lang }} {{ tags }}"):
        write_job(ws, None, {"id": id_column}, **steps, local=languages | {"prompt": prompt})
        assert "prompt changed" in step_job(ws, "local").plan().guard
    steps["short"] = {"prompt": "short {{ english }}"}
    write_job(ws, None, {"id": id_column}, **steps, local=languages | {"prompt": "{{ lang }} {{ short }}"})
    assert "prompt changed" in ws.refusal()


def test_emptied_fields_of_an_earlier_answer_are_not_a_broken_feed(ws):
    rows = [{"sku": name, "name": f"{name} sun", "size": 1} for name in "ABCD"]
    write_job(ws, rows, facts=FACTS, tips={"prompt": "{{ size }} {{ facts.title }} {{ facts.note }}"})
    ws.provider.script = lambda request: MockAnswer('{"title": "x", "note": "y"}')
    run(ws)
    ws.provider.script = lambda request: MockAnswer('{"title": "x"}')
    ws.input([row | {"name": "new"} for row in rows])
    assert len(run(ws)) == 8
    ws.input([row | {"name": "new", "size": None} for row in rows])
    assert "looks broken" in step_job(ws, "tips").plan().guard


@pytest.mark.parametrize("id_column", ["sku", None])
def test_chained_jobs_become_steps_at_no_cost(ws, id_column, maybe_lose_journal):
    each = {"each": {"tone": ["dry", "warm"]}}
    ws.job(
        [row | {"status": "new"} for row in PLANTS],
        id=id_column,
        output="a.parquet",
        prompt="en {{ name }} {{ tone }}",
        **each,
    )
    ws.run()
    for earlier, name in ["ab", "bc"]:
        ws.job(input=f"{earlier}.parquet", output=f"{name}.parquet", prompt=name + " {{ content }}")
        ws.run()
    maybe_lose_journal()
    write_job(
        ws,
        None,
        {"id": id_column},
        a={"prompt": "en {{ name }} {{ tone }}", "output": "a.parquet"} | each,
        b={"prompt": "b {{ a }}", "output": "b.parquet"},
        c={"prompt": "c {{ b }}", "output": "c.parquet"},
    )
    assert step_job(ws, "c").plan().unchanged == 4
    assert run(ws) == []
    assert ws.column("status", "c.parquet") == ["ok"] * 4


def test_steps_can_read_another_job_s_output(ws):
    ws.job(PLANTS, "first.toml", id="sku", output="first.parquet", prompt="{{ name }}", review="optional")
    ws.run("first.toml")
    keys = {"input": "first.parquet", "id": None}
    write_job(ws, None, keys, english={"prompt": "en {{ content }}"}, german=GERMAN)
    ws.job(name="last.toml", input="out.german.parquet", output="last.parquet", prompt="{{ content }}!")
    assert len(run(ws)) == 4
    first = ws.open_job("first.toml")
    first.review("sheet.csv")
    ws.write("sheet.csv", "\n".join(map(",".join, _reject_first(ws.table("sheet.csv")))))
    first.apply("sheet.csv")
    ws.run("last.toml")
    assert ws.column("content", "last.parquet") == [None, "[[de [en [moss]]]!]"]
    assert run(ws) == []
    assert read(ws, "german", "status", "content") == [("skipped", None), ("ok", "[de [en [moss]]]")]


def _reject_first(lines):
    lines[0]["decision"] = "reject"
    return [lines[0].keys(), *(line.values() for line in lines)]
