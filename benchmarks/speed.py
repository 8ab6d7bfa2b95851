"""The benchmarks that compare bulkgen's rows a second with a baseline. `size` scales the number of rows."""

import json
import subprocess
import sys
from collections.abc import Iterator

from harness import (
    BENCHMARKS_DIR,
    CONCURRENCY,
    ROOT,
    bulkgen_command,
    measure,
    measure_together,
    scale_rows,
    start_server,
    write_prompts,
)
from tables import Speed, compare_speeds

BASELINES_SCRIPT = BENCHMARKS_DIR / "baselines.py"
# The other client is installed in a separate virtual environment.
FLEXLLM_VERSION = "0.17.10"
FLEXLLM_PYTHON = ROOT / ".cache/flexllm/bin/python"
# Every answer of the server passes these rules, so both jobs send the same requests.
CHECKS_TABLE = """
[checks]
numbers = true
no_chatter = true
min_words = 50
max_length = 2000
forbid = ["best price", "cheapest", "finest", "guaranteed", "world class", "miracle", "must have", "number one"]
"""


def overhead(size: float) -> Iterator[Speed]:
    """Compare the rows for each second of CPU time with those of a loop that stores nothing."""
    for job, baseline, flags, full_rows in (
        ("Whole replies", "bare", [], 40_000),
        ("Streamed replies", "bare-stream", ["--stream"], 20_000),
    ):
        rows = scale_rows(full_rows, size)
        source = write_prompts(rows)
        with start_server() as (url, _):
            commands = [
                bulkgen_command(url, source, "--concurrency", CONCURRENCY, *flags),
                [sys.executable, BASELINES_SCRIPT, baseline, url, source, CONCURRENCY],
            ]
            speed, bare_speed = (rows / result.cpu_seconds for result in measure_together(commands, core=0))
        yield compare_speeds("overhead", job, speed, "A bare loop", bare_speed)


def checks(size: float) -> Iterator[Speed]:
    """Compare the rows for each second of CPU time with and without `[checks]`."""
    rows = scale_rows(20_000, size)
    with start_server() as (url, _):
        commands = []
        for table in (CHECKS_TABLE, ""):
            job = write_prompts(rows).with_name("job.toml")
            job.write_text(f'input = "in.jsonl"\n{table}')
            commands.append(bulkgen_command(url, job, "--concurrency", CONCURRENCY, "--max-failed", 0))
        speed, plain_speed = (rows / result.cpu_seconds for result in measure_together(commands, core=0))
    yield compare_speeds("checks", "Five rules", speed, "No checks", plain_speed)


def peer(size: float) -> Iterator[Speed]:
    """Compare the rows for each second of elapsed time with those of flexllm."""
    if not FLEXLLM_PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", FLEXLLM_PYTHON.parent.parent], check=True)
    subprocess.run([FLEXLLM_PYTHON, "-m", "pip", "install", "--quiet", f"flexllm=={FLEXLLM_VERSION}"], check=True)
    rows = scale_rows(30_000, size)
    source = write_prompts(rows)
    with start_server() as (url, _):
        peer_speed = rows / measure([FLEXLLM_PYTHON, BASELINES_SCRIPT, "flexllm", url, source, CONCURRENCY]).seconds
        speed = rows / measure(bulkgen_command(url, source, "--concurrency", CONCURRENCY)).seconds
    yield compare_speeds("peer", "Whole replies", speed, f"flexllm {FLEXLLM_VERSION}", peer_speed)


def ray(size: float) -> Iterator[Speed]:
    """Compare the rows for each second of CPU time of Ray's driver with those of a local run."""
    import ray_sandbox

    command = ray_sandbox.isolate_command([sys.executable, str(BENCHMARKS_DIR / "ray_driver.py"), str(size)])
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    # Ray may print lines of its own before the results.
    for job, (speed, local_speed) in json.loads(result.stdout.splitlines()[-1]).items():
        yield compare_speeds("ray", job, speed, "A local run", local_speed)
