"""Runs the tests of AWS profiles where loopback is the only network, since a fault would send requests to Amazon."""

import subprocess
import sys

import ray_sandbox
from workspace import ROOT, require_program


def test_the_profile_cases_pass_without_a_network():
    require_program(ray_sandbox.can_isolate(), "unshare and ip, to keep S3 requests on loopback")
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/io/aws_profile_cases.py"]
    command = ray_sandbox.isolate_command(pytest_command)
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
