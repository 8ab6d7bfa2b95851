"""`bulkgen.Job`: its methods, their options and their results."""

import dataclasses
import inspect
import json
import logging
import pickle
import pydoc
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from browser import UNSAFE_HTML
from provider import MockAnswer, MockError
from workspace import MODEL, PRICES, product_rows, prompt_rows

import bulkgen
from bulkgen.api.options import Options, merge_options
from bulkgen.cli.commands import bulkgen as cli

# These flags repeat, and Python takes their values as one dict.
KEYWORDS_FOR_FLAGS = {"param": "params", "header": "headers"}
FLAG = re.compile(r"(?<!\S)--?[a-z]")


@pytest.fixture(autouse=True)
def in_workspace(ws, monkeypatch):
    monkeypatch.chdir(ws.folder)


@pytest.fixture
def job(ws):
    """Return a job of three products, which has not been run."""
    ws.job(product_rows(3), id="sku", prompt="{{ name }}", prices=PRICES, fill={"notes": "{{ content }}"})
    return bulkgen.Job("job.toml")


def test_every_public_name_can_be_imported():
    assert {"BulkgenError", "Job", "JobError", "LockedError", "Summary", "arun", "compare", "run"} < {*bulkgen.__all__}
    assert [getattr(bulkgen, name).__name__ for name in bulkgen.__all__] == bulkgen.__all__
    assert re.match(r"\d+\.\d+", bulkgen.__version__)


@pytest.mark.parametrize("name", sorted(cli.commands.keys() - {"init"}))
def test_every_command_and_flag_has_a_counterpart_in_python(name):
    parameters = inspect.signature(bulkgen.compare if name == "compare" else getattr(bulkgen.Job, name)).parameters
    keywords = {*parameters, *Options.__annotations__} if "options" in parameters else set(parameters)
    for param in cli.commands[name].params:
        only_prints = not param.expose_value
        is_target = param.param_type_name == "argument" and param.name in ("target", "where")
        if only_prints or is_target:
            continue
        assert KEYWORDS_FOR_FLAGS.get(param.name, param.name) in keywords
        if param.param_type_name == "argument":
            assert parameters[param.name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        elif param.name in parameters and parameters[param.name].default:
            assert parameters[param.name].default == param.default


def test_help_lists_every_option_with_its_type():
    text = pydoc.render_doc(bulkgen.Job, renderer=pydoc.plaintext)
    assert all(f"{name} : " in text for name in Options.__annotations__)
    assert "deadline : Duration" in text


def test_creating_a_job_and_planning_it_write_nothing(ws, provider, job):
    assert job.plan().to_send == 3
    assert sorted(path.name for path in ws.folder.iterdir()) == ["in.jsonl", "job.toml"]
    assert not provider.requests


def test_results_have_the_fields_that_json_prints(ws, job):
    job.run()
    sheet = job.review("sheet.csv")
    results = {
        ("plan", "job.toml"): job.plan(),
        ("status", "job.toml", "--by", "run"): job.status(by=["run"]),
        ("show", "job.toml", "P0"): job.show("P0"),
        ("apply", "job.toml", sheet): job.apply(sheet),
        ("compare", "job.toml", "--model", "a", "--model", MODEL): bulkgen.compare(job, model=["a", MODEL]),
        ("retry", "job.toml"): job.retry(),
        ("undo", "job.toml", "--run", 1): job.undo(),
    }
    fields_for_steps = {"step", "steps", "notes", "after_review", "budget", "fits_budget", "awaiting"}
    fields_for_publish = {"applied", "published", "outdated_in_shop"}
    optional_fields = {*fields_for_steps, *fields_for_publish, "gold", "differences", "also_exceeds_max_failed"}
    for arguments, result in results.items():
        assert dataclasses.asdict(result).keys() - optional_fields == ws.json(*arguments).keys()
    assert job.status().spend is None
    assert "spend" not in ws.json("status", "job.toml")


def test_results_show_as_escaped_html_and_can_be_pickled(provider, job):
    provider.script = lambda request: (
        MockError(400, "bad", UNSAFE_HTML) if request.prompt == "plant 0" else MockAnswer(UNSAFE_HTML)
    )
    results = [job.preview(), job.run(), job.status(), job.show("P1")]
    for result in results:
        assert "&lt;img" in result._repr_html_()
        assert "<img" not in result._repr_html_()
    for result in [*results, job.plan(), *job.runs(), job.undo(), job.prune()]:
        assert "<table>" in result._repr_html_()
        assert pickle.loads(pickle.dumps(result)) == result


def test_the_repr_of_a_job_hides_secrets_and_rows():
    job = bulkgen.Job(
        [{"text": "s3cret"}],
        model="m",
        base_url="https://a.example/s3cret",
        headers={"X-Key": "s3cret"},
        endpoints=[{"base_url": "https://a.example/s3cret"}],
        api_key="s3cret",
        tools=[prompt_rows],
    )
    assert "s3cret" not in repr(job)
    assert "model='m'" in repr(job)
    assert "tools=[prompt_rows]" in repr(job)


def test_the_options_of_a_call_hold_for_that_call_only(provider, job):
    job = bulkgen.Job("job.toml", model="Amara Quick", limit=1, max_tokens=10, params={"top_p": 0.5})
    job.preview(1, model=None, params={"temperature": 0, "max_tokens": 20})
    job.run()
    previewed, run = (request.body for request in provider.requests)
    assert [previewed[name] for name in ("model", "top_p", "temperature", "max_tokens")] == [MODEL, 0.5, 0, 20]
    assert [run.get(name) for name in ("model", "top_p", "temperature", "max_tokens")] == ["Amara Quick", 0.5, None, 10]


def test_a_call_to_another_provider_or_address_does_not_inherit_secrets():
    connection = {"base_url": "http://a", "api_key_env": "A_KEY", "headers": {"X-Key": "a"}, "endpoints": [{}]}
    defaults = {"provider": "syntic", "rpm": 1} | connection
    assert merge_options(defaults, {"provider": "openai"}) == {"provider": "openai", "rpm": 1}
    assert merge_options(defaults, {"provider": None}) == {"provider": None, "rpm": 1}
    assert merge_options(defaults, {"provider": "Syntic"}).items() >= connection.items()
    assert merge_options(defaults, {"base_url": "http://b", "headers": {"X-B": "b"}})["headers"] == {"X-B": "b"}
    assert merge_options(defaults, {"headers": {"X-B": "b"}})["headers"] == {"X-Key": "a", "X-B": "b"}


def test_paths_start_from_the_folder_in_which_they_were_given(ws, job, monkeypatch):
    ws.write("elsewhere/rules.py", "def check(row, answer):\n    return None\n")
    monkeypatch.chdir("elsewhere")
    assert job.run().output == ws.at("out.parquet")
    assert job.run(output="other.parquet", check="rules.py:check").output == ws.at("elsewhere/other.parquet")
    assert job.export("rows.csv") == ws.folder / "elsewhere/rows.csv"
    assert job.report() == ws.folder / "out.html"


def test_an_output_is_a_target_for_the_methods_that_need_no_input(ws, job):
    job.run()
    (ws.folder / "job.toml").unlink()
    output = bulkgen.Job(Path("out.parquet"))
    assert output.status().ok == 3
    assert output.undo().withdrawn == 3
    assert output.undo(run=1).already_undone


def test_a_job_made_from_a_frame_can_be_retried_and_filled(ws, provider):
    frame = pd.DataFrame({"id": ["a", "b"], "text": ["x", "y"]}, index=[7, 3])
    options = {"provider": "syntic", "base_url": provider.url, "model": MODEL, "output": "out.parquet"}
    job = bulkgen.Job(frame, prompt="{{ text }}", fill={"text": "{{ content }}"}, **options)
    job.run()
    assert job.retry(row="b").to_pandas()["attempts"].to_dict() == {7: 1, 3: 2}
    job.fill("filled.csv")
    assert ws.table("filled.csv") == [{"id": "a", "text": "About x"}, {"id": "b", "text": "About y"}]


def test_a_preview_is_a_table_laid_out_like_the_output(ws, provider):
    provider.script = lambda request: (
        MockError(400, "bad") if request.prompt == "b" else MockAnswer('{"status": "fine", "size": 2}')
    )
    schema = {"type": "object", "properties": {"status": {"type": "string"}, "size": {"type": "integer"}}}
    ws.job([{"id": name, "name": name, "size": 0.5} for name in "ab"], prompt="{{ name }}")
    preview = bulkgen.Job("job.toml", schema=schema).preview()
    answered, failed = preview.to_arrow().to_pylist()
    assert json.loads(answered.pop("content")) == preview.rows[0].fields == {"status": "fine", "size": 2}
    assert {name: value for name, value in answered.items() if value is not None} == {
        "id": "a",
        "status": "ok",
        "output_status": "fine",
        "size": 2,
        "name": "a",
        "input_size": 0.5,
    }
    assert (failed["status"], failed["error_code"], failed["size"], preview.exit_code) == ("failed", "bad", None, 3)
    assert preview.to_arrow()["size"].type == pa.int64()
    assert list(preview.to_pandas()["id"]) == list(preview.to_polars()["id"]) == ["a", "b"]


def test_a_preview_of_no_rows_is_an_empty_table(job):
    assert job.preview(where="stock < 0").to_arrow().num_rows == 0


def test_export_takes_single_values_lists_and_dates(ws, job, caplog):
    job.run()
    today = datetime.now(UTC).date()
    with caplog.at_level(logging.INFO, "bulkgen"):
        job.export("a.csv", status="OK", columns=["sku", "stock"], since=today - timedelta(1), until=today)
    assert ws.table("a.csv")[0] == {"sku": "P0", "stock": "0"}
    assert "Wrote 3 rows" in caplog.text
    job.export("a.csv", columns="sku", since=datetime.now(UTC))
    assert ws.table("a.csv") == []


def test_the_next_step_is_a_call_in_python(provider, job):
    provider.script = lambda request: MockAnswer("Cut", "length") if request.body["max_tokens"] < 1000 else None
    next_step = job.run(max_tokens=10).next_step
    assert next_step == job.status().next_step == 'job.retry(code=["truncated"], max_tokens=1000)'
    summary = eval(next_step)
    assert (summary.ok, summary.next_step) == (3, None)


def test_compare_gives_each_candidate_its_own_name(job):
    comparison = bulkgen.compare([job, bulkgen.Job("job.toml", system="Be brief."), Path("job.toml")], n=1)
    assert [candidate.name for candidate in comparison.candidates] == ["job.toml #1", "job.toml #2", "job.toml #3"]
    assert [candidate.requests for candidate in comparison.candidates] == [1, 1, 0]
    assert Path(comparison.page).samefile("compare.html")


def test_an_unknown_option_gets_the_nearest_match(ws, job):
    assert '"concurrency"' in ws.refusal(concurency=1)
    assert "params=" in ws.refusal(temperature=1)
    assert "rpm=60" in ws.refusal(limits={})


@pytest.mark.parametrize(
    "call, hint",
    [
        (lambda job: job.preview(0), "n must be"),
        (lambda job: job.preview(1001), "1 to 1,000"),
        (lambda job: job.preview("3"), "whole number"),
        (lambda job: job.status(by="week"), "month"),
        (lambda job: job.status(since="soon"), "since must be"),
        (lambda job: job.status(since="1h", until="2h"), 'since="1h" is not before until="2h"'),
        (lambda job: job.export("a.csv", status=["faild"]), '"failed"'),
        (lambda job: job.export("a.jsonl", format="csv"), "openai-batch"),
        (lambda job: job.export("a.csv", format="messages"), "format writes"),
        (lambda job: job.export("a.csv", status="ok", attempts=True), "Leave out status"),
        (lambda job: job.export(None), "text or a path"),
        (lambda job: job.undo(run=0), "1 or more"),
        (lambda job: job.undo(run=9), r"job\.runs\(\)"),
        (lambda job: job.prune(keep="soon"), "keep must be"),
        (lambda job: job.run(workers=2), 'ray="auto"'),
        (lambda job: bulkgen.compare([job]), "only one candidate"),
        (lambda job: bulkgen.run(prompt_rows(1)), "output="),
        (lambda job: bulkgen.run("in.jsonl", model="m"), "provider="),
    ],
)
def test_a_mistake_is_a_job_error_that_names_no_flag(job, call, hint):
    job.run()
    with pytest.raises(bulkgen.JobError, match=hint) as raised:
        call(job)
    assert not FLAG.search(str(raised.value))


def test_the_guard_names_the_keyword(ws):
    ws.job(prompt_rows(101))
    ws.run()
    assert 'on_change="redo"' in ws.refusal(system="Be brief.")
