"""The `[judge]` table is read from a job file or from Python, and a mistake in it names its key."""

import pytest

from bulkgen.config.invocation import needs_python
from bulkgen.config.load import load_config
from bulkgen.config.secrets import find_job_secrets
from bulkgen.config.settings import JudgeConfig
from bulkgen.errors import JobError


def load(tmp_path, table, **options):
    path = tmp_path / "job.toml"
    path.write_text(f'input = "in.csv"\nmodel = "writer"\n[judge]\n{table}\n')
    return load_config(str(path), options)


def test_the_table_gives_the_question_and_the_route(tmp_path):
    config = load(tmp_path, 'criteria = "Kind."\nmodel = "reader"\nrpm = 5\n[judge.params]\nmax_completion_tokens = 9')
    assert config.validation.judge == JudgeConfig("Kind.", "reader", {"max_tokens": 9})
    assert config.connection.routes == {"judge": {"model": "reader", "rpm": 5}}


def test_a_keyword_replaces_the_table_and_no_shell_command_can_repeat_it(tmp_path):
    config = load(tmp_path, 'criteria = "Kind."\nmodel = "reader"', judge={"criteria": "Brief.", "model": None})
    assert config.validation.judge == JudgeConfig("Brief.")
    assert needs_python(config.invocation)


def test_the_model_option_changes_only_a_judge_that_names_no_model(tmp_path):
    assert load(tmp_path, 'criteria = "Kind."').judge_model == "writer"
    assert load(tmp_path, 'criteria = "Kind."', model="other").judge_model == "other"
    assert load(tmp_path, 'criteria = "Kind."\nmodel = "reader"', model="other").judge_model == "reader"


def test_the_key_of_the_judge_is_a_secret_of_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("READER_LOGIN", "a-long-value-of-no-usual-form")
    config = load(tmp_path, 'criteria = "Kind."\napi_key_env = "READER_LOGIN"')
    assert "a-long-value-of-no-usual-form" in find_job_secrets(config.connection).known


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('model = "reader"', "needs criteria"),
        ('criteria = " "', "criteria"),
        ("criteria = 3", "[judge] criteria must be"),
        ('criterion = "Kind."', '[judge] has no key "criterion". Did you mean "criteria"?'),
        ('criteria = "Kind."\ntemperature = 0', '"temperature" belongs under [judge.params]'),
        ('criteria = "Kind."\nrepairs = 0', '"repairs" belongs under [limits]'),
        ('criteria = "Kind."\napi_key = "abc"', "api_key_env"),
        ('criteria = "Kind."\nparams = 1', "judge.params must be a table"),
        ('criteria = "Kind."\nparams = {max_tokens = 0}', "[judge.params]: max_tokens must be"),
        ('criteria = "Kind."\nparams = {model = "reader"}', '"model" belongs under [judge]'),
        ('criteria = "Kind."\nparams = {tools = []}', "cannot call tools"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, table, message):
    with pytest.raises(JobError) as raised:
        load(tmp_path, table)
    assert message in str(raised.value)
