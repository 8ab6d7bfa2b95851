"""Tests for the order of validators, and for what each passes to the next."""

import asyncio
import pickle

import pydantic
import pytest

from bulkgen.cancellation import never_cancelled
from bulkgen.config.settings import JobConfig
from bulkgen.config.user_code import source_digest
from bulkgen.validation.job_code import load_job_code, load_validators
from bulkgen.validation.pipeline import ValidationResult
from bulkgen.validation.schema import Schema
from bulkgen.validation.validators import RowValues, ValidationInput

ROW = ValidationInput(pickle.dumps(RowValues({"Banned name": "IVY"})))


class Plant(pydantic.BaseModel):
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def capitalize(cls, name):
        if not name:
            raise ValueError("it is empty")
        return name.upper()


def check(row, answer):
    return "Choose another name." if answer.name == row["banned_name"] else None


@pytest.fixture
def pipeline():
    with load_job_code(JobConfig.from_settings(schema=Plant, check=check)) as code:
        yield code.validators


@pytest.fixture(params=["async", "blocking"])
def validate(request, pipeline):
    if request.param == "async":
        return lambda row, text: asyncio.run(pipeline.validate(row, text))
    return lambda row, text: pipeline.validate_blocking(row, text, never_cancelled)


@pytest.mark.parametrize(
    "text, expected_problem, is_row_specific",
    [
        ('{"name": 1}', "does not fit the schema", False),
        ('{"name": ""}', "it is empty", False),
        ('{"name": "ivy"}', "Choose another name.", True),
    ],
)
def test_the_first_validator_that_finds_a_problem_decides_the_result(validate, text, expected_problem, is_row_specific):
    result = validate(ROW, text)
    assert expected_problem in result.problem
    assert result.is_row_specific is is_row_specific


@pytest.mark.parametrize(
    "text, expected",
    [('Here: {"name": "fern"}', '{"name":"FERN"}'), ('Here: {"name": "FERN"}', '{"name": "FERN"}')],
)
def test_a_valid_answer_keeps_the_corrections_of_every_validator(validate, text, expected):
    assert validate(ROW, text) == ValidationResult(expected, [])


def test_the_check_is_skipped_without_a_row(validate):
    assert validate(ValidationInput(), '{"name": "ivy"}').problem is None


def test_validators_can_be_loaded_with_an_earlier_schema():
    config = JobConfig.from_settings(schema=Plant, check=check)
    with load_validators(config, Schema({"type": "object", "required": ["height"]})) as pipeline:
        assert "height" in asyncio.run(pipeline.validate(ROW, '{"name": "fern"}')).problem
        assert "height" in pipeline.validate_blocking(ROW, '{"name": "fern"}', never_cancelled).problem


def test_the_stored_fingerprint_lists_the_check_before_the_model(pipeline):
    assert pipeline.fingerprint == f"{source_digest(check)} {source_digest(Plant)}"
