"""Tests what is kept when a run is killed, receives a signal or runs out of time or disk space."""

import json
import os
import pty
import resource
import signal
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from provider import MockAnswer, MockProvider, RawResponse, default_answer, make_chunk, sse
from workspace import Workspace, prompt_rows, wait_for


@settings(max_examples=4, phases=["generate"])
@given(st.lists(st.integers(1, 60), min_size=1, max_size=3), st.integers(1, 12), st.booleans())
def test_kills_at_any_moment_lose_only_the_replies_in_flight(tmp_path_factory, gaps, concurrency, stream):
    provider = MockProvider()
    ws = Workspace(tmp_path_factory.mktemp("kills"), provider)
    try:
        provider.script = lambda request: MockAnswer(delay_s=0.002)
        ws.job(prompt_rows(200), stream=stream, limits={"concurrency": concurrency})
        for gap in gaps:
            kill_at = min(200, len(provider.requests) + gap)
            run = ws.start("run", "job.toml")
            wait_for(lambda kill_at=kill_at: len(provider.requests) >= kill_at)
            run.kill()
            run.wait()
        ws.run()
        ledger = ws.ledger()
        interrupted = [attempt for attempt in ledger if attempt["error_code"] == "interrupted"]
        assert ws.column("content") == [default_answer(f"topic {n}") for n in range(200)]
        assert len(provider.requests) <= len(ledger) == 200 + len(interrupted) <= 200 + len(gaps) * concurrency
        assert all(attempt["usage_estimated"] for attempt in interrupted)
    finally:
        ws.close()
        provider.stop()


@pytest.fixture
def paused_run(ws, provider):
    """Yield a run with six rows answered and four in flight, and the event that lets those four be answered."""
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 6 else None)
    ws.job(prompt_rows(20), limits={"concurrency": 4})
    run = ws.start("run", "job.toml", "--json")
    wait_for(lambda: len(provider.requests) == 10)
    yield run, gate
    gate.set()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_the_requests_in_flight(ws, provider, paused_run, signal_number):
    run, gate = paused_run
    run.send_signal(signal_number)
    assert "Stopping" in run.stderr.readline()
    gate.set()
    summary = json.loads(run.communicate()[0])
    exit_code = 128 + signal_number
    assert (run.returncode, summary["exit_code"], summary["stopped"]) == (exit_code, exit_code, "signal")
    assert ws.column("status").count("ok") == 10
    assert ws.run().requests == 10


def test_a_second_signal_stops_waiting(ws, paused_run):
    run, _ = paused_run
    run.send_signal(signal.SIGINT)
    run.stderr.readline()
    run.send_signal(signal.SIGINT)
    assert run.wait(20) == 130 and ws.column("status").count("ok") == 6
    assert [attempt["error_code"] for attempt in ws.ledger()].count("interrupted") == 4


def test_closing_the_terminal_keeps_the_replies_in_flight(ws, provider):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    ws.job(prompt_rows(6), limits={"concurrency": 4})
    window, terminal = pty.openpty()
    run = ws.start("run", "job.toml", stdout=terminal, stderr=terminal)
    os.close(terminal)
    wait_for(lambda: len(provider.requests) == 4)
    os.close(window)
    run.send_signal(signal.SIGHUP)
    assert ws.json("status", "job.toml")["running"]
    run.send_signal(signal.SIGHUP)
    assert ws.json("status", "job.toml")["running"]
    gate.set()
    assert (run.wait(60), ws.column("status").count("ok")) == (128 + signal.SIGHUP, 4)


def test_a_run_under_nohup_goes_on(ws, provider):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    ws.job(prompt_rows(3), limits={"concurrency": 1})
    run = ws.start("run", "job.toml", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wait_for(lambda: provider.requests)
    run.send_signal(signal.SIGHUP)
    gate.set()
    assert (run.wait(60), ws.column("status")) == (0, ["ok"] * 3)


def test_a_run_puts_back_its_deleted_lock_file(ws, paused_run):
    lock_file = ws.folder / "out.parquet.lock"
    lock_file.unlink()
    wait_for(lock_file.exists)
    ws.cli("run", "job.toml", code=6)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can lock a part of a folder.")
def test_the_lock_holds_without_its_file_and_only_for_its_output(ws, paused_run):
    run, _ = paused_run
    run.send_signal(signal.SIGSTOP)  # It cannot put the file back now.
    (ws.folder / "out.parquet.lock").unlink()
    assert ws.status().running
    ws.cli("run", "job.toml", code=6)
    assert ws.run(output="other.parquet", limit=0).requests == 0


def test_a_second_run_is_locked_out_but_status_still_works(ws, paused_run):
    assert "Another run" in ws.cli("run", "job.toml", code=6).stderr
    status = ws.json("status", "job.toml")
    assert (status["rows"], status["ok"], status["requests"], status["running"]) == (20, 6, 6, True)


def test_an_abandoned_reply_keeps_its_ids_in_the_ledger(ws, provider):
    provider.script = lambda request: RawResponse([sse({"id": "gen-1"} | make_chunk(content="Half")), 3600])
    ws.job(prompt_rows(2), stream=True, limits={"concurrency": 1, "deadline": 2, "grace": 0.5})
    summary = ws.run()
    (attempt,) = ws.ledger()
    assert (summary.stopped, summary.exit_code, summary.pending) == ("deadline", 5, 2)
    assert (attempt["error_code"], attempt["request_id"], attempt["completion_id"]) == ("interrupted", "req-1", "gen-1")


def test_a_full_disk_stops_the_run_and_leaves_the_old_output(ws, provider):
    ws.job(prompt_rows(2), limits={"concurrency": 2})
    ws.run()
    before = (ws.folder / "out.parquet").read_bytes()
    provider.script = lambda request: MockAnswer("x" * 50_000)
    ws.input(prompt_rows(100))
    failed = ws.cli(
        "run", "job.toml", code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2)
    )
    assert "journal" in failed.stderr and (ws.folder / "out.parquet").read_bytes() == before
    assert ws.run().ok == 100 and len(provider.requests) <= 102


def test_ctrl_c_while_the_program_loads_is_never_dropped(ws, provider):
    """The signal arrives in a finaliser, where Python ignores exceptions as it does in its import callbacks."""
    ws.job(prompt_rows(1))
    ws.write("early/click.py", "import os, signal\nclass A:\n def __del__(self): signal.raise_signal(2)\nA()")
    ws.cli("run", "job.toml", env=os.environ | {"PYTHONPATH": ws.at("early")}, code=-signal.SIGINT)
    assert not provider.requests
