"""`[escalate]` as a job changes over time, and together with editors, `retry`, `undo`, `dedupe` and steps."""

import json

import pytest
from judges import give_verdict, is_for_judge, judge_table, judged_text
from provider import MockAnswer, MockError
from workspace import MODEL

from bulkgen.errors import JobError

LARGE = "Large"
DOUBTS = {"model": LARGE, "when": "'doubt' in content"}
CUT = MockAnswer("Cut", "length")
WITHHELD = MockAnswer("", "content_filter")
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}, "Sure Level": {"type": ["number", "null"]}}}


class TwoModels:
    """A provider's script. Each answer names its model and prompt, unless `small` or `large` has another reply."""

    def __init__(self, provider):
        provider.script = self
        self.small = {}
        self.large = {}
        self._sent = []

    def __call__(self, request):
        if is_for_judge(request):
            self._sent.append(f"judge {judged_text(request)}")
            return give_verdict(request)
        name = "large" if request.body["model"].startswith(LARGE) else "small"
        prompt = next(message["content"] for message in request.messages if message["role"] == "user")
        self._sent.append(f"{name} {prompt}")
        return getattr(self, name).get(prompt, MockAnswer(f"{name} {prompt}"))

    def take_sent(self):
        sent, self._sent = sorted(self._sent), []
        return sent


@pytest.fixture
def models(ws):
    return TwoModels(ws.provider)


def write_job(ws, names=("fern", "doubt"), **keys):
    rows = [{"id": f"r{number}", "name": name, "price": 100 * number} for number, name in enumerate(names)]
    ws.job(rows, **{"prompt": "{{ name }}", "escalate": DOUBTS} | keys)


@pytest.mark.parametrize(
    "table, expected",
    [
        ({"when": "true"}, "needs the name of the second model"),
        ({"model": LARGE, "wen": "true"}, '"when"'),
        ({"model": LARGE, "when": " "}, "when"),
        ({"model": LARGE, "when": "content = 1"}, "[escalate] when is not valid"),
        ({"model": LARGE, "when": "price > 1"}, "row.price"),
        ({"model": LARGE, "when": "row.prize > 1"}, '[escalate] when uses "prize"'),
        ({"model": LARGE, "temperature": 0}, "[escalate.params]"),
        ({"model": LARGE, "params": {"tools": []}}, "tools"),
        (LARGE, "escalate"),
    ],
)
def test_a_mistake_in_the_table_is_named_before_anything_is_sent(ws, table, expected):
    write_job(ws, escalate=table)
    assert expected in ws.refusal()


def test_it_is_a_keyword_too(ws, models):
    write_job(ws, escalate=None)
    ws.run(escalate=DOUBTS)
    assert ws.columns("content", "model") == [("small fern", MODEL), ("large doubt", LARGE)]


def test_when_reads_fields_and_the_cells_of_a_csv_file_as_a_prompt_would(ws, models):
    levels = {"sure": 0.9, "unsure": 0.2, "unknown": None, "dear": 0.9, "coded": 0.9}
    answers = {name: MockAnswer(json.dumps({"label": name, "Sure Level": level})) for name, level in levels.items()}
    models.small = models.large = answers
    ws.write("in.csv", "id,Net Price,code\nsure,9,1\nunsure,9,1\nunknown,,1\ndear,120,1\ncoded,9,407\n")
    ws.write("schema.json", json.dumps(SCHEMA))
    when = "sure_level < 0.5 or row.net_price > 100 or row.code.startswith('4')"
    ws.job(input="in.csv", prompt="{{ id }}", schema="schema.json", escalate={"model": LARGE, "when": when})
    ws.run()
    assert ws.column("model") == [MODEL, LARGE, MODEL, LARGE, LARGE]


@pytest.mark.parametrize("is_added_later", [False, True])
def test_an_answer_that_when_cannot_test_escalates_with_one_warning(ws, models, is_added_later):
    names = ["fern", "moss", "ivy"]
    models.small["ivy"] = MockAnswer("5")
    if is_added_later:
        write_job(ws, names, escalate=None)
        ws.run()
    write_job(ws, names, escalate={"model": LARGE, "when": "content < 3"})
    ws.run()
    assert ws.column("content") == ["large fern", "large moss", "5"]
    assert ws.warnings.count("[escalate] when cannot be evaluated for row r") == 1


def test_a_cell_that_only_when_reads_can_escalate_a_clean_row(ws, models):
    write_job(ws, escalate={"model": LARGE, "when": "row.price > 500"})
    ws.run()
    models.take_sent()
    ws.input([{"id": "r0", "name": "fern", "price": 0}, {"id": "r1", "name": "doubt", "price": 900}])
    ws.run()
    assert models.take_sent() == ["large doubt"]


@pytest.mark.parametrize("loses_journal", [False, True])
def test_the_first_answer_returns_for_free_once_when_is_gone(ws, models, loses_journal):
    models.large["doubt"] = CUT
    write_job(ws)
    ws.run()
    assert ws.columns("content", "error_code")[1] == (None, "truncated")
    if loses_journal:
        ws.lose_journal()
    write_job(ws, escalate={"model": LARGE})
    assert ws.run().requests == 0
    assert ws.columns("content", "model")[1] == ("small doubt", MODEL)


@pytest.mark.parametrize("loses_journal", [False, True])
def test_a_row_that_the_second_model_has_failed_stays_with_it(ws, models, loses_journal):
    models.small["fern"] = CUT

    def run(reply, table, command=ws.run):
        models.large["fern"] = reply
        write_job(ws, ["fern"], escalate=table, limits={"attempts": 1})
        command()
        if loses_journal:
            ws.lose_journal()
            ws.run(limit=0)
        return models.take_sent()

    assert run(MockError(500), {"model": LARGE}) == ["large fern", "small fern"]
    assert run(CUT, {"model": LARGE}) == ["large fern"]
    assert run(CUT, {"model": LARGE, "when": "true"}) == []
    assert run(CUT, None) == []
    assert run(WITHHELD, {"model": LARGE, "params": {"max_tokens": 900}}) == ["large fern"]
    assert run(WITHHELD, {"model": "Larger"}) == ["large fern"]
    assert run(MockAnswer("At last"), {"model": "Larger"}, ws.retry) == ["large fern"]
    assert ws.columns("content", "model", "attempts") == [("At last", "Larger", 6)]


def test_a_retry_with_another_model_takes_the_row_back(ws, models):
    models.small["fern"] = models.large["fern"] = CUT
    write_job(ws, ["fern"])
    ws.run()
    models.small.clear()
    ws.retry(model="Medium")
    assert ws.columns("content", "model") == [("small fern", "Medium")]


def test_plan_and_retry_take_a_failed_row_to_a_table_that_was_just_added(ws, models):
    models.small["fern"] = CUT
    write_job(ws, escalate=None)
    ws.run()
    models.take_sent()
    write_job(ws)
    plan = ws.plan()
    assert (plan.failed, plan.changed, plan.to_send) == (1, 1, 2)
    ws.retry(codes=["truncated"])
    assert models.take_sent() == ["large fern"] and "No row" not in ws.warnings


def test_the_guard_names_when_and_does_not_count_failed_rows(ws, models, monkeypatch):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 1)
    names = ["doubt 1", "doubt 2", "fern", "moss"]
    models.small = {"fern": CUT, "moss": CUT}
    write_job(ws, names, escalate=None)
    ws.run()
    write_job(ws, names)
    message = ws.refusal()
    assert "replace 2 of 2" in message and "[escalate] now matches 2 answers" in message
    assert "keep" not in message
    write_job(ws, names, escalate={"model": LARGE})
    assert ws.run().requests == 2


def test_a_skipped_row_keeps_its_text(ws, models):
    write_job(ws, escalate=None)
    ws.run()
    write_job(ws, where="price == 0")
    assert ws.run().requests == 0
    assert ws.columns("status", "content")[1] == ("skipped", "small doubt")


def test_only_the_answer_that_can_be_published_is_judged(ws, models):
    write_job(ws, ["doubt"], judge=judge_table())
    ws.run()
    assert models.take_sent() == ["judge large doubt", "large doubt", "small doubt"]
    assert ws.columns("content", "model", "attempts") == [("large doubt", LARGE, 3)]


def test_a_text_that_an_editor_has_approved_or_written_is_not_escalated(ws, models):
    names = ["doubt 0", "fern", "doubt 2"]
    write_job(ws, names, escalate=None, review="optional")
    ws.run()
    ws.decide(r0="approve", r1={"content": "No doubt"})
    write_job(ws, names, review="optional")
    ws.run()
    assert ws.column("content") == ["small doubt 0", "No doubt", "large doubt 2"]


def test_a_rejected_text_goes_back_to_the_model_that_wrote_it_with_the_note(ws, models):
    write_job(ws, review="required")
    ws.run()
    assert ws.column("draft") == ["small fern", "large doubt"]
    ws.decide(**{row_id: {"decision": "reject", "note": "Too dull."} for row_id in ("r0", "r1")})
    models.take_sent()
    models.small["fern"] = CUT
    ws.run()
    assert models.take_sent() == ["large doubt", "large fern", "small fern"]
    assert all("Too dull." in str(request.messages) for request in ws.provider.requests[-3:])


def test_an_editor_gets_the_second_models_failed_text(ws, models):
    write_job(ws, ["best"], checks={"forbid": ["best"]}, limits={"repairs": 0}, review="flagged", escalate=None)
    ws.run()
    write_job(ws, ["best"], checks={"forbid": ["best"]}, limits={"repairs": 0}, review="flagged")
    ws.run()
    assert [line["content"] for line in ws.review()] == ["large best"]
    ws.decide(r0={"content": "Good"})
    assert ws.run().requests == 0 and ws.column("content") == ["Good"]


def test_undoing_a_new_when_and_removing_it_brings_the_first_answers_back(ws, models):
    write_job(ws, escalate=None)
    ws.run()
    write_job(ws)
    ws.run()
    assert ws.undo().withdrawn == 1
    assert ws.run().requests == 0
    write_job(ws, escalate=None)
    assert ws.run().requests == 0 and ws.column("content") == ["small fern", "small doubt"]


def test_pruning_keeps_what_an_unfinished_row_needs(ws, models):
    models.large["doubt 1"] = MockError(500)
    write_job(ws, ["doubt 0", "doubt 1"], limits={"attempts": 1})
    ws.run()
    assert ws.prune().freed_answers == 1
    models.large.clear()
    models.take_sent()
    ws.run()
    assert models.take_sent() == ["large doubt 1"]
    assert ws.columns("content", "attempts") == [("large doubt 0", 2), ("large doubt 1", 3)]


@pytest.mark.parametrize("is_added_later", [False, True])
def test_equal_rows_share_both_answers(ws, models, is_added_later):
    models.small["fern"] = CUT
    names = ["fern", "doubt"] * 2
    if is_added_later:
        write_job(ws, names, dedupe=True, escalate=None)
        ws.run()
    write_job(ws, names, dedupe=True)
    ws.run()
    ws.lose_journal()
    write_job(ws, [*names, "fern", "doubt"], dedupe=True)
    ws.run()
    assert models.take_sent() == ["large doubt", "large fern", "small doubt", "small fern"]
    assert ws.column("content") == ["large fern", "large doubt"] * 3


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.parametrize("price", [0, 100])
def test_equal_rows_part_where_when_reads_the_row(ws, models, price, is_added_later):
    if is_added_later:
        write_job(ws, ["fern"] * 3, dedupe=True, escalate=None)
        ws.run()
    write_job(ws, ["fern"] * 3, dedupe=True, escalate={"model": LARGE, "when": f"row.price == {price}"})
    ws.run()
    ws.lose_journal()
    ws.run()
    assert models.take_sent() == ["large fern", "small fern"]
    assert ws.column("model") == [LARGE if each == price else MODEL for each in (0, 100, 200)]


def test_a_preview_says_which_rows_escalated_and_the_run_reuses_both_answers(ws, models):
    write_job(ws)
    assert [(row.content, row.escalated) for row in ws.preview().rows] == [("small fern", False), ("large doubt", True)]
    assert ws.run().requests == 0 and ws.column("model") == [MODEL, LARGE]


def test_steps_inherit_the_table_and_when_can_read_an_earlier_step(ws, models):
    steps = {
        "text": {"prompt": "{{ name }}"},
        "tag": {"prompt": "tag {{ id }}", "escalate": {"model": LARGE, "when": "'large' in row.text"}},
    }
    write_job(ws, prompt=None, steps=steps)
    ws.run()
    assert ws.columns("text", "tag") == [("small fern", "small tag r0"), ("large doubt", "large tag r1")]


def test_an_inherited_when_must_fit_each_step(ws):
    ws.write("schema.json", json.dumps(SCHEMA))
    steps = {"sort": {"prompt": "{{ name }}", "schema": "schema.json"}, "tag": {"prompt": "{{ sort.label }}"}}
    write_job(ws, prompt=None, steps=steps, escalate={"model": LARGE, "when": "label == 'other'"})
    with pytest.raises(JobError, match=r'Step tag: \[escalate\] when uses "label"'):
        ws.run()
    assert not ws.provider.requests
