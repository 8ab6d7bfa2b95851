"""What the validators and aliases of a Pydantic model make of an answer."""

import json
import uuid
from datetime import date
from typing import Annotated, Literal

import pytest
from provider import MockAnswer
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
)
from workspace import prompt_rows

Shouted = Annotated[str, AfterValidator(str.upper)]
MODEL_FILE = """from typing import Annotated
from pydantic import AfterValidator, BaseModel

class Plant(BaseModel):
    name: Annotated[str, AfterValidator(lambda name: {expression})]
"""


@pytest.fixture
def answer_with(ws, provider):
    def set_answer(value):
        provider.script = lambda request: MockAnswer(json.dumps(value))

    ws.job(prompt_rows(1))
    return set_answer


class Leaf(BaseModel):
    shape: Shouted = Field(validation_alias=AliasChoices("Shape", "form"), serialization_alias="outline")


class Plant(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Shouted = Field(alias="class")
    keys: list[Leaf]
    sown: date
    musings: Shouted = Field(exclude=True)

    @property
    def leaf_count(self):
        return len(self.keys)


PLANT = {"class": "fern", "keys": [{"Shape": "oval"}], "sown": "2025-03-04", "musings": "hm"}


def test_the_validators_work_is_stored_under_the_keys_of_the_schema(ws, answer_with):
    answer_with(PLANT)
    ws.run(schema=Plant)
    assert ws.columns("class", "keys", "musings") == [("FERN", [{"Shape": "OVAL"}], "HM")]


def test_a_check_reads_the_answer_as_the_model_or_as_the_json_names_it(ws, answer_with):
    seen = []

    def check(row, answer):
        leaf = answer.keys[0]
        seen.extend([answer.kind, answer["class"], answer["kind"], leaf.shape, leaf["Shape"]])
        seen.extend([answer.sown.month, answer["sown"], answer.leaf_count, answer.get("absent")])

    answer_with(PLANT)
    ws.run(schema=Plant, check=check)
    assert seen == ["FERN", "FERN", "FERN", "OVAL", "OVAL", 3, "2025-03-04", 1, None]


@pytest.mark.parametrize(("light", "status"), [("SHADE", "ok"), ("DARK", "failed"), (3, "failed")])
def test_a_validator_may_mend_what_the_schema_forbids_and_need_not_cope_with_it(ws, answer_with, light, status):
    answer_with({"light": light})
    schema = create_model("Care", light=Annotated[Literal["sun", "shade"], BeforeValidator(str.lower)])
    assert ws.run(schema=schema, repairs=0).requests == 1
    assert ws.columns("status", "light") == [(status, "shade" if status == "ok" else None)]


def test_a_validator_may_leave_what_the_schema_forbids(ws, answer_with, maybe_lose_journal):
    answer_with({"stars": 4, "tags": "a b"})
    stars = Annotated[int, Field(le=5), AfterValidator(lambda stars: stars * 20)]
    schema = create_model("Rating", stars=stars, tags=Annotated[str, AfterValidator(str.split)])
    ws.run(schema=schema)
    maybe_lose_journal()
    assert ws.run(schema=schema).requests == 0
    assert ws.columns("stars", "tags") == [(80, '["a","b"]')]


def test_a_changed_validator_is_applied_once_and_for_free(ws, answer_with, maybe_lose_journal):
    answer_with({"name": "fern"})
    ws.write("models.py", MODEL_FILE.format(expression="name"))
    ws.run(schema="models.py:Plant")
    (first_change,) = ws.column("changed_at")
    ws.write("models.py", MODEL_FILE.format(expression="name + '!'"))
    for _ in range(2):
        maybe_lose_journal()
        assert ws.run(schema="models.py:Plant").requests == 0
        assert ws.column("name") == ["fern!"]
    assert ws.column("changed_at")[0] > first_change


def test_an_editor_s_text_goes_through_the_validators_once(ws, answer_with):
    answer_with({"name": "fern"})
    ws.write("models.py", MODEL_FILE.format(expression="name + '!'"))
    ws.job(schema="models.py:Plant", review="optional")
    ws.run()
    assert ws.decide(q0={"name": "moss"}).edited == 1
    assert ws.column("name") == ["moss!"]
    assert not ws.apply().problems
    ws.run()
    assert ws.column("name") == ["moss!"]


def test_a_random_default_does_not_change_the_text_on_every_run(ws, answer_with):
    answer_with({})
    schema = create_model("Tagged", tag=(uuid.UUID, Field(default_factory=uuid.uuid4)))
    ws.run(schema=schema)
    first = ws.column("content")
    ws.run(schema=schema)
    assert ws.column("content") == first


def test_a_restored_answer_is_not_held_to_a_second_pass_of_its_validators(ws, answer_with):
    answer_with({"tags": "a,b"})
    schema = create_model("Tags", tags=Annotated[list[str], BeforeValidator(lambda tags: tags.split(","))])
    ws.run(schema=schema)
    ws.lose_journal()
    assert ws.run(schema=schema).requests == 0 and ws.column("tags") == [["a", "b"]]


def test_a_check_does_not_judge_a_second_pass_over_a_restored_answer(ws, answer_with):
    def check(row, answer):
        return "Too high." if answer.score > 100 else None

    answer_with({"score": 4})
    schema = create_model("Score", score=Annotated[int, AfterValidator(lambda stars: stars * 20)])
    ws.run(schema=schema, check=check)
    ws.lose_journal()
    assert ws.run(schema=schema, check=check).requests == 0 and ws.column("score") == [80]


@pytest.mark.parametrize("reply", [{"name": "fern"}, {"names": ["fern"]}])
def test_a_field_with_an_alias_path_is_read_as_the_schema_asks_for_it(ws, answer_with, reply):
    answer_with(reply)
    schema = create_model("Named", name=(Shouted, Field(validation_alias=AliasPath("names", 0))))
    assert ws.run(schema=schema).requests == 1 and ws.column("name") == ["FERN"]


def test_the_models_in_a_set_keep_their_aliases(ws, answer_with):
    answer_with({"buds": [{"Colour": "red"}]})
    bud = create_model("Bud", __config__=ConfigDict(frozen=True), colour=(Shouted, Field(validation_alias="Colour")))
    ws.run(schema=create_model("Buds", buds=frozenset[bud]))
    assert ws.column("buds") == [[{"Colour": "RED"}]]
