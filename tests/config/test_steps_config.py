"""What a step inherits, where its files are, and the mistakes in a job with steps."""

import pydantic
import pytest

import bulkgen
from bulkgen.api.options import merge_options
from bulkgen.config.load import load_paths
from bulkgen.config.secrets import TextRedactor, find_job_secrets
from bulkgen.providers.routes import all_endpoint_configs

FIRST = {"prompt": "Write about {{ name }}"}
SECOND = {"prompt": "Shorten {{ write }}"}
GATEWAY = "http://127.0.0.1:1/v1"
ELSEWHERE = "http://127.0.0.1:2/v1"
HEADERS = {"X-Auth": "${TEAM_AUTH}", "X-Team": "shop"}


def write_job(ws, write=None, shorten=None, **keys):
    ws.job(steps={"write": FIRST | (write or {}), "shorten": SECOND | (shorten or {})}, **keys)


def load_steps(ws, **options):
    return tuple(ws.load(**options).steps.values())


def find_mistake(ws, name="job.toml", **options):
    with pytest.raises(bulkgen.JobError) as raised:
        ws.load(name, **options)
    return str(raised.value)


def list_access(config):
    """Return the address, the key's variable and the headers' names of each endpoint, and then of the judge's."""
    return [(each.profile.base_url, each.profile.key_env, list(each.headers)) for each in all_endpoint_configs(config)]


def test_a_step_replaces_defaults_and_merges_three_tables(ws):
    write_job(
        ws,
        shorten={
            "model": "small",
            "params": {"max_completion_tokens": 20},
            "limits": {"rpm": 5},
            "checks": {"numbers": False, "title": {"max_length": 30}},
            "headers": {"X-Step": "2"},
            "judge": {"criteria": "Short."},
        },
        system="Be plain.",
        params={"max_tokens": 90, "seed": 1},
        limits={"rpm": 60, "attempts": 2, "budget": 3},
        checks={"numbers": True, "title": {"max_length": 70, "forbid": ["best"]}},
        headers={"X-Team": "shop"},
        judge={"criteria": "True.", "model": "large"},
    )
    write, shorten = load_steps(ws)
    assert (shorten.prompts.model, shorten.prompts.system) == ("small", "Be plain.")
    assert (write.prompts.params["max_tokens"], shorten.prompts.params) == (90, {"max_tokens": 20, "seed": 1})
    assert (write.rate_limits.rpm, shorten.rate_limits.rpm, shorten.retries.attempts) == (60, 5, 2)
    assert shorten.validation.checks == {"numbers": False, "title": {"max_length": 30, "forbid": ["best"]}}
    assert write.validation.checks["title"]["max_length"] == 70
    assert (shorten.connection.headers, shorten.validation.judge.model) == ({"X-Step": "2"}, None)
    assert shorten.costs.budget == 3


@pytest.mark.parametrize(
    "top, own, expected",
    [("a or b", "{{ c or d }}", "(a or b) and ( c or d )"), ("a", "", "(a)"), (None, "c", "c"), ("a", None, "a")],
)
def test_both_conditions_apply(ws, top, own, expected):
    write_job(ws, shorten={} if own is None else {"where": own}, where=top)
    assert [step.reading.where for step in load_steps(ws)] == [top, expected]


@pytest.mark.parametrize(
    "top, own, expected",
    [
        pytest.param({}, {"provider": "syntic"}, [(GATEWAY, "TEAM_KEY", list(HEADERS))], id="the same provider"),
        pytest.param(
            {}, {"base_url": f"{GATEWAY}/b"}, [(f"{GATEWAY}/b", "TEAM_KEY", list(HEADERS))], id="the same server"
        ),
        pytest.param({}, {"base_url": ELSEWHERE}, [(ELSEWHERE, None, ["X-Team"])], id="another server"),
        pytest.param(
            {},
            {"provider": "openai", "base_url": ELSEWHERE},
            [(ELSEWHERE, "OPENAI_API_KEY", [])],
            id="another provider",
        ),
        pytest.param(
            {"base_url": None, "api_key_env": None},
            {"base_url": ELSEWHERE},
            [(ELSEWHERE, None, ["X-Team"])],
            id="away from the provider's own address",
        ),
        pytest.param(
            {"base_url": None},
            {"endpoints": [{"base_url": ELSEWHERE}]},
            [(ELSEWHERE, None, ["X-Team"])],
            id="its own endpoints elsewhere",
        ),
        pytest.param(
            {},
            {"endpoints": [{}, {"base_url": ELSEWHERE}]},
            [(GATEWAY, "TEAM_KEY", list(HEADERS)), (ELSEWHERE, None, ["X-Team"])],
            id="its own endpoints here and elsewhere",
        ),
        pytest.param(
            {"base_url": None, "endpoints": [{"base_url": GATEWAY}]},
            {"base_url": ELSEWHERE},
            [(ELSEWHERE, None, ["X-Team"])],
            id="away from the job's endpoints",
        ),
        pytest.param(
            {"provider": None, "base_url": None, "endpoints": [{"provider": "syntic", "base_url": GATEWAY}]},
            {"provider": "syntic"},
            [(GATEWAY, "TEAM_KEY", list(HEADERS))],
            id="the provider of the job's endpoints",
        ),
        pytest.param(
            {"judge": {"criteria": "True.", "api_key_env": "JUDGE_KEY", "headers": {"X-Judge": "1"}}},
            {"base_url": ELSEWHERE},
            [(ELSEWHERE, None, ["X-Team"])] * 2,
            id="a judge that moves with the step",
        ),
        pytest.param(
            {"judge": {"criteria": "True.", "provider": "syntic"}},
            {"provider": "openai", "base_url": ELSEWHERE},
            [(ELSEWHERE, "OPENAI_API_KEY", []), (GATEWAY, "TEAM_KEY", list(HEADERS))],
            id="a judge that stays with the job's provider",
        ),
    ],
)
def test_a_secret_reaches_only_the_server_that_it_is_for(ws, top, own, expected):
    write_job(ws, shorten=own, **{"base_url": GATEWAY, "api_key_env": "TEAM_KEY", "headers": HEADERS} | top)
    write, shorten = load_steps(ws)
    assert list_access(shorten) == expected
    assert list_access(write)[0][2] == list(HEADERS)


def test_a_step_at_another_provider_inherits_no_address(ws):
    write_job(ws, shorten={"provider": "openai"}, stream=True, api="chat", endpoints=[{"base_url": GATEWAY}])
    connection = load_steps(ws)[1].connection
    assert (connection.base_url, connection.api, connection.stream, connection.endpoints) == (None, None, None, ())


@pytest.mark.parametrize("second_provider, variable", [("syntic", "TEAM_KEY"), ("openai", "SYNTIC_API_KEY")])
def test_a_key_with_no_provider_beside_it_needs_steps_that_agree_on_one(ws, second_provider, variable):
    first = {"provider": "syntic", "base_url": GATEWAY}
    write_job(ws, first, first | {"provider": second_provider}, provider=None, base_url=None, api_key_env="TEAM_KEY")
    assert list_access(load_steps(ws)[0]) == [(GATEWAY, variable, [])]


def test_each_step_redacts_the_secrets_of_all(ws, monkeypatch):
    monkeypatch.setenv("SECOND", "k9-second-step-1")
    write_job(ws, {"headers": {"X-Auth": "k9-first-step-22"}}, {"api_key_env": "SECOND"})
    for config in (ws.load(), *load_steps(ws)):
        redactor = TextRedactor(find_job_secrets(config.connection))
        assert redactor.redact_content("k9-second-step-1 k9-first-step-22") == "[key] [key]"
    assert "k9" not in repr(bulkgen.Job("in.csv", steps={"write": {"headers": {"X-Auth": "k9-first-step-22"}}}))


@pytest.mark.parametrize(
    "top, own, output, journal",
    [
        ({}, {}, "out.shorten.parquet", "out.shorten.parquet.journal"),
        ({}, {"output": "old/a.parquet"}, "old/a.parquet", "old/a.parquet.journal"),
        ({"journal": "state/shop.db"}, {}, "out.shorten.parquet", "state/shop.shorten.db"),
        ({"journal": "state/shop.db"}, {"journal": "own.db"}, "out.shorten.parquet", "own.db"),
        ({"output": None}, {}, "job.out.shorten.parquet", "job.out.shorten.parquet.journal"),
    ],
)
def test_a_step_has_files_of_its_own(ws, top, own, output, journal):
    write_job(ws, shorten=own, **top)
    for config in (ws.load(), load_paths("job.toml", {}, ws.folder)):
        files = config.steps["shorten"].files
        assert (files.output, files.journal) == (ws.at(output), ws.at(journal))


def test_a_remote_step_has_the_journal_that_a_single_job_would(ws):
    ws.job(name="single.toml", output="s3://shop.eu/out.write.parquet")
    write_job(ws, output="s3://shop.eu/out.parquet")
    assert load_steps(ws)[0].files == ws.load("single.toml").files


def test_the_steps_files_are_found_in_an_invalid_job(ws):
    write_job(ws, {"output": 5}, {"promt": "x"})
    assert list(load_paths("job.toml", {}, ws.folder).steps) == ["shorten"]


@pytest.mark.parametrize(
    "own, expected",
    [
        ({"input": "b.csv"}, '"input" belongs to the whole job. Move it out of the step, to the top'),
        ({"fill": {"a": "b"}}, '"fill" belongs to the whole job. Move it out of the step, to [fill]'),
        ({"budget": 1}, '"budget" belongs to the whole job. Move it out of the step, to [limits]'),
        ({"limits": {"deadline": "1h"}}, '"deadline" belongs to the whole job'),
        ({"steps": {"inner": {}}}, '"steps" cannot be a key of a step'),
        ({"rpm": 5}, '"rpm" belongs under [steps.shorten.limits]'),
        ({"temperature": 1}, '"temperature" belongs under [steps.shorten.params]'),
        ({"limits": {"model": "m"}}, '"model" belongs directly under [steps.shorten]'),
        ({"promt": "x"}, 'there is no key "promt". Did you mean "prompt"?'),
        ({"workers": 2}, "workers is the number of Ray actors"),
        ({"each": {"tone": ["dry"]}}, '[each] makes the column "tone", which the step "write" has already made'),
        ({"samples": 2}, 'samples makes the column "sample", which the step "write" has already made'),
        ({"each": {"write": ["a"]}}, '[each] makes the column "write", which is the name of a step'),
        ({"each": {"n": list(range(200))}}, "[each] and samples make 20,000 rows"),
    ],
)
def test_a_mistake_names_its_step_and_its_key(ws, own, expected):
    write_job(ws, {"each": {"tone": ["warm"]}, "samples": 100}, own)
    assert f"Step shorten: {expected}" in find_mistake(ws)


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"prompt": "x"}, "Move it to one, such as [steps.write]."),
        ({"each": {"tone": ["dry"]}}, "such as [steps.write.each]."),
        ({"messages": [{"role": "user", "content": "x"}]}, "such as [[steps.write.messages]]."),
        ({"data": {"write": "terms.csv"}}, '"write" is both a step and a table of [data]'),
        ({"steps": {}}, "each step needs a line of its own"),
        ({"steps": [FIRST]}, "each step needs a line of its own"),
        ({"steps": FIRST}, '"prompt" is directly under [steps]'),
        ({"steps": {"first-draft": FIRST}}, 'cannot be named "first-draft"'),
        ({"steps": {"row": FIRST}}, 'cannot be named "row"'),
        ({"steps": {"none": FIRST}}, 'cannot be named "none"'),
        ({"steps": {"tags": FIRST, "Tags": FIRST}}, '"tags" and "Tags" differ only in case'),
        ({"steps": {"a": {"output": "out.parquet"}}}, 'the whole job\'s output and the output of the step "a"'),
        ({"steps": {"a": {}, "b": {"output": "./out.a.parquet"}}}, 'step "a" and the output of the step "b"'),
        ({"steps": {"a": {"journal": "j"}, "b": {"journal": "j"}}}, 'step "a" and the journal of the step "b"'),
        ({"steps": {"a": {"output": "s.json"}, "b": {"schema": "s.json"}}}, 'cannot be the output of the step "a"'),
    ],
)
def test_a_mistake_in_the_whole_job(ws, keys, expected):
    ws.job(**{"steps": {"write": FIRST}} | keys)
    assert expected in find_mistake(ws)


def test_an_option_beats_a_step_s_own_key(ws):
    write_job(ws, shorten={"model": "small", "where": "a", "limits": {"rpm": 5}}, where="b")
    for step in load_steps(ws, model="large", where="c", rpm=9):
        assert (step.prompts.flag_params, step.reading.where, step.rate_limits.rpm) == ({"model": "large"}, "c", 9)


def test_with_a_selected_step_only_the_whole_job_s_options_reach_the_others(ws):
    write_job(ws)
    write, shorten = load_steps(ws, step="shorten", prompt="Cut {{ write }}", max_tokens=9, budget=2, output="b.pq")
    assert (shorten.prompts.prompt, shorten.prompts.flag_params) == ("Cut {{ write }}", {"max_tokens": 9})
    assert (write.prompts.prompt, write.prompts.flag_params) == (FIRST["prompt"], {})
    assert (write.costs.budget, write.files.output) == (2, ws.at("b.write.pq"))
    assert write.invocation.flags == ("--budget 2", "--output b.pq") and "--step shorten" in shorten.invocation.flags


def test_a_step_that_is_not_selected_takes_a_model_and_an_address_that_it_lacks(ws):
    write_job(ws, model=None, provider=None, base_url=None)
    _, shorten = load_steps(ws, step="write", model="local", base_url=GATEWAY)
    assert (shorten.prompts.flag_params, shorten.connection.base_url) == ({"model": "local"}, GATEWAY)


def test_mistakes_in_the_options(ws):
    write_job(ws)
    ws.job(name="single.toml")
    assert 'prompt belongs to one step. Put it in that step, or name one, as in step="write"' in find_mistake(
        ws, prompt="x"
    )
    assert 'There is no step "shorter". Did you mean "shorten"?' in find_mistake(ws, step="shorter")
    assert "This job has no steps" in find_mistake(ws, "single.toml", step="write")
    assert "steps must map each name to a dict" in find_mistake(ws, "in.csv", steps=[FIRST])
    assert 'Step write: There is no option "temperature"' in find_mistake(
        ws, "in.csv", steps={"write": {"temperature": 1}}
    )


class Listing(pydantic.BaseModel):
    title: str


def test_keywords_beside_steps_are_defaults_and_later_ones_beat_the_steps(ws):
    steps = {
        "write": FIRST | {"schema": Listing, "check": print, "system": None},
        "shorten": SECOND | {"model": "small", "max_tokens": 5, "rpm": 7, "limits": {"attempts": 1}},
    }
    constructor = {"model": "large", "max_tokens": 50, "system": "Be plain.", "base_url": GATEWAY, "steps": steps}
    for options in (constructor, merge_options(constructor, {}), merge_options({}, constructor)):
        write, shorten = load_steps(ws, name="in.csv", **options)
        assert (write.validation.schema, write.validation.check, write.prompts.system) == (Listing, print, "Be plain.")
        assert [(step.prompts.model, step.prompts.params) for step in (write, shorten)] == [
            ("large", {"max_tokens": 50}),
            ("small", {"max_tokens": 5}),
        ]
        assert (shorten.rate_limits.rpm, shorten.retries.attempts, shorten.prompts.flag_params) == (7, 1, {})
    _, shorten = load_steps(ws, name="in.csv", **merge_options(constructor, {"model": "other"}))
    assert shorten.prompts.flag_params == {"model": "other"}
    assert "limits" in steps["shorten"]
