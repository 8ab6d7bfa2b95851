"""`plan`, `preview` and `compare` for a job with steps."""

import json

import pandas as pd
import pytest
from provider import MockAnswer, MockError
from workspace import MODEL, PRICES, product_rows

import bulkgen
from bulkgen import JobError

WRITE = {"prompt": "Write {{ name }}"}
REVIEWED = WRITE | {"review": "required"}
FRENCH = {"prompt": "fr {{ write }}"}
LOCALISE = {"prompt": "{{ lang }} {{ write }}", "each": {"lang": ["fr", "de"]}}
FACTS_SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["herb", "tree"]},
        "title": {"type": "string", "maxLength": 40},
        "story": {"type": "string"},
        "uses": {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 4},
    },
}
FACTS = {"prompt": "Facts {{ name }}", "schema": "facts.json", "params": {"max_tokens": 500}}


@pytest.fixture(autouse=True)
def answers(ws):
    def script(request):
        if not request.prompt.startswith("Facts"):
            return MockAnswer(f"[{request.prompt}]")
        kind = "herb" if int(request.prompt.split()[-1]) % 2 else "tree"
        return MockAnswer(json.dumps({"kind": kind, "title": request.prompt, "story": "Old.", "uses": list("abcde")}))

    ws.provider.script = script
    ws.write("facts.json", json.dumps(FACTS_SCHEMA))


def write_job(ws, rows, job_keys=None, **steps):
    rows = product_rows(rows) if isinstance(rows, int) else rows
    ws.job(rows, **{"id": "sku", "prices": PRICES, "steps": steps} | (job_keys or {}))


def renamed(count, changed):
    return [row | {"name": f"new {n}"} if n < changed else row for n, row in enumerate(product_rows(count))]


def to_send(result):
    return [step.to_send for step in result.steps.values()]


def take_prompts(ws):
    prompts = sorted(request.prompt for request in ws.provider.requests)
    ws.provider.requests.clear()
    return prompts


def assert_plan_is_kept(ws, expected, **options):
    """Check that a plan expects these requests in each step, and that a run then sends as many."""
    plan = ws.plan(**options)
    summary = ws.run(**options)
    assert to_send(plan) == [summary.steps[name].requests for name in plan.steps] == expected
    return plan


@pytest.mark.parametrize("id_column", ["sku", None])
def test_a_plan_counts_the_rows_that_new_and_changed_texts_cause(ws, id_column):
    steps = {"write": WRITE, "localise": LOCALISE, "tag": {"prompt": "Tag {{ sku }} {{ lang }}"}}
    write_job(ws, 4, {"id": id_column}, **steps)
    files = set(ws.folder.iterdir())
    assert (ws.plan().to_send, ws.plan().new, ws.plan().rows) == (20, 8, 8) and set(ws.folder.iterdir()) == files
    assert_plan_is_kept(ws, [4, 8, 8])
    assert (ws.plan().unchanged, ws.plan().cost_usd) == (8, 0)
    ws.input(renamed(5, 1))
    plan = assert_plan_is_kept(ws, [2, 4, 2])
    assert (plan.changed, plan.new, plan.unchanged) == ((2, 2, 6) if id_column else (0, 4, 6))
    # The first texts are still stored, and so is what was made from them.
    ws.input(product_rows(5))
    assert_plan_is_kept(ws, [0, 0, 0])


def test_a_plan_follows_limit_dedupe_and_a_lost_output(ws):
    rows = [row | {"name": f"plant {n % 3}"} for n, row in enumerate(product_rows(6))]
    write_job(ws, rows, {"dedupe": True}, write=WRITE | {"limits": {"limit": 2}}, french=FRENCH)
    assert_plan_is_kept(ws, [2, 2])
    (ws.folder / "out.write.parquet").unlink()
    assert_plan_is_kept(ws, [1, 1])
    ws.lose_journal()
    assert_plan_is_kept(ws, [0, 0])


def test_a_missing_text_is_estimated_from_max_tokens_and_later_from_answers(ws):
    write_job(ws, 10, write=WRITE | {"params": {"max_tokens": 1000}}, french=FRENCH)
    french = ws.plan().steps["french"]
    assert french.prompt_tokens == pytest.approx(10 * 1000, rel=0.1) and "from its max_tokens" in french.basis
    assert french.first_request["messages"][0]["content"] == "fr <text from write>"
    ws.run(step="write", limit=2)
    french = ws.plan().steps["french"]
    assert french.to_send == 10 and french.prompt_tokens < 500 and "from 2 earlier answers" in french.basis


def test_a_schema_s_fields_are_estimated_one_by_one(ws):
    steps = {name: {"prompt": f"{{{{ facts.{name} }}}}"} for name in ("kind", "title", "story")}
    write_job(ws, 10, facts=FACTS, **steps)
    _, kind, title, story = (step.prompt_tokens / 10 for step in ws.plan().steps.values())
    assert kind < title < 60 and 400 < story < 550
    ws.run()
    ws.input(renamed(10, 3))
    assert to_send(ws.plan()) == [3, 3, 3, 3]


def test_a_plan_says_when_an_answer_decides_the_number_of_rows(ws):
    herbs = {"prompt": "Herb {{ name }}", "where": "facts.kind == 'herb'"}
    uses = {"prompt": "Use {{ use }} {{ name }}", "each": {"use": "facts.uses"}}
    write_job(ws, 4, facts=FACTS, herbs=herbs, uses=uses)
    plan = ws.plan()
    assert to_send(plan) == [4, 4, 16] and len(plan.notes) == 2
    assert "keeps 4 such rows" in plan.steps["herbs"].notes[0] and "[each] takes use" in plan.steps["uses"].notes[0]
    ws.run(step="facts", limit=2)
    assert to_send(ws.plan()) == [2, 3, 20]
    ws.run(step="facts")
    assert assert_plan_is_kept(ws, [0, 2, 20]).notes == []


def test_a_placeholder_fails_no_template_and_reaches_no_check(ws):
    ws.write("c.py", "def check(row, answer):\n    assert row['write'].startswith('[')\n")
    second_word = {"prompt": "{{ write.split()[1].upper() }}"}
    write_job(ws, 2, write=WRITE, word=second_word, french=FRENCH | {"check": "c.py:check"})
    plan = ws.plan()
    assert to_send(plan) == [2, 0, 2] and not plan.invalid and "leaves out 2 rows" in plan.notes[0]
    ws.run()
    ws.input(renamed(2, 1))
    assert ws.plan().steps["french"].to_send == 1


def test_rows_that_need_an_editor_first_are_planned_separately(ws):
    write_job(ws, 3, write=REVIEWED, localise=LOCALISE, short={"prompt": "Shorten {{ localise }}"})
    assert assert_plan_is_kept(ws, [3, 0, 0]).after_review.to_send == 12
    ws.decide(P0="approve")
    assert assert_plan_is_kept(ws, [0, 2, 2]).after_review.to_send == 8
    ws.decide(P1="approve", P2="approve")
    assert assert_plan_is_kept(ws, [0, 4, 4]).after_review is None


def test_a_plan_for_one_step_expects_nothing_from_the_others(ws):
    write_job(ws, 3, write=WRITE, french=FRENCH)
    assert list(assert_plan_is_kept(ws, [1], step="write", limit=1).steps) == ["write"]
    plan = assert_plan_is_kept(ws, [1], step="french")
    assert (plan.new, plan.skipped) == (1, 2) and "skips 2 rows" in plan.notes[0]


def test_a_plan_reports_the_refusal_that_the_run_gives(ws):
    write_job(ws, 110, write=WRITE, french=FRENCH)
    ws.run()
    ws.input(renamed(110, 60))
    assert ws.plan().guard is None
    write_job(ws, renamed(110, 60), write=WRITE, french={"prompt": "French {{ write }}"})
    assert ws.plan().guard == ws.refusal()
    write_job(ws, renamed(110, 110), write=WRITE, french=FRENCH)
    assert ws.plan(step="french").guard == ws.refusal(step="french")
    write_job(ws, 110, write=WRITE, renamed=FRENCH)
    assert ws.plan().guard == ws.refusal()


def test_a_plan_compares_the_total_with_what_is_left_of_the_budget(ws):
    keys = {"params": {"max_tokens": 100}, "limits": {"budget": 0.003, "budget_per": "day"}}
    write_job(ws, 2, keys, write=WRITE, french=FRENCH)
    assert ws.plan(step="write").fits_budget and ws.plan().fits_budget is False
    ws.open_job(step="write").run()
    assert " of $0.003" in ws.plan().budget and ws.plan(token_budget=10).fits_budget is False


@pytest.mark.parametrize("id_column", ["sku", None])
def test_a_preview_follows_each_row_and_the_run_reuses_it(ws, id_column):
    write_job(ws, 4, {"id": id_column}, write=WRITE, localise=LOCALISE, short={"prompt": "Cut {{ localise }}"})
    preview = ws.preview(2)
    assert [row.content for row in preview.rows] == ["[Cut [fr [Write plant 1]]]", "[Cut [de [Write plant 3]]]"]
    assert (preview.requests, preview.remaining.to_send) == (6, 14) and not list(ws.folder.glob("*.parquet"))
    assert ws.preview(2).requests == 0
    assert_plan_is_kept(ws, [2, 6, 6])
    assert [(run.run, run.command) for run in ws.runs()] == [(1, "preview"), (2, "preview"), (3, "run")]


def test_what_a_preview_made_from_a_draft_is_published_only_after_that_draft(ws):
    write_job(ws, 1, write=REVIEWED, french=FRENCH)
    ws.run()
    ws.decide(P0="approve")
    ws.run()
    ws.input(renamed(1, 1))
    assert ws.preview().rows[0].content == "[fr [Write new 0]]"
    take_prompts(ws)
    ws.run()
    assert ws.column("french") == ["[fr [Write plant 0]]"]
    ws.decide(P0="approve")
    ws.run()
    assert ws.column("french") == ["[fr [Write new 0]]"] and not take_prompts(ws)


def test_what_a_preview_made_from_a_rejected_draft_is_never_published(ws):
    write_job(ws, 1, write=REVIEWED, french=FRENCH)
    ws.preview()
    ws.run()
    ws.decide(P0={"content": "Mine."})
    assert ws.column("french") == [None]
    ws.run()
    assert ws.column("french") == ["[fr Mine.]"]


def test_a_preview_prefers_rows_that_reach_every_step(ws):
    write_job(ws, 9, write=WRITE, french=FRENCH | {"where": "stock > 6"})
    assert [row.id for row in ws.preview(2).rows] == ["P7", "P8"]
    write_job(ws, 9, write=WRITE | {"where": "stock > 0"}, tag={"prompt": "Tag {{ sku }}", "where": "stock == 0"})
    statuses = [[step.status for step in row.steps.values()] for row in ws.preview(2).rows]
    assert statuses == [["skipped", "ok"], ["ok", "skipped"]]


def test_a_preview_takes_its_lists_from_the_answers_that_it_bought(ws):
    write_job(ws, 1, facts=FACTS, uses={"prompt": "Use {{ use }}", "each": {"use": "facts.uses"}})
    preview = ws.preview(3)
    assert take_prompts(ws) == ["Facts plant 0", "Use a", "Use b", "Use c"] and preview.remaining.to_send == 2
    assert preview.to_arrow()["facts"][0]["kind"].as_py() == "tree"


def test_a_failed_row_is_previewed_only_in_the_steps_that_do_not_need_it(ws):
    write_job(ws, 1, write=WRITE, french=FRENCH, tag={"prompt": "Tag {{ sku }}"})
    ws.provider.script = lambda request: MockError(400, "nope") if request.prompt.startswith("Write") else None
    preview = ws.preview()
    assert [step.status for step in preview.rows[0].steps.values()] == ["failed", "skipped", "ok"]
    assert (preview.exit_code, preview.to_arrow()["error_step"].to_pylist()) == (3, ["write"])


def test_a_preview_sends_nothing_if_a_later_step_is_wrong(ws):
    write_job(ws, 2, write=WRITE, french={"prompt": "{{ write }} {{ colour }}"})
    with pytest.raises(JobError, match=r"Step french: .*colour"):
        ws.preview()
    assert not ws.provider.requests


def test_one_budget_covers_a_whole_preview(ws):
    keys = {"params": {"max_tokens": 1000}, "limits": {"token_budget": 3900}}
    write_job(ws, 5, keys, write=WRITE, french=FRENCH, short={"prompt": "Cut {{ french }}"})
    ws.provider.script = lambda request: MockAnswer(usage={"completion_tokens": 1000})
    preview = ws.preview(2)
    assert (preview.stopped, preview.requests) == ("budget", 3) and preview.stop_message.startswith("Step french")
    assert [row.steps["short"].status for row in preview.rows] == ["pending"] * 2


def test_a_preview_of_one_step_uses_the_texts_that_exist(ws):
    write_job(ws, 6, write=REVIEWED, french=FRENCH)
    with pytest.raises(JobError, match="No row has a text from write"):
        ws.preview(step="french")
    ws.preview(2, step="write")
    take_prompts(ws)
    assert list(ws.preview(step="french").steps) == ["french"]
    assert take_prompts(ws) == ["fr [Write plant 1]", "fr [Write plant 4]"]


def test_a_preview_of_a_data_frame_keeps_its_index(ws):
    frame = pd.DataFrame({"name": ["fern", "moss"]}, index=["a", "b"])
    write_job(ws, 1, {"id": None}, write=WRITE, localise=LOCALISE)
    table = ws.preview(2, input=frame).to_pandas()
    assert list(table.columns)[5:] == ["write", "localise", "name", "lang"]
    assert table["localise"].to_dict() == {"a": "[fr [Write fern]]", "b": "[de [Write moss]]"}


def test_a_comparison_needs_a_step_and_published_texts(ws):
    def compare(**options):
        return bulkgen.compare(ws.open_job(), 2, model=[MODEL, "Amara Quick"], **options)

    write_job(ws, 3, write=REVIEWED, french=FRENCH)
    with pytest.raises(JobError, match="Name one of write, french"):
        compare()
    ws.run()
    take_prompts(ws)
    with pytest.raises(JobError, match=r'run\(step="write", limit=20\)`, and have an editor'):
        compare(step="french")
    ws.decide(P1="approve")
    with pytest.raises(JobError):
        compare(step="french", page="out.parquet")
    assert [candidate.ok for candidate in compare(step="french").candidates] == [1, 1]
    assert take_prompts(ws) == ["fr [Write plant 1]"] * 2 and "leave out 2 rows" in ws.warnings
    assert ws.column("french") == [None] * 3 and ws.run().requests == 0


def test_the_command_line_prints_each_step_and_the_totals(ws):
    write_job(ws, 2, {"limits": {"budget": 1}}, write=REVIEWED, french=FRENCH)
    printed = ws.cli("plan", "job.toml").stdout
    assert all(text in printed for text in ("Step french", "All steps", "Later     2 rows", "Budget"))
    assert "P1\n  write\n    [Write plant 1]\n  french\n    [fr [" in ws.cli("preview", "job.toml", "-n", 1).stdout
    assert ws.json("preview", "job.toml", "-n", 1)["rows"][0]["steps"]["write"]["content"] == "[Write plant 1]"


@pytest.mark.parametrize(("answer", "items"), [("a, b, c", "write.split(',')"), ('["a", "b", "c"]', "write")])
def test_a_list_in_a_plain_text_is_estimated_from_earlier_answers(ws, answer, items):
    ws.provider.script = lambda request: MockAnswer(answer)
    write_job(ws, 3, write=WRITE, use={"prompt": "Use {{ item }}", "each": {"item": items}})
    assert "Step use" in ws.plan().notes[0]
    ws.run(step="write", limit=1)
    assert_plan_is_kept(ws, [2, 9])


def test_groups_and_samples_are_planned_and_previewed(ws):
    rows = [row | {"family": f"F{n % 3}"} for n, row in enumerate(product_rows(6))]
    ws.provider.script = lambda request: MockAnswer(f"{request.prompt} #{request.occurrence}")
    write_job(ws, rows, {"id": None, "group": "family"}, write=WRITE | {"samples": 2}, localise=LOCALISE)
    assert to_send(ws.plan()) == [6, 12]
    assert [row.id for row in ws.preview(3).rows] == ["F0/1/fr", "F1/2/de", "F2/1/fr"]
    assert_plan_is_kept(ws, [3, 9])


def test_rows_in_an_open_batch_lead_to_rows_in_the_later_steps(ws, batches):
    keys = {"provider": batches.name, "params": {"max_tokens": 50}, "limits": {"wait": 0}}
    batches.keeps_batches_open = True
    write_job(ws, 3, keys, write=WRITE | {"batch": True}, french=FRENCH)
    ws.run()
    plan = ws.plan()
    assert (plan.in_batches, to_send(plan)) == (3, [0, 3])
    assert [step.status for step in ws.preview(1).rows[0].steps.values()] == ["pending", "skipped"]


def test_invalid_rows_are_counted_once_and_are_not_previewed(ws):
    write_job(ws, [*product_rows(2), {"sku": "P1", "name": "again"}, {"name": "no id"}], write=WRITE, french=FRENCH)
    plan = ws.plan()
    assert (plan.rows, plan.new, plan.invalid, to_send(plan)) == (4, 2, 2, [2, 2])
    assert [row.id for row in ws.preview(4).rows] == ["P0", "P1"]
    assert not any("<write" in prompt for prompt in take_prompts(ws))
