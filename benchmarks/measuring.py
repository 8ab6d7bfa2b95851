"""What the benchmarks share: servers, inputs, and the cost of a whole process."""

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

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
sys.path += [str(ROOT / "scripts"), str(ROOT / "tests/support")]
BULKGEN = Path(sys.executable).with_name("bulkgen")
CONCURRENCY = 256


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


@contextmanager
def server(*flags: object, program: str = "server.py") -> Iterator[tuple[str, dict]]:
    """Yield its URL, and a dict that has its counts afterwards."""
    command, counts = [sys.executable, HERE / program, *map(str, flags)], {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}", counts
        counts.update(json.loads(process.communicate()[0]))


def measure(*commands: list, core: int | None = None) -> list[Cost]:
    """Run the commands at once. On one `core`, the machine's noise falls on all of them alike."""
    pin = None if core is None else lambda: os.sched_setaffinity(0, {core})
    started, costs = time.monotonic(), []
    for process in [
        subprocess.Popen(list(map(str, each)), stdout=subprocess.DEVNULL, preexec_fn=pin) for each in commands
    ]:
        _, status, used = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Failed: {process.args}")
        costs.append(Cost(time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024))
    return costs


def prompts(rows: int) -> Path:
    """A new input, in a folder of its own."""
    path = Path(tempfile.mkdtemp(dir=Path.cwd()), "in.jsonl")
    with path.open("w") as file:
        for n in range(rows):
            text = f"Write about item {n}. " + "It likes sun, flowers in June and needs little water. " * 3
            file.write(json.dumps({"id": f"SKU-{hash((n, rows)) % 10**15}", "prompt": text}) + "\n")
    return path


def ours(url: str, source: Path, *flags: object, command: str = "run") -> list:
    return [BULKGEN, command, source, "--base-url", url, "--model", "bench", *flags]
