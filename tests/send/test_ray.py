import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import ray_sandbox
from workspace import ROOT, asks, needs

from bulkgen import JobError
from bulkgen.config.load import load_config
from bulkgen.runtime import never_cancelled
from bulkgen.send.ray.actor import CodeBundle
from bulkgen.validation.job_code import job_code


def test_on_a_two_node_cluster():
    needs(ray_sandbox.can_isolate(), "unshare and ip, to keep Ray on loopback")
    command = ray_sandbox.isolated(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/send/ray_cases.py"]
    )
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_job_s_python_files_travel_to_a_node_that_lacks_them(ws, tmp_path_factory):
    ws.write("code/rules.py", "from travelling.words import WORD\ndef check(row, answer):\n    return WORD\n")
    ws.write("code/travelling/__init__.py", "")
    words = ws.write("code/travelling/words.py", "WORD = 'arrived'")
    luggage = CodeBundle.of(load_config(str(ws.job(check="code/rules.py:check")), {}))
    words.unlink()
    node = tmp_path_factory.mktemp("node")
    job = luggage.unpack(node)
    assert Path(job.validation.check).is_relative_to(node)
    with job_code(job) as code:
        assert code.validators.validate_blocking(pickle.dumps({}), "text", never_cancelled).problem == "arrived"


def test_without_the_extras_nothing_of_them_is_imported(ws):
    ws.job(asks(1))
    program = "import sys, bulkgen; bulkgen.run('job.toml'); print(*{'ray', 'obstore', 'jinja2'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", program], cwd=ws.folder, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "" and ws.column("status") == ["ok"]


def test_workers_without_ray_is_a_mistake(ws):
    ws.job(asks(1), workers=4)
    assert "--ray" in ws.refusal()


def test_a_notebook_s_function_travels_unless_it_holds_what_cannot(ws):
    lock, word = threading.Lock(), "arrived"

    def held_back(row, answer):
        with lock:
            return word

    assert (
        CodeBundle.of(load_config(str(ws.job()), {"check": lambda row, answer: word})).config.validation.check({}, "")
        == word
    )
    with pytest.raises(JobError, match="held_back cannot travel"):
        CodeBundle.of(load_config(str(ws.job()), {"check": held_back}))
