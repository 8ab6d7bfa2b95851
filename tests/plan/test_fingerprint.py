"""Tests that a rerun does only the work that its changes need, and that it can be stopped during planning."""

import json
import os
import random

import pytest
from provider import default_answer
from workspace import product_rows, prompt_rows, wait_for

from bulkgen.prompts.render import Renderer
from bulkgen.runtime import Interrupts


@pytest.fixture
def rendered(monkeypatch):
    """Return a list to which every row is appended as it is rendered."""
    rows = []
    render = Renderer.render

    def record_and_render(self, row, sample):
        rows.append(row)
        return render(self, row)

    monkeypatch.setattr(Renderer, "render", record_and_render)
    return rows


def test_an_unchanged_rerun_renders_nothing_and_writes_nothing(ws, rendered):
    ws.job(product_rows(30), id="sku", prompt="{{ name }}")
    ws.run()
    before = (ws.folder / "out.parquet").read_bytes()
    rendered.clear()
    assert ws.run().ok == 30
    assert not rendered
    assert (ws.folder / "out.parquet").read_bytes() == before


def test_only_rows_whose_used_cells_changed_are_rendered(ws, rendered):
    ws.job(product_rows(30), id="sku", prompt="{{ name }}")
    ws.run()
    rows = product_rows(30, stock=7)
    rows[9]["name"] = "renamed"
    ws.input(rows)
    rendered.clear()
    assert ws.run().requests == 1
    assert [row["sku"] for row in rendered] == ["P0", "P9"]
    assert ws.column("stock") == [7] * 30
    assert ws.column("content")[9] == default_answer("renamed")


def test_an_edit_that_keeps_the_file_size_and_modification_time_is_detected(ws):
    ws.job(prompt_rows(3))
    ws.run()
    path = ws.folder / "in.jsonl"
    stat = path.stat()
    path.write_text(path.read_text().replace("topic 2", "topic 9"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert ws.run().requests == 1


def test_long_answers_and_a_shuffled_input_are_copied_correctly(ws, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.output.parquet.ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 7)
    rows = prompt_rows(60)
    ws.job(rows)
    ws.run()
    rows = [*rows[5:30], {"id": "new", "prompt": "fresh"}, *random.Random(1).sample(rows[30:], 30)]
    ws.input(rows)
    assert ws.run().requests == 1
    assert ws.column("content") == [default_answer(row["prompt"]) for row in rows]


def test_a_signal_stops_the_run_during_the_scan(ws, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 2)
    interrupts = Interrupts()
    rows = []
    render = Renderer.render

    def interrupt_and_render(self, row, sample):
        interrupts.add()
        rows.append(row)
        return render(self, row)

    monkeypatch.setattr(Renderer, "render", interrupt_and_render)
    ws.job(prompt_rows(50))
    assert ws.run(interrupts=interrupts).stopped == "signal"
    assert len(rows) == 2
    assert not provider.requests


@pytest.mark.parametrize("stop, code", [("signal", 143), ("deadline", 5)])
def test_a_run_can_be_stopped_while_stored_answers_are_checked(ws, stop, code):
    ws.job(prompt_rows(3))
    ws.run()
    before = ws.rows()
    ws.write(
        "rules.py", "import threading\ndef check(row, answer):\n    open('begun', 'w')\n    threading.Event().wait()"
    )
    run = ws.start(
        "run", "job.toml", "--json", "--check", "rules.py:check", "--deadline", 2 if stop == "deadline" else 900
    )
    if stop == "signal":
        wait_for((ws.folder / "begun").exists)
        run.terminate()
    summary = json.loads(run.communicate(timeout=40)[0])
    assert (run.returncode, summary["stopped"], ws.rows()) == (code, stop, before)
