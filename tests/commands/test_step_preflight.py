"""Tests that a run of a job with steps finds what would stop a later step before any step sends."""

from contextlib import contextmanager

import pytest
from workspace import product_rows

from bulkgen import JobError

pytestmark = pytest.mark.usefixtures("numbered")

STEPS = {
    "blurb": {"prompt": "Blurb {{ name }}"},
    "dutch": {"prompt": "Dutch {{ blurb }}"},
    "title": {"prompt": "Title {{ dutch }}"},
}


def write_job(ws, rows, **changes):
    ws.job(product_rows(rows), id="sku", steps={name: step | changes.get(name, {}) for name, step in STEPS.items()})


def lose_outputs(ws, names):
    for name in names:
        (ws.folder / f"out.{name}.parquet").unlink()


@pytest.mark.parametrize(
    ("lost", "changed"), [(["blurb"], "dutch"), (["dutch"], "title"), (["blurb", "dutch"], "title")]
)
def test_the_guard_examines_the_steps_after_a_lost_output_before_anything_is_sent(ws, monkeypatch, lost, changed):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    write_job(ws, 2)
    ws.run()
    lose_outputs(ws, lost)
    write_job(ws, 3, **{changed: {"prompt": f"New {STEPS[changed]['prompt']}"}})
    assert ws.plan().guard.startswith(f"Step {changed}: This run would replace 2")
    assert ws.refusal().startswith(f"Step {changed}: This run would replace 2") and len(ws.provider.requests) == 6
    write_job(ws, 3)
    assert (ws.run().ok, len(ws.provider.requests)) == (3, 9)


def test_a_run_and_a_retry_send_their_rows_after_they_have_written_a_lost_output(ws):
    write_job(ws, 2)
    ws.run()
    lose_outputs(ws, ["blurb", "dutch"])
    write_job(ws, 3)
    assert ws.plan().guard is None
    summary = ws.run()
    assert (summary.ok, summary.requests, summary.stopped) == (3, 3, None)
    lose_outputs(ws, ["blurb"])
    assert ws.retry(ids=["P0"]).requests == 3
    assert [(run.run, run.exit_code) for run in ws.runs()] == [(1, 0), (2, 0), (3, 0)]


@pytest.fixture
def unreachable_cluster(monkeypatch):
    @contextmanager
    def refuse(address, interrupts):
        raise JobError("Cannot join the Ray cluster")
        yield

    monkeypatch.setattr("bulkgen.send.ray.cluster.connect_to_cluster", refuse)
    monkeypatch.setattr("bulkgen.commands.steps.run.require_ray", lambda address: None)


@pytest.mark.usefixtures("unreachable_cluster")
@pytest.mark.parametrize("command", ["run", "preview"])
def test_a_later_step_s_unreachable_cluster_is_found_before_the_first_step_sends(ws, command):
    write_job(ws, 2, title={"ray": "auto"})
    with pytest.raises(JobError, match=r"^Step title: Cannot join"):
        getattr(ws, command)()
    assert not ws.provider.requests


@pytest.mark.usefixtures("unreachable_cluster")
def test_a_step_that_will_send_nothing_needs_no_cluster(ws):
    write_job(ws, 2)
    ws.run()
    write_job(ws, 2, dutch={"ray": "auto"}, title={"prompt": "Heading {{ dutch }}"})
    assert ws.run().requests == 2
    write_job(ws, 3, dutch={"ray": "auto"})
    assert ws.run(step="blurb").requests == 1
