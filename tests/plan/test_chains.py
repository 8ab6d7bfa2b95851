"""Jobs that read another job's output: what they skip, what they withdraw, and what their columns are called."""

import pytest
from msgspec.structs import astuple
from provider import MockAnswer, MockError

import bulkgen
from bulkgen.records import OldRowState
from bulkgen.text import encode_json

pytestmark = pytest.mark.usefixtures("numbered")

PLANTS = [{"sku": "A", "name": "fern", "body": "green"}, {"sku": "B", "name": "moss", "body": "soft"}]


def first_job(ws, rows=PLANTS, **keys):
    ws.job(rows, **{"id": "sku", "prompt": "{{ name }}", "review": "optional"} | keys)


def next_job(ws, name="de", input="out.parquet", **keys):
    ws.job(name=f"{name}.toml", input=input, output=f"{name}.parquet", **{"prompt": name + " {{ content }}"} | keys)


def run_all(ws, *names):
    return sum(ws.run(f"{name}.toml").requests for name in ("job", "de", *names))


def german(ws):
    return ws.column("content", "de.parquet")


def rename_fern(ws):
    ws.input([PLANTS[0] | {"name": "ivy"}, PLANTS[1]])


def fail_from_now_on(provider):
    provider.script = lambda request: MockError(400, "odd_row")


@pytest.fixture
def chain(ws, numbered):
    first_job(ws)
    next_job(ws)
    run_all(ws)


@pytest.mark.usefixtures("chain")
def test_a_translation_is_withdrawn_with_its_source(ws, maybe_lose_journal):
    ws.decide(A="reject")
    for _ in range(2):
        maybe_lose_journal()
        assert ws.run("de.toml").requests == 0
        assert german(ws) == [None, "de moss #1 #1"]


@pytest.mark.usefixtures("chain")
@pytest.mark.parametrize("sees_the_gap", [True, False])
def test_it_does_not_stand_in_for_the_translation_of_the_next_text(ws, provider, maybe_lose_journal, sees_the_gap):
    ws.decide(A="reject")
    if sees_the_gap:
        ws.run("de.toml")
    rename_fern(ws)
    ws.run()
    maybe_lose_journal()
    fail_from_now_on(provider)
    assert ws.run("de.toml").failed == 1
    assert german(ws)[0] is None


@pytest.mark.usefixtures("chain")
def test_the_translation_of_a_text_that_was_only_replaced_stays(ws, provider, maybe_lose_journal):
    rename_fern(ws)
    ws.run()
    fail_from_now_on(provider)
    for _ in range(2):
        maybe_lose_journal()
        assert ws.run("de.toml").stale == 1
        assert german(ws)[0] == "de fern #1 #1"


@pytest.mark.usefixtures("chain")
def test_an_undo_brings_back_the_earlier_translation_for_free(ws):
    rename_fern(ws)
    run_all(ws)
    ws.undo()
    assert ws.run("de.toml").requests == 0
    assert german(ws)[0] == "de fern #1 #1"


def test_an_editor_s_translation_is_withheld_until_there_is_a_new_text(ws, maybe_lose_journal):
    first_job(ws)
    next_job(ws, review="optional")
    run_all(ws)
    job = ws.open_job("de.toml")
    sheet = job.review("de.csv")
    sheet.write_bytes(sheet.read_bytes().replace(b"de fern #1 #1", b"Farn"))
    job.apply("de.csv")
    ws.decide(A="reject")
    ws.run("de.toml")
    assert german(ws)[0] is None
    maybe_lose_journal()
    rename_fern(ws)
    assert run_all(ws) == 1
    assert (german(ws)[0], ws.column("stale", "de.parquet")[0]) == ("Farn", True)


def test_an_editor_s_translation_is_withheld_while_the_earlier_job_has_gone_back(ws, maybe_lose_journal):
    first_job(ws)
    next_job(ws, review="optional")
    run_all(ws)
    rename_fern(ws)
    run_all(ws)
    job = ws.open_job("de.toml")
    sheet = job.review("de.csv")
    sheet.write_bytes(sheet.read_bytes().replace(b"de ivy #1 #1", b"Efeu"))
    job.apply("de.csv")
    ws.undo()
    assert ws.run("de.toml").requests == 0
    assert german(ws)[0] == "de fern #1 #1"
    maybe_lose_journal()
    ws.input([PLANTS[0] | {"name": "oak"}, PLANTS[1]])
    assert run_all(ws) == 1
    assert (german(ws)[0], ws.column("stale", "de.parquet")[0]) == ("Efeu", True)


def test_a_summary_of_a_group_is_withdrawn_with_any_of_its_sources(ws, provider):
    first_job(ws)
    next_job(ws, group="'all'", prompt="{% for plant in rows %}{{ plant.content }};{% endfor %}")
    run_all(ws)
    ws.decide(B="reject")
    fail_from_now_on(provider)
    ws.run("de.toml")
    assert german(ws) == [None]


@pytest.mark.usefixtures("chain")
def test_an_output_that_a_kill_kept_a_rejection_from_is_refused(ws, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bulkgen.commands.support.rewrite.rewrite_output", lambda session: None)
        ws.decide(A="reject")
    assert "out.parquet may hold withdrawn texts" in ws.refusal("de.toml")
    # A third job reads the second job's output, and finds the first job's decisions by following the chain.
    next_job(ws, "short", input="de.parquet")
    assert "out.parquet may hold withdrawn texts" in ws.refusal("short.toml")


@pytest.mark.usefixtures("chain")
def test_a_row_that_is_skipped_upstream_keeps_its_text_and_is_not_sent(ws):
    first_job(ws, where="name != 'moss'")
    next_job(ws, prompt="Auf Deutsch: {{ content }}")
    assert run_all(ws) == 1
    assert (ws.column("status", "de.parquet")[1], german(ws)[1]) == ("skipped", "de moss #1 #1")


@pytest.mark.usefixtures("chain")
def test_each_prefix_goes_one_job_further_back(ws):
    next_job(ws, "short", input="de.parquet")
    ws.run("short.toml")
    row = ws.rows("short.parquet")[0]
    assert (row["input_content"], row["input_input_content"]) == ("de fern #1 #1", "fern #1")


def test_numbered_ids_carry_over_without_identifying_rows(ws):
    first_job(ws, id=None, review=None, samples=2, prompt="{{ name }} {{ sample }}")
    next_job(ws)
    run_all(ws)
    ws.input([{"name": "yew"}, *PLANTS])
    assert run_all(ws) == 4
    assert ws.column("id", "de.parquet") == ws.column("id") == ["1/1", "1/2", "2/1", "2/2", "3/1", "3/2"]


def test_a_field_that_was_renamed_is_not_mistaken_for_bulkgen_s_column(ws, provider):
    provider.script = lambda request: MockAnswer('{"status": "rare"}')
    ws.write("schema.json", '{"properties": {"status": {"type": "string"}}}')
    first_job(ws, schema="schema.json")
    ws.run()
    next_job(ws, prompt="{{ row.Status }}")
    assert "output_status" in ws.refusal("de.toml")
    next_job(ws, prompt="{{ output_status }}")
    next_job(ws, "short", input="de.parquet", where="status == 'ok'")
    assert run_all(ws, "short") == 4


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "pandas", "dicts"])
def test_an_export_or_a_table_is_chained_like_the_output(ws, provider, form):
    first_job(ws)
    summary = ws.run()
    next_job(ws, model="Amara Quick")

    def convert():
        if form in ("pandas", "dicts"):
            return summary.to_pandas() if form == "pandas" else summary.to_arrow().to_pylist()
        return ws.open_job().export(f"copy.{form}")

    bulkgen.run(ws.at("de.toml"), input=convert())
    ws.decide(A="reject")
    assert bulkgen.run(ws.at("de.toml"), input=convert()).skipped == 1
    assert german(ws) == [None, "de moss #1 #1"]


def test_the_first_job_s_text_coming_back_in_the_feed_is_no_change_for_later_jobs(ws):
    first_job(ws, each={"tone": ["dry", "warm"]}, fill={"body": "{% if tone == 'warm' %}{{ content }}{% endif %}"})
    next_job(ws, prompt="de {{ content }} {{ body }}")
    next_job(ws, "short", input="de.parquet", prompt="{{ content }} {{ body }}")
    run_all(ws, "short")
    ws.fill()
    ws.input([plant | {"body": line["body"]} for plant, line in zip(PLANTS, ws.table("shop.csv"), strict=True)])
    assert run_all(ws, "short") == 0


def fill_german(ws, source="in.jsonl"):
    ws.open_job("de.toml", input=source).fill("shop.csv")
    return ws.table("shop.csv")


def test_fill_leaves_out_a_withdrawn_text_even_if_the_later_jobs_have_not_run(ws):
    first_job(ws)
    next_job(ws, "middle")
    next_job(ws, input="middle.parquet", fill={"body": "{{ content }}"})
    for name in ("job", "middle", "de"):
        ws.run(f"{name}.toml")
    ws.input([plant | line for plant, line in zip(PLANTS, fill_german(ws), strict=True)])
    ws.decide(A="reject")
    assert [line["body"] for line in fill_german(ws)] == ["green", "de middle moss #1 #1 #1"]


@pytest.mark.usefixtures("chain")
def test_fill_keeps_a_text_whose_source_was_only_replaced(ws):
    next_job(ws, fill={"body": "{{ content }}"})
    rename_fern(ws)
    ws.run()
    assert fill_german(ws)[0]["body"] == "de fern #1 #1"


def test_fill_matches_the_feed_by_the_first_job_s_group_and_each(ws):
    first_job(ws, id=None, group="sku", each={"tone": ["dry", "warm"]}, prompt="{{ tone }} {{ name }}")
    next_job(ws, fill={"{{ tone }}": "{{ content }}"})
    run_all(ws)
    assert fill_german(ws)[1] == {"sku": "B", "dry": "de dry moss #1 #1", "warm": "de warm moss #1 #1"}


def test_fill_refuses_a_cell_that_an_earlier_job_prints_but_only_in_that_job_s_feed(ws):
    first_job(ws, prompt="{{ body }}")
    next_job(ws, fill={"body": "{{ content }}"})
    run_all(ws)
    ws.input(PLANTS, "copy.jsonl")
    for source in ("in.jsonl", "copy.jsonl"):
        with pytest.raises(bulkgen.JobError, match='cannot write "body"'):
            fill_german(ws, source)
    ws.input([{"sku": "A", "body": "grün"}], "other_shop.jsonl")
    assert fill_german(ws, "other_shop.jsonl") == [{"sku": "A", "body": "de green #1 #1"}]


@pytest.mark.parametrize("id_column", ["sku", None])
def test_the_guard_does_not_keep_withdrawn_texts_published(ws, monkeypatch, id_column):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    first_job(ws, id=id_column, review=None)
    next_job(ws)
    run_all(ws)
    ws.undo()
    ws.run("de.toml")
    assert german(ws) == [None, None]


@pytest.mark.usefixtures("chain")
def test_a_third_job_follows_the_first_even_if_the_second_has_not_run(ws):
    next_job(ws, "short", input="de.parquet")
    ws.run("short.toml")
    ws.decide(A="reject")
    ws.run("short.toml")
    assert ws.column("content", "short.parquet") == [None, "short de moss #1 #1 #1"]


WHOLE_ROW_PROMPTS = [
    {"prompt": "{{ row | tojson }}"},
    {"prompt": "{% for name, value in row.items() %}{{ name }}={{ value }} {% endfor %}"},
    {"prompt": "{{ rows | tojson }}", "group": "'all'"},
]


@pytest.mark.parametrize("keys", [*WHOLE_ROW_PROMPTS, {"prompt": "{{ row }}"}])
def test_a_prompt_of_the_whole_row_leaves_out_the_private_column(ws, provider, keys):
    first_job(ws, fill={"body": "{{ content }}"})
    next_job(ws, **keys)
    run_all(ws)
    assert "moss #1" in provider.requests[-1].prompt + provider.requests[-2].prompt
    assert not any("bulkgen_state" in request.prompt for request in provider.requests)
    ws.fill()
    assert run_all(ws) == 0


def old_state(state):
    return astuple(OldRowState("done", state.hash, state.request_template))


@pytest.mark.parametrize("keys", WHOLE_ROW_PROMPTS)
@pytest.mark.parametrize("length", [7, 11])
def test_an_answer_to_a_prompt_that_had_the_private_column_is_kept(ws, monkeypatch, maybe_lose_journal, keys, length):
    first_job(ws, fill={"body": "{{ content }}"})
    next_job(ws, **keys)
    with monkeypatch.context() as patch:
        patch.setattr("bulkgen.io.columns.STATE_COLUMN", None)
        patch.setattr("bulkgen.output.rows.encode_json", lambda state: encode_json(old_state(state)[:length]))
        run_all(ws)
    before = german(ws)
    assert "bulkgen_state" in before[0]
    (ws.folder / "out.parquet").unlink()
    ws.run()
    ws.fill()
    maybe_lose_journal()
    assert ws.run("de.toml").requests == 0 and german(ws) == before


@pytest.mark.parametrize("source", ["texts", "texts/*.parquet"])
def test_later_jobs_look_back_through_a_folder_of_outputs(ws, source):
    first_job(ws, output="texts/out.parquet")
    next_job(ws, input=source, fill={"body": "{{ content }}"})
    next_job(ws, "short", input="de.parquet")
    run_all(ws, "short")
    ws.decide(A="reject")
    ws.run("short.toml")
    assert ws.column("content", "short.parquet") == [None, "short de moss #1 #1 #1"]
    ws.input([plant | {"id": plant["sku"]} for plant in PLANTS], "feed.jsonl")
    assert [line["body"] for line in fill_german(ws, "feed.jsonl")] == ["de moss #1 #1"]


@pytest.mark.usefixtures("chain")
def test_a_glob_of_outputs_that_hold_withdrawn_texts_is_refused(ws):
    next_job(ws, "short", input="d*.parquet")
    ws.decide(A="reject")
    assert "de.parquet holds texts that an earlier job has withdrawn" in ws.refusal("short.toml")
    ws.run("de.toml")
    assert ws.run("short.toml").ok == 1


@pytest.mark.parametrize("collect", ["run", "cancel"])
def test_an_open_batch_does_not_bring_back_the_translation_of_a_rejected_text(ws, batches, maybe_lose_journal, collect):
    batches.script = lambda request: MockAnswer(f"{request.prompt} #{request.occurrence}")
    ws.batch_job(PLANTS, id="sku", prompt="{{ name }}", review="optional")
    ws.run()
    ws.batch_job(name="de.toml", input="out.parquet", output="de.parquet", prompt="de {{ content }}")
    batches.keeps_batches_open = True
    assert ws.run("de.toml", wait=0).stopped == "batch"
    ws.decide(A="reject")
    maybe_lose_journal()
    batches.keeps_batches_open = False
    if collect == "cancel":
        ws.open_job("de.toml").cancel()
        assert german(ws)[0] is None
    ws.run("de.toml")
    assert german(ws)[0] is None and german(ws)[1].startswith("de moss #1")
