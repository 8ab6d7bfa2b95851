"""The commands that the report suggests, each of which is run, and its sections on the job's features."""

import html
import re
import shlex
import shutil
import threading
from contextlib import chdir
from pathlib import Path

import openpyxl
import pytest
from browser import UNSAFE_HTML, open_narrow_page, visit
from click.testing import CliRunner
from judges import give_verdict, is_for_judge, judge_table
from packed import with_packs
from provider import MockAnswer, MockError, make_tool_call
from workspace import PRICES, Workspace, product_rows, prompt_rows

from bulkgen.cli.commands import bulkgen
from bulkgen.cli.console import Console
from bulkgen.errors import uses_flags

CUT = MockAnswer("Cut", "length")
STEPS = {"blurb": {"prompt": "Blurb {{ name }}"}, "dutch": {"prompt": "Dutch {{ blurb }}"}}


def read_suggestions(ws, where="out.parquet"):
    """Write the report. Return a list of each suggestion's precondition and command, by the label of its rows."""
    page = ws.open_job(where).report("page.html").read_text()
    suggestions = {}
    for label, group in re.findall(r'data-label="(.*?)">(.*?)</div>', page, re.DOTALL):
        pairs = re.findall(r'<p>([^<]*)<span class="command"><code[^>]*>(.*?)</code>', group)
        suggestions.setdefault(label, []).extend((html.unescape(text), html.unescape(code)) for text, code in pairs)
    return suggestions


def read_report_text(ws):
    return " ".join(re.sub(r"<[^>]*>", " ", ws.open_job().report("page.html").read_text()).split())


def follow(ws, suggestion):
    """Run a suggested command from a folder that has nothing to do with the job."""
    folder = ws.folder / "elsewhere"
    folder.mkdir(exist_ok=True)
    words = shlex.split(suggestion[1])
    if words[0] == "cd":
        folder = Path(words[1])
        words = words[3:]
    assert words[0] == "bulkgen"
    token = uses_flags.set(True)
    try:
        with chdir(folder):
            result = CliRunner().invoke(bulkgen, words[1:], obj=Console(), catch_exceptions=False)
    finally:
        uses_flags.reset(token)
    assert result.exit_code in (0, 3), result.output
    return folder


def fail_one(provider, reply):
    provider.script = lambda request: reply if request.prompt == "topic 1" else None


def is_complete(ws):
    return set(ws.column("status")) == {"ok"}


# Each suggestion mends its failure.


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"params": {"max_tokens": 300}}, {}),
        ({"params": {"max_completion_tokens": 300}}, {}),
        ({}, {"params": {"max_tokens": 300}}),
        ({}, {"max_tokens": 300}),
        ({"params": {"max_tokens": 9}, "escalate": {"model": "Large", "params": {"max_tokens": 1100}}}, {}),
    ],
)
def test_a_truncated_answer_gets_room_wherever_its_limit_was_set(ws, provider, keys, flags):
    def script(request):
        limit = min(request.body.get(name, 9999) for name in ("max_tokens", "max_completion_tokens"))
        cut = MockAnswer("Cut", "length", usage={"prompt_tokens": 5, "completion_tokens": limit})
        return cut if request.prompt == "topic 1" and limit <= 1100 else None

    provider.script = script
    ws.job(prompt_rows(2), **keys)
    ws.run(**flags)
    follow(ws, read_suggestions(ws)["truncated"][0])
    assert is_complete(ws)
    assert ws.run(**flags).requests == 0


def test_a_slow_answer_gets_more_time(ws, provider):
    gate = threading.Event()
    fail_one(provider, MockAnswer(gate=gate))
    ws.job(prompt_rows(2), limits={"timeout": 0.5, "attempts": 1})
    ws.open_job().run()
    gate.set()
    (suggestion,) = read_suggestions(ws)["timeout"]
    assert suggestion[1].endswith("--timeout 2")
    follow(ws, suggestion)
    assert is_complete(ws)


def test_a_long_tool_loop_gets_more_turns(ws, provider):
    call = MockAnswer(tool_calls=[make_tool_call("c", "look", "{}")], finish_reason="tool_calls")
    provider.script = lambda request: call if len(request.messages) < 6 else MockAnswer("Done")
    ws.write("tools.py", 'def look() -> str:\n    """Look."""\n    return "nothing"\n')
    ws.job(prompt_rows(1), tools=["tools.py:look"], limits={"turns": 2})
    ws.run()
    follow(ws, read_suggestions(ws)["too_many_turns"][0])
    assert is_complete(ws)


@pytest.mark.parametrize(
    ("reply", "code", "index"),
    [
        (MockAnswer("", "content_filter"), "refused", 0),
        (MockError(400, "context_length_exceeded"), "context_length_exceeded", 0),
        (MockError(400, "odd_row"), "odd_row", 1),
    ],
)
def test_a_row_that_must_be_changed_is_sent_after_the_change(ws, provider, reply, code, index):
    fail_one(provider, reply)
    ws.job(prompt_rows(2))
    ws.run()
    suggestion = read_suggestions(ws)[code][index]
    assert "those rows" in suggestion[0]
    ws.input([prompt_rows(1)[0], {"id": "q1", "prompt": "reworded"}])
    follow(ws, suggestion)
    assert is_complete(ws)


@pytest.mark.parametrize(
    ("rows", "code"), [([{"id": "q0", "prompt": "again"}], "duplicate_id"), ([{"id": "q1"}], "invalid_input")]
)
def test_a_bad_row_is_sent_once_it_is_fixed(ws, rows, code):
    ws.job(prompt_rows(1) + rows)
    ws.run()
    (suggestion,) = read_suggestions(ws)[code]
    ws.input(prompt_rows(2))
    follow(ws, suggestion)
    assert is_complete(ws)


@pytest.mark.parametrize("error", [MockError(500, "busy"), MockError(400, "busy")])
def test_a_failure_at_the_provider_is_sent_again(ws, provider, error):
    fail_one(provider, error)
    ws.job(prompt_rows(2))
    ws.run()
    suggestion = read_suggestions(ws)["busy"][0]
    assert suggestion[0].startswith("If ") == (error.status == 400), "a refusal recurs unless something has changed"
    fail_one(provider, None)
    follow(ws, suggestion)
    assert is_complete(ws)


def test_a_failed_check_is_mended_by_a_new_answer_or_by_a_new_rule(ws, provider):
    provider.script = lambda request: MockAnswer("one two three")
    ws.job(prompt_rows(2), checks={"max_words": 2})
    ws.run()
    retry, run, _ = read_suggestions(ws)["invalid_output"]
    provider.script = lambda request: MockAnswer("one" if request.prompt == "topic 0" else "one two three")
    follow(ws, retry)
    assert ws.column("status") == ["ok", "failed"]
    ws.job(checks={"max_words": 3})
    follow(ws, run)
    assert is_complete(ws)


def write_texts(ws, suggestion, text):
    """Follow a suggestion to review, write this text on the first line of the sheet, and apply it."""
    path = follow(ws, suggestion) / "sheet.xlsx"
    workbook = openpyxl.load_workbook(path)
    sheet = workbook.active
    column = [cell.value for cell in sheet[1]].index("content")
    sheet[2][column].value = text
    workbook.save(path)
    ws.open_job().apply(path)


@pytest.mark.parametrize(
    ("reply", "review", "label"),
    [
        (CUT, None, "truncated"),
        (MockAnswer("", "content_filter"), None, "refused"),
        (MockAnswer("one two three"), None, "invalid_output"),
        (MockAnswer("one two three"), "flagged", "waiting"),
    ],
)
def test_an_editor_can_finish_a_row_from_the_suggested_sheet(ws, provider, reply, review, label):
    provider.script = lambda request: reply
    ws.job(prompt_rows(1), checks={"max_words": 2}, review=review)
    ws.run()
    write_texts(ws, read_suggestions(ws)[label][-1], "Mine")
    assert ws.column("content") == ["Mine"]


def test_an_editors_text_that_fails_a_new_rule_is_not_left_to_retry(ws):
    ws.job(prompt_rows(1))
    ws.run()
    ws.decide(q0={"content": "one two three"})
    ws.job(checks={"max_words": 2})
    summary = ws.run()
    assert summary.next_step.endswith('job.review("sheet.xlsx")')
    (suggestion,) = read_suggestions(ws)["invalid_output"]
    write_texts(ws, suggestion, "Mine")
    assert is_complete(ws)


def test_a_judge_that_was_cut_off_gets_room(ws, provider):
    def script(request):
        if is_for_judge(request):
            return give_verdict(request) if request.body.get("max_tokens", 0) > 5000 else CUT
        return None

    provider.script = script
    ws.job(prompt_rows(1), judge=judge_table(params={"max_tokens": 10}))
    ws.run()
    (suggestion,) = read_suggestions(ws)["judge_error"]
    assert "[judge.params]" in suggestion[0]
    ws.job(judge=judge_table(params={"max_tokens": 6000}))
    follow(ws, suggestion)
    assert is_complete(ws)


def test_pending_rows_are_sent_after_a_limit_and_after_an_undo(ws):
    ws.job(prompt_rows(3))
    ws.run(limit=1)
    follow(ws, read_suggestions(ws)["pending"][0])
    assert is_complete(ws)
    ws.undo()
    follow(ws, read_suggestions(ws)["pending"][0])
    assert is_complete(ws)


def test_a_budget_that_the_command_repeats_is_pointed_out(ws):
    ws.job(prompt_rows(2), params={"max_tokens": 50})
    ws.run(token_budget=7)
    ((precondition, command),) = read_suggestions(ws)["pending"]
    assert precondition == "With a higher amount after --token-budget: "
    follow(ws, (precondition, command.replace("--token-budget 7", "--token-budget 7000")))
    assert is_complete(ws)


def test_a_job_that_python_added_to_gets_no_shell_command_that_lacks_the_addition(ws, provider):
    fail_one(provider, MockError(500, "busy"))
    ws.job(prompt_rows(2))
    job = ws.open_job(check=lambda row, text: None, attempts=1)
    job.run()
    ((precondition, call),) = read_suggestions(ws)["busy"]
    fail_one(provider, None)
    assert "Python" in precondition and eval(call, {"job": job}).ok == 2


# Steps


def test_a_command_that_mends_two_steps_is_suggested_once(ws, provider):
    def script(request):
        is_bad = request.prompt in ("Blurb plant 0", "Dutch Blurb plant 1")
        return MockError(400, "odd_row") if is_bad else MockAnswer(request.prompt)

    provider.script = script
    ws.job(product_rows(2), id="sku", steps=STEPS)
    ws.run()
    suggestions = read_suggestions(ws)["odd_row"]
    assert len(suggestions) == len(set(suggestions))
    assert "1 row in blurb and 1 row in dutch" in read_report_text(ws)
    provider.script = lambda request: None
    follow(ws, suggestions[0])
    assert is_complete(ws)


def test_rows_that_wait_for_an_earlier_step_are_not_called_skipped(ws):
    steps = STEPS | {"blurb": STEPS["blurb"] | {"where": "name != 'plant 4'"}}
    ws.job(product_rows(5), id="sku", steps=steps)
    summary = ws.run(limit=1)
    assert (summary.steps["dutch"].skipped, summary.steps["dutch"].awaiting) == (4, 3)
    assert "1 ok 1 skipped 3 waiting for an earlier step" in read_report_text(ws)
    assert "dutch: 1 ok, 1 skipped, 3 waiting for an earlier step" in ws.cli("status", "job.toml").stdout


def test_an_example_of_a_failed_check_leaves_out_the_advice_for_the_model(ws, provider):
    provider.script = lambda request: MockAnswer("It grows to 987 cm.")
    ws.job(product_rows(1), id="sku", prompt="Describe {{ name }}", checks={"numbers": True})
    assert ws.run().error_examples["invalid_output"]["message"].endswith('"987".')
    assert "Use only the given numbers" in provider.requests[-1].messages[-1]["content"]
    # The report's cards and the summary of a job with steps show this column.
    assert ws.column("error_message")[0].endswith('"987".')
    examples = re.findall(r"For example, row P0 .{0,100}?987\S*\.(.{10})", read_report_text(ws))
    assert len(examples) == 2 and not any("Use only" in following for following in examples)


def test_an_example_of_a_failed_check_names_its_row_and_field_in_a_sentence(ws, provider):
    provider.script = lambda request: MockAnswer('{"body": "The best"}')
    ws.write("schema.json", '{"type": "object", "properties": {"body": {"type": "string"}}}')
    keys = {"schema": "schema.json", "checks": {"forbid": ["best"]}, "limits": {"repairs": 0}}
    ws.job([{"sku": "P1"}], id="sku", prompt="{{ sku }}", **keys)
    ws.run()
    assert read_report_text(ws).count("For example, row P1 has this problem in the field body: ") == 2


def test_the_same_failure_in_two_steps_has_a_command_for_each(ws, provider):
    def script(request):
        is_cut = request.prompt in ("Blurb plant 0", "Dutch Blurb plant 1") and "max_tokens" not in request.body
        return CUT if is_cut else MockAnswer(request.prompt)

    provider.script = script
    ws.job(product_rows(2), id="sku", steps=STEPS)
    ws.run()
    assert "--step blurb" in read_suggestions(ws, "out.blurb.parquet")["truncated"][0][1]
    for suggestion in read_suggestions(ws)["truncated"]:
        if " retry " in suggestion[1]:
            follow(ws, suggestion)
    assert ws.column("status") == ["pending", "ok"]
    follow(ws, read_suggestions(ws)["pending"][0])
    assert is_complete(ws)


@pytest.mark.parametrize("flags", [{}, {"max_tokens": 77}])
def test_the_steps_after_one_that_was_run_alone_are_run_without_paying_again(ws, provider, flags):
    ws.job(product_rows(2), id="sku", steps=STEPS)
    ws.run(step="blurb", **flags)
    follow(ws, read_suggestions(ws)["pending"][0])
    assert is_complete(ws)
    assert [request.body.get("max_tokens") for request in provider.requests[2:]] == [None, None]


def test_an_editor_can_finish_a_step_from_the_suggested_sheet(ws, provider):
    provider.script = lambda request: CUT if request.prompt.startswith("Dutch") else None
    ws.job(product_rows(1), id="sku", steps=STEPS)
    ws.run()
    write_texts(ws, read_suggestions(ws)["truncated"][-1], "Mine")
    assert is_complete(ws)


# Copies


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("layout", ["plain", "subfolder", "flags", "no job file", "absolute output", "steps"])
def test_the_commands_for_a_copied_folder_mend_the_copy(ws, provider, layout, is_moved):
    original = Workspace(ws.folder / "original", provider)
    copy = Workspace(ws.folder / "the copy", provider)
    output = "answers/out.parquet" if layout in ("subfolder", "flags") else "out.parquet"
    keys = {
        "subfolder": {"output": output},
        "absolute output": {"output": original.at(output)},
        "steps": {"steps": {"first": {"prompt": "{{ prompt }}"}, "second": {"prompt": "More {{ first }}"}}},
    }
    original.job(prompt_rows(2), **keys.get(layout, {}))
    fail_one(provider, MockError(400, "odd_row"))
    if layout == "flags":
        ws.run("original/job.toml", input="original/in.jsonl", output=original.at(output))
    elif layout == "no job file":
        original.run("in.jsonl", provider="syntic", model="Amara S1.2", base_url=provider.url, output=output)
    else:
        original.run(original.at("job.toml"))
    (shutil.move if is_moved else shutil.copytree)(original.folder, copy.folder)

    suggestion = read_suggestions(copy, output)["odd_row"][0]
    assert "original" not in suggestion[1]
    fail_one(provider, None)
    follow(ws, suggestion)
    assert copy.column("status", output) == ["ok", "ok"]
    assert not original.folder.exists() if is_moved else original.column("status", output) == ["ok", "failed"]


def test_an_output_that_was_copied_alone_is_mended_with_the_original_job(ws, provider):
    fail_one(provider, MockError(400, "odd_row"))
    ws.job(prompt_rows(2))
    ws.run()
    ws.write("kept/out.parquet", (ws.folder / "out.parquet").read_bytes())
    fail_one(provider, None)
    follow(ws, read_suggestions(ws, "kept/out.parquet")["odd_row"][0])
    assert (ws.column("status", "kept/out.parquet"), ws.column("status")) == (["ok", "ok"], ["ok", "failed"])


def test_the_report_of_a_stopped_run_in_a_copied_folder_never_names_the_original(ws, provider):
    original = Workspace(ws.folder / "original", provider)
    copy = Workspace(ws.folder / "copy", provider)
    original.job(prompt_rows(2))
    provider.script = lambda request: MockError(401, "invalid_api_key")
    original.cli("run", original.at("job.toml"), code=4)
    shutil.copytree(original.folder, copy.folder)
    provider.script = lambda request: None
    (suggestion,) = read_suggestions(copy)["pending"]
    assert str(original.folder) not in (copy.folder / "page.html").read_text()
    follow(ws, suggestion)
    assert is_complete(copy) and not is_complete(original)


# Sections


def test_a_plain_job_has_none_of_the_sections(ws):
    ws.job(prompt_rows(2))
    ws.run()
    assert not re.search('id="(checks|steps|packing|escalation)"|data-label', ws.open_job().report().read_text())


def test_the_sections_show_checks_steps_packs_and_escalations(ws, provider):
    def script(request):
        if request.prompt == "Blurb plant 2" and request.occurrence <= 1 and not provider.requests[1:]:
            return MockAnswer("")
        is_hard = request.prompt.endswith("plant 0") and request.body["model"] != "Large"
        is_bad = request.prompt.startswith("Dutch") and (is_hard or request.prompt.endswith("plant 1"))
        return MockAnswer("far too many words here" if is_bad else request.prompt)

    provider.script = with_packs(script)
    rows = product_rows(4)
    rows[1]["sku"] = UNSAFE_HTML
    steps = {
        "blurb": STEPS["blurb"] | {"pack": 4},
        "dutch": STEPS["dutch"] | {"checks": {"max_words": 4}, "escalate": {"model": "Large"}},
    }
    ws.job(rows, id="sku", steps=steps, prices=PRICES, limits={"repairs": 0})
    ws.run()
    with open_narrow_page() as page:
        visit(page, ws.open_job().report())
        text = {
            name: " ".join(page.inner_text(f"#{name}").split()) for name in ("checks", "steps", "packing", "escalation")
        }
    assert "max_words fails 1 row in dutch For example, row </script>" in text["checks"]
    assert "1. blurb 2 requests" in text["steps"] and "3 ok 1 failed" in text["steps"]
    assert "1 pack of 4 rows on average in blurb" in text["packing"]
    assert "3 answered in a pack 1 had to be sent again" in text["packing"]
    assert "2 of 4 rows went to the second model in dutch" in text["escalation"]
    assert "Second model, Large 2 requests" in text["escalation"]
