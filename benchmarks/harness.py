"""Helpers for the benchmarks: starting servers, generating inputs, and measuring whole processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

BENCHMARKS_DIR = Path(__file__).resolve().parent
ROOT = BENCHMARKS_DIR.parent
BULKGEN = Path(sys.executable).with_name("bulkgen")
CONCURRENCY = 256

# Some benchmarks use the Ray sandbox and the tests' simulated providers.
sys.path += [str(ROOT / "scripts"), str(ROOT / "tests/support")]


class Measurement(NamedTuple):
    """The elapsed time, CPU time and peak memory of one process."""

    seconds: float
    cpu_seconds: float
    megabytes: float


@contextmanager
def start_server(*flags: object, script: str = "chat_server.py") -> Iterator[tuple[str, dict]]:
    """Run a server process. Yield its URL, and a dict that is filled with the server's counts when the block ends."""
    command = [sys.executable, BENCHMARKS_DIR / script, *map(str, flags)]
    counts = {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        port = int(process.stdout.readline())
        yield f"http://127.0.0.1:{port}", counts
        stdout, _ = process.communicate()
        counts.update(json.loads(stdout))


def measure(command: list) -> Measurement:
    """Run a command to its end, and return what it used."""
    (measurement,) = measure_together([command])
    return measurement


def measure_together(commands: list[list], core: int | None = None) -> list[Measurement]:
    """Run the commands at the same time. Pinning them to one `core` exposes them all to the same background noise."""
    pin_to_core = None if core is None else lambda: os.sched_setaffinity(0, {core})
    started_at = time.monotonic()
    processes = [
        subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, preexec_fn=pin_to_core)
        for command in commands
    ]
    measurements = []
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Failed: {process.args}")
        seconds = time.monotonic() - started_at
        measurements.append(Measurement(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return measurements


def scale_rows(rows: int, size: float) -> int:
    return max(1, round(rows * size))


def write_prompts(rows: int) -> Path:
    """Write a JSONL file of prompts into a new folder, and return its path."""
    path = Path(tempfile.mkdtemp(dir=Path.cwd()), "in.jsonl")
    with path.open("w") as file:
        for n in range(rows):
            text = f"Write about item {n}. " + "It likes sun, flowers in June and needs little water. " * 3
            file.write(json.dumps({"id": f"SKU-{hash((n, rows)) % 10**15}", "prompt": text}) + "\n")
    return path


def bulkgen_command(url: str, source: Path, *flags: object, command: str = "run") -> list:
    return [BULKGEN, command, source, "--base-url", url, "--model", "bench", *flags]
