"""Environment variables in settings, and keys that come from files."""

import os

import pytest
from provider import API_KEY, MockError
from workspace import MODEL, prompt_rows

import bulkgen
from bulkgen.api.options import merge_options, resolve_paths
from bulkgen.config.variables import escape, expand
from bulkgen.providers.endpoints import load_credentials
from bulkgen.providers.routes import all_endpoint_configs

ELSEWHERE = "http://127.0.0.1:9/v1"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("REGION", "north")
    monkeypatch.setenv("BLANK", "")
    monkeypatch.setenv("NESTED", "${REGION}")


def list_keys(config):
    return [load_credentials(endpoint).key for endpoint in all_endpoint_configs(config)]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("a-${REGION}-${REGION:-south}", "a-north-north"),
        ("${ABSENT:-south}/${BLANK:-s3://b/c}${BLANK:-}", "south/s3://b/c"),
        ("${ABSENT:-${REGION}}", "north"),
        ("${NESTED}", "${REGION}"),
        ("$${REGION} $REGION $$ {x}", "${REGION} $REGION $$ {x}"),
        (escape("$${a} ${"), "$${a} ${"),
    ],
)
def test_expansion(text, expected):
    assert expand(text, "input") == expected


@pytest.mark.parametrize(
    "text, cause",
    [("${ABSENT}", "ABSENT, which is not set"), ("${BLANK}/a", "BLANK, which is empty"), ("${A-b}", "NAME:-default")],
)
def test_a_reference_without_a_value_is_an_error(text, cause):
    with pytest.raises(bulkgen.JobError, match=cause):
        expand(text, "input")


def test_paths_and_models_are_expanded_and_templates_are_not(ws, provider, monkeypatch):
    monkeypatch.setenv("ROOT", str(ws.folder))
    monkeypatch.setenv("SERVER", provider.url)
    ws.input(prompt_rows(1), "north.jsonl")
    ws.write("north.py", "def accept(row, text):\n    return None\n")
    ws.job(
        input="${ROOT}/${REGION}.jsonl",
        output="${REGION}.parquet",
        model=f"${{ABSENT:-{MODEL}}}",
        system="${REGION}",
        endpoints=[{"base_url": "${SERVER}"}],
    )
    assert ws.run().ok == 1 and ws.column("status", "north.parquet") == ["ok"]
    body = provider.requests[0].body
    assert (body["model"], body["messages"][0]["content"]) == (MODEL, "${REGION}")
    assert ws.run(model=MODEL).ok == len(provider.requests) == 1

    tables = {"judge": {"criteria": "${REGION}", "model": "${REGION}"}, "escalate": {"model": "${REGION}"}}
    config = ws.load(check="${ABSENT:-north.py}:accept", data={"sizes": "${REGION}.csv"}, **tables)
    assert (config.validation.check, config.prompts.data) == (ws.at("north.py:accept"), {"sizes": ws.at("north.csv")})
    assert (*config.validation.judge[:2], config.validation.escalate.model) == ("${REGION}", "north", "north")


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {"input": "${ABSENT}/in.jsonl"},
        {"model": "${ABSENT}"},
        {"base_url": "${ABSENT}"},
        {"api_key_file": "${ABSENT}/key"},
        {"data": {"sizes": "${ABSENT}.csv"}},
        {"endpoints": [{"model": "${ABSENT}"}]},
        {"judge": {"criteria": "Fine.", "base_url": "${ABSENT}"}},
        {"ray": "${ABSENT}"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_only_a_command_that_uses_a_setting_needs_its_variable(ws, keys, has_steps):
    steps = {"first": {"prompt": "{{ prompt }}"}} if has_steps else None
    ws.job(prompt_rows(1), steps=steps)
    ws.run()
    ws.job(prompt_rows(2), steps=steps, **keys)
    assert "needs ABSENT" in ws.refusal()
    assert ws.status().ok == 1 and ws.runs()
    for path in (ws.open_job().export("rows.jsonl"), ws.open_job().report("report.html"), ws.review("sheet.xlsx")):
        assert path.exists()
    ws.undo(1)


def test_an_option_replaces_a_setting_whose_variable_is_missing(ws):
    ws.job(prompt_rows(1), output="${ABSENT}.parquet", model="${ABSENT}")
    with pytest.raises(bulkgen.JobError, match="output needs ABSENT"):
        ws.status()
    assert ws.run(output="out.parquet", model=MODEL).ok == 1


@pytest.mark.parametrize("lost", ["", ".journal"])
def test_a_path_that_really_holds_a_reference_is_not_abandoned(ws, provider, lost):
    ws.job(prompt_rows(1), output="$${REGION}.parquet")
    ws.run()
    (ws.folder / f"${{REGION}}.parquet{lost}").unlink()
    assert "Write $${" in ws.refusal(output="${REGION}.parquet")
    assert ws.run().ok == len(provider.requests) == 1


def test_the_paths_of_a_call_are_expanded_before_they_are_resolved(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOT", "/feeds")
    options = {"input": "${ROOT}/a.csv", "output": "$${a}", "judge": {"api_key_file": "key"}}
    expected = {"input": "/feeds/a.csv", "output": f"{tmp_path}/$${{a}}", "judge": {"api_key_file": f"{tmp_path}/key"}}
    assert resolve_paths(options, tmp_path) == expected


def test_a_key_from_a_file_is_sent_and_never_stored(ws, provider, monkeypatch):
    for name in [name for name, value in os.environ.items() if value == API_KEY]:
        monkeypatch.delenv(name)
    ws.write("secrets/north", f"\ufeff {API_KEY}\r\n")
    ws.write("leak.py", f"def check(row, text):\n    return open({ws.at('secrets/north')!r}).read()\n")
    ws.job(prompt_rows(1), api_key_file="secrets/${REGION}", check="leak.py:check")
    ws.run(repairs=0)
    assert provider.requests[0].headers["authorization"] == f"Bearer {API_KEY}"
    assert "[key]" in ws.column("error_message")[0]
    assert not any(API_KEY.encode() in path.read_bytes() for path in ws.folder.glob("out.*"))


def test_an_unusable_key_file_is_refused_without_showing_it(ws):
    ws.job(prompt_rows(1), api_key_file="key")
    ws.plan()
    assert "key is not a file" in ws.refusal()
    assert API_KEY not in ws.refusal(api_key_file=API_KEY)
    os.mkfifo(ws.folder / "pipe")
    assert "not a file" in ws.refusal(api_key_file="pipe")
    for content, cause in [
        ("\n", "empty"),
        (f"{API_KEY}\nmore", "cannot be part of an API key"),
        ("a" * 20_000, "too large"),
    ]:
        ws.write("key", content)
        message = ws.refusal()
        assert cause in message and API_KEY not in message
    assert "Remove one" in ws.refusal(endpoints=[{"api_key_env": "REGION", "api_key_file": "key"}])


def test_a_key_file_is_inherited_and_replaced_like_a_key_variable(ws):
    ws.write("key", API_KEY)
    ws.job(api_key_file="key", endpoints=[{}, {"api_key_env": "REGION"}, {"base_url": ELSEWHERE}])
    assert list_keys(ws.load()) == [API_KEY, "north", None]
    assert list_keys(ws.load(api_key_env="REGION"))[0] == "north"
    assert list_keys(ws.load(base_url=ELSEWHERE)) == [None]

    ws.job(api_key_env="REGION", judge={"criteria": "Fine.", "api_key_file": "key"})
    assert list_keys(ws.load()) == ["north", API_KEY]
    assert list_keys(ws.load(api_key_file="key")) == [API_KEY, API_KEY]

    ws.job(api_key_file="key", steps={"a": {}, "b": {"api_key_env": "REGION"}, "c": {"base_url": ELSEWHERE}})
    assert [list_keys(step) for step in ws.load().steps.values()] == [[API_KEY], ["north"], [None]]


def test_a_call_keeps_the_constructor_s_key_file_only_for_its_server(monkeypatch):
    monkeypatch.setenv("FIRST", "http://127.0.0.1:8/v1")
    monkeypatch.setenv("SECOND", ELSEWHERE)
    defaults = {"base_url": "${FIRST}", "api_key_file": "key"}
    assert merge_options(defaults, {"base_url": "http://127.0.0.1:8/v2"})["api_key_file"] == "key"
    assert merge_options(defaults, {"base_url": "${SECOND}"})["api_key_file"] is None
    assert "api_key_file" not in merge_options(defaults, {"api_key_env": "REGION"})


def test_a_remote_output_that_really_holds_a_reference_is_not_abandoned(ws, bucket):
    ws.job(prompt_rows(1), output=bucket.url("${REGION}.parquet"))
    assert ws.run().ok == 1 and bucket.read("north.parquet")
    bucket.store.put("${REGION}.parquet", bucket.read("north.parquet"))
    assert "Write $${" in ws.refusal()


def test_fill_needs_the_input_s_variable_and_not_the_model_s(ws):
    ws.write("in.csv", "id,prompt,body\na,fern,\n")
    ws.job(input="in.csv", fill={"body": "{{ content }}"})
    ws.run()
    assert "fern" in ws.fill(model="${ABSENT}", base_url="${ABSENT}")
    with pytest.raises(bulkgen.JobError, match="input needs ABSENT"):
        ws.fill(input="${ABSENT}/in.csv")


def test_a_batch_uses_the_key_file(ws, batches, monkeypatch):
    ws.write("key", API_KEY)
    monkeypatch.delenv(f"{batches.name.upper()}_API_KEY")
    ws.batch_job(prompt_rows(2), api_key_file="key")
    assert ws.run().ok == 2


def test_a_token_in_a_url_s_variable_is_stored_nowhere(ws, provider, monkeypatch):
    token = "9c41e07ab35d28f6e1"
    monkeypatch.setenv("SERVER", f"{provider.url}?token={token}")
    provider.script = lambda request: MockError(400, None, f"Bad {token}")
    ws.job(prompt_rows(1))
    ws.run(base_url="${SERVER}")
    assert ws.column("error_message") == ["Bad [key]"]
    assert ws.load(base_url="${SERVER}").invocation.flags == ("--base-url '${SERVER}'",)
    assert not any(token.encode() in path.read_bytes() for path in ws.folder.iterdir())
