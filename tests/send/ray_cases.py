"""Tests that need a Ray cluster. test_ray.py runs them in a namespace where loopback is the only network."""

import json
import signal
import socket
import threading
from itertools import pairwise

import pytest
import ray_sandbox
from judges import WriterAndJudge, is_for_judge, judge_table
from packed import with_packs
from provider import API_KEY, MockAnswer, MockError, default_answer, make_tool_call
from workspace import PRICES, prompt_rows, wait_for

from bulkgen.send.ray import pool

TOOL = '''
import os
from pathlib import Path
from helper import UNITS

def count(sku: str) -> dict:
    """Count stock."""
    return {"units": UNITS, "process": os.getpid(), "town": Path("town.txt").read_text()}

def check(row, answer):
    return None if "Leeds" in answer else "Name the town."
'''
LEAKING_TOOL = '''
from pathlib import Path

def count() -> int:
    """Count stock."""
    raise OSError(Path("key.txt").read_text())

def check(row, answer):
    return Path("key.txt").read_text()
'''
FREEZING_TOOL = '''
import ctypes
from pathlib import Path

def count() -> int:
    """Count stock."""
    if not (marker := Path(__file__).with_name("frozen")).exists():
        marker.touch()
        ctypes.PyDLL(None).sleep(600)  # This holds the GIL, as native code can.
    return 38
'''


@pytest.fixture(scope="module")
def cluster():
    with ray_sandbox.start_cluster(nodes=2) as started:
        yield started


def test_tools_and_checks_run_on_actors_and_the_key_is_not_logged(ws, provider, cluster):
    running, _, logs = cluster
    replies = {
        1: MockAnswer(tool_calls=[make_tool_call("c", "count", '{"sku": "A"}')]),
        2: MockAnswer("38."),
        3: MockAnswer("38 in Leeds."),
    }
    provider.script = lambda request: replies[request.occurrence]
    ws.write("shop.py", TOOL)
    ws.write("helper.py", "UNITS = 38")
    ws.write("town.txt", "Leeds")
    ws.job(prompt_rows(6), tools=["shop.py:count"], check="shop.py:check", stream=True)
    process = ws.cli("run", "job.toml", "--ray", running.address, "--workers", 2, "--quiet", fresh=True)
    assert ws.column("content") == ["38 in Leeds."] * 6 and process.stdout + process.stderr == ""
    results = [json.loads(request.messages[2]["content"]) for request in provider.requests if request.occurrence == 2]
    assert {(result["units"], result["town"]) for result in results} == {(38, "Leeds")}
    assert ws.processes[0].pid not in {result["process"] for result in results}
    assert not [path for path in logs.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("source", [{"api_key_env": "SHOP_KEY"}, {"api_key_file": "${SHOP_FOLDER}/key.txt"}])
def test_a_key_that_only_the_driver_has_is_redacted_on_actors(ws, provider, cluster, monkeypatch, source):
    key = "shop-4e7a19c0b2d8"
    monkeypatch.setenv("SHOP_FOLDER", str(ws.folder))
    if "api_key_env" in source:
        monkeypatch.setenv("SHOP_KEY", key)
    ws.write("key.txt", key)
    ws.write("shop.py", LEAKING_TOOL)
    replies = {1: MockAnswer(tool_calls=[make_tool_call("c", "count", "{}")]), 2: MockAnswer(f"It is {key}.")}
    provider.script = lambda request: replies.get(request.occurrence, MockError(400, "denied", key))
    ws.job(prompt_rows(1), tools=["shop.py:count"], check="shop.py:check", **source)
    ws.cli("run", "job.toml", "--ray", cluster[0].address, "--workers", 1, code=3)
    assert [message["content"].count("[key]") for message in provider.requests[2].messages[2:]] == [1, 1, 1]
    assert key not in str(ws.open_job().show("q0"))


def test_the_checks_table_is_applied_on_actors(ws, provider, cluster):
    provider.script = lambda request: MockAnswer("A cheap one, for 9" if request.occurrence == 1 else "Just q0")
    ws.write("words.txt", "cheap")
    ws.job(prompt_rows(1), checks={"numbers": True, "forbid": '{% include "words.txt" %}', "require": ["{{ id }}"]})
    assert ws.run(ray=cluster[0].address, workers=1).ok == 1
    assert all(f"{rule}: " in provider.requests[1].messages[-1]["content"] for rule in ("numbers", "forbid", "require"))


def test_endpoints_fail_over_on_actors(ws, provider, cluster):
    provider.script = lambda request: MockError(402) if request.headers["x-key"] == "spent" else None
    ws.job(
        prompt_rows(20), endpoints=[{"headers": {"X-Key": "spent"}}, {"headers": {"X-Key": "good"}, "standby": True}]
    )
    assert ws.run(ray=cluster[0].address, workers=1).ok == 20 and set(ws.column("endpoint")) == {"2"}


def test_a_refused_form_of_request_is_worked_around_on_actors(ws, provider, cluster):
    def script(request):
        refused = request.body.keys() & {"stream_options", "response_format"}
        return MockError(400, message=f"Unknown field: {min(refused)}") if refused else MockAnswer('{"n": 1}')

    provider.script = script
    ws.write("schema.json", json.dumps({"type": "object", "required": ["n"]}))
    ws.job(prompt_rows(30), provider="vllm", schema="schema.json", stream=True, limits={"attempts": 1})
    assert ws.run(ray=cluster[0].address, workers=2).ok == 30
    assert sum(bool(request.usage) for request in provider.requests) == 30
    assert ws.warnings.count("refused") == 2


def test_actors_send_packs_and_check_their_rows(ws, provider, cluster):
    provider.script = with_packs(lambda request: MockAnswer("Repaired") if len(request.messages) > 1 else None)
    ws.job(prompt_rows(12), pack=6, checks={"forbid": ["topic 3"]})
    summary = ws.run(ray=cluster[0].address, workers=1)
    assert (summary.ok, summary.requests) == (12, 3)
    assert ws.column("content")[2:4] == [default_answer("topic 2"), "Repaired"]


def test_actors_ask_a_judge_with_its_own_key(ws, provider, cluster, monkeypatch):
    monkeypatch.setenv("READER_KEY", "reader-0123456789")
    script = WriterAndJudge(provider)
    script.boasts = {"topic 1 #1"}
    ws.job(prompt_rows(4), judge=judge_table(api_key_env="READER_KEY"))
    assert ws.run(ray=cluster[0].address, workers=1).ok == 4 and script.counts == (5, 5)
    assert {(is_for_judge(request), request.headers["authorization"]) for request in provider.requests} == {
        (False, f"Bearer {API_KEY}"),
        (True, "Bearer reader-0123456789"),
    }


def test_actors_apply_when_and_ask_the_second_model_with_its_own_key(ws, provider, cluster, monkeypatch):
    monkeypatch.setenv("EXPERT_KEY", "expert-0123456789")
    ws.job(prompt_rows(3), escalate={"model": "Expert", "when": "row.id == 'q1'", "api_key_env": "EXPERT_KEY"})
    assert ws.run(ray=cluster[0].address, workers=1).escalated == 1
    sent = [(request.body["model"], request.headers["authorization"]) for request in provider.requests]
    assert len(sent) == 4 and [pair for pair in sent if API_KEY not in pair[1]] == [
        ("Expert", "Bearer expert-0123456789")
    ]


def test_each_step_runs_on_actors_and_its_check_sees_the_earlier_fields(ws, provider, cluster):
    provider.script = lambda request: MockAnswer('{"town": "Leeds"}' if request.prompt == "Where?" else "In Leeds.")
    ws.write("place.json", '{"type": "object", "properties": {"town": {"type": "string"}}}')
    ws.write("rules.py", "def check(row, answer):\n    return None if row['place']['town'] in answer else 'Name it.'\n")
    steps = {
        "place": {"prompt": "Where?", "schema": "place.json"},
        "advert": {"prompt": "Sell in {{ place.town }}", "check": "rules.py:check"},
    }
    ws.job([{"id": "a"}, {"id": "b"}], steps=steps)
    summary = ws.run(ray=cluster[0].address, workers=1)
    assert (summary.ok, summary.requests, ws.column("advert")) == (2, 4, ["In Leeds."] * 2)


def test_a_later_step_joins_the_cluster_again_after_the_run_has_tried_it(ws, cluster):
    steps = {"long": {"prompt": "{{ id }}"}, "short": {"prompt": "{{ long }}", "ray": cluster[0].address, "workers": 1}}
    ws.job([{"id": "a"}], steps=steps)
    assert ws.json("run", "job.toml")["ok"] == 1


def test_an_unresponsive_actor_is_replaced_and_nothing_is_paid_for_again(ws, provider, cluster, monkeypatch):
    monkeypatch.setattr(pool, "RESPONSE_TIMEOUT_S", 2.0)
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("c", "count", "{}")]) if request.occurrence == 1 else MockAnswer("38.")
    )
    ws.write("shop.py", FREEZING_TOOL)
    ws.job(prompt_rows(1), tools=["shop.py:count"], limits={"tool_timeout": 3})
    assert ws.run(ray=cluster[0].address, workers=1).ok == 1
    assert (ws.folder / "frozen").exists() and [
        request.messages[2]["content"] for request in provider.requests[1:]
    ] == ["38"]


def test_a_signal_costs_nothing_and_the_job_goes_on_without_ray(ws, provider, cluster):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 10 else None)
    ws.job(prompt_rows(40), limits={"concurrency": 4})
    run = ws.start("run", "job.toml", "--ray", "auto", "--workers", 1)
    wait_for(lambda: len(provider.requests) == 14)
    run.send_signal(signal.SIGTERM)
    assert any("Stopping" in line for line in run.stderr)
    gate.set()
    assert run.wait(60) == 143 and ws.column("status").count("ok") == 14
    assert ws.run().ok == 40 == len(provider.requests)


def test_a_chained_job_withdraws_what_actors_made_from_a_rejected_text(ws, provider, cluster):
    ws.job(prompt_rows(2), review="optional")
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="Shorten {{ content }}")
    ws.run()
    assert ws.run("next.toml", ray=cluster[0].address, workers=1).ok == 2
    ws.decide(q0="reject")
    assert ws.run("next.toml", ray=cluster[0].address, workers=1).requests == 0
    assert [content is None for content in ws.column("content", "next.parquet")] == [True, False]


# The next two tests remove the nodes of the shared cluster, so any other test that needs it must come before them.


def test_a_killed_node_costs_only_its_requests_in_flight(ws, provider, cluster):
    running, nodes, _ = cluster
    gate = threading.Event()
    cost = (50 * 2.0 + 100 * 10.0) / 1e6
    usage = {"prompt_tokens": 50, "completion_tokens": 100}
    provider.script = lambda request: MockAnswer(usage=usage, delay_s=0.1, gate=gate if request.number > 150 else None)
    limits = {"rpm": 2400, "concurrency": 12, "budget": 200 * cost, "budget_per": "month", "attempts": 1}
    ws.job(prompt_rows(260), prices=PRICES, params={"max_tokens": 100}, limits=limits)
    run = ws.start("run", "job.toml", "--ray", running.address, "--workers", 2)
    wait_for(lambda: len(provider.requests) == 162, 120)
    running.remove_node(nodes[0], allow_graceful=False)
    assert any("actor was lost" in message for message in run.stderr)
    gate.set()
    run.communicate(timeout=120)
    assert run.returncode == 5 and 180 < len(provider.requests) <= 200

    ws.cli("run", "job.toml", "--ray", running.address, "--budget", 1)
    assert ws.column("content") == [default_answer(f"topic {n}") for n in range(260)]
    ledger = ws.ledger()
    interrupted = [attempt for attempt in ledger if attempt["error_code"] == "interrupted"]
    assert 0 < len(interrupted) < 12 and 260 < len(provider.requests) <= len(ledger) == 260 + len(interrupted)
    starts = [attempt["started_at"].timestamp() for attempt in ledger]
    assert all(later - earlier > 0.85 for earlier, later in pairwise(starts[::40])), "more than rpm in a second"


def test_with_every_node_lost_nothing_is_charged_and_the_output_is_written(ws, provider, cluster):
    running, nodes, _ = cluster
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 10 else None)
    ws.job(prompt_rows(40), limits={"concurrency": 4, "patience": 2})
    run = ws.start("run", "job.toml", "--ray", running.address, "--workers", 1, "--json")
    wait_for(lambda: len(provider.requests) == 14, 120)
    for node in set(nodes) & running.worker_nodes:
        running.remove_node(node, allow_graceful=False)
    summary = json.loads(run.communicate(timeout=120)[0])
    gate.set()
    assert (summary["stopped"], summary["requests"], ws.column("status").count("ok")) == ("outage", 14, 10)


def test_a_head_node_that_does_not_answer_is_reported(ws):
    ws.job(prompt_rows(1))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        process = ws.cli("run", "job.toml", "--ray", f"127.0.0.1:{silent.getsockname()[1]}", code=2)
    assert "Cannot join the Ray cluster" in process.stderr
