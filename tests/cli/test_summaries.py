"""Summaries leave out the figures that would mislead."""

from dataclasses import replace

import pytest
from workspace import MODEL, prompt_rows

import bulkgen
from bulkgen.cli.printing import print_comparison, print_summary
from bulkgen.config.settings import Price


class RecordingTerminal:
    """Keeps each printed line under its label."""

    def __init__(self):
        self.lines = {}

    def print(self, text="", label="", **style):
        self.lines[label.strip()] = text

    def print_field(self, label, text, *color, **style):
        self.lines[label] = text


def printed(print_result, result):
    terminal = RecordingTerminal()
    print_result(terminal, result)
    return terminal.lines


def submit(ws, batches):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(4), {"wait": 0, "poll": 0.01})
    assert ws.run().stopped == "batch"


def test_cancelling_a_batch_that_has_not_started_reports_no_charge(ws, batches):
    submit(ws, batches)
    assert printed(print_summary, ws.cancel())["Sent"] == "4 requests, with no answer and no charge"
    assert "cost unknown" not in ws.cli("runs", "job.toml").stdout


def test_a_forgotten_batch_is_not_reported_as_free(ws, batches):
    submit(ws, batches)
    batches.batches.clear()
    assert "estimated for 4 requests" in printed(print_summary, ws.cancel(forget=True))["Sent"]


def test_the_concurrency_is_printed_only_for_a_run_of_many_requests(ws):
    ws.job(prompt_rows(1))
    slow = replace(ws.run(), seconds=20.0, pace={"in_flight": 1})
    lines = printed(print_summary, slow)
    assert "Pace" not in lines and lines["Sent"].endswith("cost unknown")
    assert printed(print_summary, replace(slow, requests=50))["Pace"] == "up to 1 request at once"


@pytest.mark.parametrize(("latency_s", "text"), [(0.004, "; less than 0.1 s per row"), (1.26, "; 1.3 s per row")])
def test_compare_does_not_round_a_short_time_to_zero(ws, latency_s, text):
    job_file = ws.job(prompt_rows(1))
    comparison = bulkgen.compare([job_file], model=[MODEL, "Amara Quick"], page=ws.folder / "compare.html")
    candidate = replace(comparison.candidates[0], latency_s=latency_s)
    assert printed(print_comparison, replace(comparison, candidates=[candidate]))["Tokens"].endswith(text)


def test_the_error_for_bad_prices_names_every_key(ws):
    ws.job(prompt_rows(1), prices={MODEL: {"input": 1, "ouput": 2}})
    words = ws.refusal().replace(",", " ").split()
    assert {*Price._fields, "batch_factor"} <= set(words)
