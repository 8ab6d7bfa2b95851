"""Tests sending through Ray. The cases that need a cluster are in ray_cases.py."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import ray_sandbox
from workspace import ROOT, prompt_rows, require_program

from bulkgen import JobError
from bulkgen.cancellation import never_cancelled
from bulkgen.config.load import load_config
from bulkgen.send.ray.actor import CodeBundle
from bulkgen.validation.job_code import load_job_code
from bulkgen.validation.validators import RowValues, ValidationInput


def test_the_cluster_cases_pass_on_two_nodes():
    require_program(ray_sandbox.can_isolate(), "unshare and ip, to keep Ray on loopback")
    command = ray_sandbox.isolate_command(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/send/ray_cases.py"]
    )
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_python_files_of_a_job_are_copied_to_a_node_that_lacks_them(ws, tmp_path_factory):
    ws.write("code/rules.py", "from shared_code.words import WORD\ndef check(row, answer):\n    return WORD\n")
    ws.write("code/shared_code/__init__.py", "")
    words = ws.write("code/shared_code/words.py", "WORD = 'arrived'")
    bundle = CodeBundle.from_config(load_config(str(ws.job(check="code/rules.py:check")), {}))
    words.unlink()
    node = tmp_path_factory.mktemp("node")
    config = bundle.extract(node)
    assert Path(config.validation.check).is_relative_to(node)
    with load_job_code(config) as code:
        given = ValidationInput(pickle.dumps(RowValues({})))
        assert code.validators.validate_blocking(given, "text", never_cancelled).problem == "arrived"


def test_a_job_that_asks_for_ray_is_refused_when_ray_is_not_installed(ws, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Connecting sets some of Ray's variables.
    ws.job(prompt_rows(1))
    assert "Ray is not installed" in ws.refusal(ray="auto")


def test_workers_is_refused_without_ray(ws):
    ws.job(prompt_rows(1), workers=4)
    assert 'ray="auto"' in ws.refusal()


def test_a_function_from_a_notebook_is_bundled_unless_it_cannot_be_pickled(ws):
    lock = threading.Lock()
    word = "arrived"

    def uses_lock(row, answer):
        with lock:
            return word

    bundle = CodeBundle.from_config(load_config(str(ws.job()), {"check": lambda row, answer: word}))
    assert bundle.config.validation.check({}, "") == word
    with pytest.raises(JobError, match="uses_lock cannot be sent"):
        CodeBundle.from_config(load_config(str(ws.job()), {"check": uses_lock}))
