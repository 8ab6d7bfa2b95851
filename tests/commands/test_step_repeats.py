"""Tests that a job with steps does only once what a single job does once."""

import pytest
from provider import MockAnswer, MockError
from workspace import product_rows

STEPS = {"blurb": {"prompt": "Blurb {{ name }}"}, "label": {"prompt": "Label {{ sku }}"}}


@pytest.mark.parametrize("command", ["run", "plan", "preview"])
def test_a_warning_about_the_input_or_a_table_is_given_once_and_names_no_step(ws, command):
    for name in ("in.csv", "sizes.csv"):
        ws.write(name, "sku,name,price,stock\nP0,fern,2,1\nP1,moss,3,1\nP2,ivy,4,1\nTotal,,9,3\n")
    steps = {name: step | {"params": {"temprature": 0}} for name, step in STEPS.items()}
    ws.job(input="in.csv", id="sku", data={"sizes": "sizes.csv"}, steps=steps)
    getattr(ws, command)()
    about_files = [line for line in ws.warnings.splitlines() if "temprature" not in line]
    assert len(about_files) == 2 and not any(line.startswith("Step") for line in about_files)
    assert ws.warnings.count("temprature") == 2


@pytest.mark.parametrize("batches", ["openai"], indirect=True)
def test_a_step_that_sends_twice_in_a_run_gives_up_on_a_row_once(ws, batches):
    def count_failures():
        return sum(request.prompt == "Label P0" for request in batches.live)

    def end_batch_after_labels(method, path):
        batches.keeps_batches_open = not count_failures()

    batches.script = lambda request: MockError(500) if request.prompt == "Label P0" else MockAnswer()
    batches.before = end_batch_after_labels
    steps = STEPS | {"blurb": STEPS["blurb"] | {"batch": True}}
    ws.job(product_rows(3), id="sku", provider=batches.name, limits={"attempts": 2}, steps=steps)
    summary = ws.run()
    assert (summary.ok, summary.failed, count_failures()) == (2, 1, 2)
    batches.script = lambda request: MockAnswer()
    assert ws.run().ok == 3
