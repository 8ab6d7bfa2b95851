"""A job that runs inside a host program: its thread, its signals and its cancellation."""

import asyncio
import dataclasses
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import closing

import pytest
from provider import MockAnswer
from workspace import prompt_rows, wait_for

import bulkgen


def test_a_run_leaves_the_host_program_as_it_was(ws, capsys):
    def host_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        with closing(asyncio.new_event_loop()) as loop:
            return handlers, gc.get_threshold(), logging.getLogger("bulkgen").handlers, type(loop)

    async def notebook():
        return bulkgen.run(ws.folder / "job.toml", limit=1)

    ws.job(prompt_rows(2))
    before = host_state()
    summary = asyncio.run(notebook())
    assert (summary.ok, summary.pending) == (1, 1)
    assert host_state() == before
    assert capsys.readouterr() == ("", "")
    optional_fields = {"steps", "awaiting", "applied", "published", "outdated_in_shop", "also_exceeds_max_failed"}
    assert dataclasses.asdict(summary).keys() - optional_fields == ws.json("run", "job.toml").keys()


def test_an_exit_from_a_signal_handler_of_the_host_stops_the_job_first(ws, provider, caplog):
    def signal_the_host(request):
        os.kill(os.getpid(), signal.SIGUSR1)
        wait_for(lambda: "Stopping" in caplog.text)

    provider.script = signal_the_host
    ws.job(prompt_rows(5))
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    with pytest.raises(SystemExit, match="7"):
        bulkgen.run(ws.folder / "job.toml", concurrency=1)
    signal.signal(signal.SIGUSR1, previous_handler)
    assert ws.column("status") == ["ok", *["pending"] * 4]


def test_the_host_may_change_its_folder_during_a_run(ws, provider, monkeypatch, tmp_path_factory):
    provider.script = lambda request: os.chdir(tmp_path_factory.mktemp("elsewhere"))
    ws.job(prompt_rows(1))
    monkeypatch.chdir(ws.folder)
    bulkgen.run("job.toml", output="other.parquet")
    assert ws.column("status", "other.parquet") == ["ok"]


def test_cancelling_arun_stops_the_job_as_a_signal_does(ws, provider, caplog):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    job = ws.job(prompt_rows(20))

    async def cancel():
        task = asyncio.create_task(bulkgen.arun(job, concurrency=3))
        await asyncio.to_thread(wait_for, lambda: len(provider.requests) == 3)
        with pytest.raises(bulkgen.LockedError):
            await bulkgen.arun(job)
        task.cancel()
        await asyncio.to_thread(wait_for, lambda: "Stopping" in caplog.text)
        # anyio cancels a task repeatedly, like this.
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.1)
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert ws.column("status").count("ok") == 3 == len(provider.requests)
