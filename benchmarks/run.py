"""Measures whole processes against a server on loopback. It needs Linux, two cores and an otherwise idle machine."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from costs import costs, pack
from harness import (
    BENCHMARKS_DIR,
    BULKGEN,
    CONCURRENCY,
    ROOT,
    bulkgen_command,
    measure,
    measure_together,
    start_server,
    write_prompts,
)

BASELINES_SCRIPT = BENCHMARKS_DIR / "baselines.py"
# The other client is installed in a separate virtual environment.
FLEXLLM = "flexllm==0.17.10"
FLEXLLM_PYTHON = ROOT / ".cache/flexllm/bin/python"


def overhead() -> None:
    """Compare the CPU time for each row, including the journal and Parquet, with that of a loop that stores nothing."""
    for stream, rows in ((False, 40_000), (True, 20_000)):
        with start_server() as (url, _):
            source = write_prompts(rows)
            baseline = "bare-stream" if stream else "bare"
            commands = [
                [sys.executable, BASELINES_SCRIPT, baseline, url, source, CONCURRENCY],
                bulkgen_command(url, source, "--concurrency", CONCURRENCY, *_stream_flags(stream)),
            ]
            bare_us, bulkgen_us = (result.cpu_seconds / rows * 1e6 for result in measure_together(commands, core=0))
        name = "streamed" if stream else "whole"
        print(f"  {name}: {bulkgen_us:.0f} µs a row, bare {bare_us:.0f}: {bare_us / bulkgen_us:.2f} of its speed")


def peer() -> None:
    """Compare the rows per second with those of flexllm."""
    if not FLEXLLM_PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", FLEXLLM_PYTHON.parent.parent], check=True)
    subprocess.run([FLEXLLM_PYTHON, "-m", "pip", "install", "--quiet", FLEXLLM], check=True)
    rows = 30_000
    with start_server() as (url, _):
        source = write_prompts(rows)
        flexllm_result = measure([FLEXLLM_PYTHON, BASELINES_SCRIPT, "flexllm", url, source, CONCURRENCY])
        bulkgen_result = measure(bulkgen_command(url, source, "--concurrency", CONCURRENCY))
    for name, result in (("bulkgen", bulkgen_result), (FLEXLLM, flexllm_result)):
        print(f"  {name}: {rows / result.seconds:,.0f} rows a second, {result.megabytes:.0f} MB")


def scale() -> None:
    """Measure the time and the peak memory of each command on large jobs."""
    for rows in (100_000, 1_000_000):
        with start_server() as (url, _):
            source = write_prompts(rows)
            output = source.with_name("in.out.parquet")
            run = bulkgen_command(url, source, "--concurrency", CONCURRENCY)
            commands = {
                "run": run,
                "unchanged rerun": run,
                "rerun with one new row": run,
                "plan": bulkgen_command(url, source, command="plan"),
                "status": [BULKGEN, "status", output],
                "export to CSV": [BULKGEN, "export", output, source.with_name("rows.csv")],
                "export of the ledger": [BULKGEN, "export", output, source.with_name("ledger.parquet"), "--attempts"],
                "report": [BULKGEN, "report", output, source.with_name("report.html")],
            }
            for name, command in commands.items():
                if "new row" in name:
                    with source.open("a") as file:
                        file.write('{"id": "new", "prompt": "One more."}\n')
                result = measure(command)
                print(f"  {rows:>9,} rows, {name}: {result.seconds:.1f} s, {result.megabytes:.0f} MB", flush=True)
        sizes = (f"{path.name} {path.stat().st_size / 1e6:.1f}" for path in sorted(source.parent.iterdir()))
        print(f"  files, in MB: {', '.join(sizes)}")


def nightly() -> None:
    """Time reruns of a CSV catalogue with a long system prompt, as a share of its first run."""
    rows = 200_000
    source = Path("feed.csv")
    prompt_flags = ["--system", "Write plainly. " * 120, "--prompt", "Describe {{ name }}. {{ notes }}"]
    durations = []
    with start_server() as (url, _):
        for night in (0, 0, 1):
            names = (f"Plant {n} anew" if night and n % 100 == 0 else f"Plant {n}" for n in range(rows))
            lines = (f"{n},{name},Likes sun and flowers in June.,{(n + night) % 50}\n" for n, name in enumerate(names))
            source.write_text("id,name,notes,stock\n" + "".join(lines))
            durations.append(measure(bulkgen_command(url, source, "--concurrency", CONCURRENCY, *prompt_flags)).seconds)
    first_s, unchanged_s, changed_s = durations
    journal_bytes_per_row = Path("feed.out.parquet.journal").stat().st_size / rows
    print(f"  first run: {first_s:.1f} s, and {journal_bytes_per_row:.0f} bytes of journal a row")
    print(f"  unchanged: {unchanged_s / first_s:.1%}; all stock moved and 1% renamed: {changed_s / first_s:.1%}")


def inputs() -> None:
    """Measure `plan` on the same rows as a JSON array, as a glob of ten shards, and through a pipe."""

    def plan_command(source: Path) -> list:
        # `plan` sends nothing, so no server listens at this address.
        return bulkgen_command("http://127.0.0.1:9", source, "-o", "out.parquet", command="plan")

    for rows in (100_000, 1_000_000):
        source = write_prompts(rows)
        array = source.with_suffix(".json")
        with source.open() as lines, array.open("w") as file:
            file.writelines(f"{',' if n else '['}{line}" for n, line in enumerate(lines))
            file.write("]")
        split = ["split", "-n", "l/10", "--additional-suffix=.jsonl", source, source.with_name("part")]
        subprocess.run(split, check=True)
        commands = {
            "array": plan_command(array),
            "glob": plan_command(source.with_name("part*.jsonl")),
            "pipe": ["sh", "-c", 'cat "$0" | "$@"', source, *plan_command(Path("-"))],
        }
        for name, command in commands.items():
            result = measure(command)
            print(f"  {rows:>9,} rows, {name}: {result.seconds:.1f} s, {result.megabytes:.0f} MB", flush=True)


def batches() -> None:
    """Measure a whole job against a mock of each batch protocol."""
    for provider in ("openai", "anthropic"):
        for rows in (20_000, 200_000):
            with start_server(provider, script="batch_server.py") as (url, _):
                result = measure(bulkgen_command(f"{url}/v1", write_prompts(rows), "--provider", provider, "--batch"))
            usage = f"{result.cpu_seconds:.1f} s of CPU, {result.megabytes:.0f} MB"
            print(f"  {rows:>7,} rows, {provider}: {usage}", flush=True)


def startup() -> None:
    """Time a job of one row and `--help`, taking the best of five tries."""
    with start_server() as (url, _):
        one_row_s = min(measure(bulkgen_command(url, write_prompts(1))).seconds for _ in range(5))
    help_s = min(measure([BULKGEN, "--help"]).seconds for _ in range(5))
    print(f"  one row: {one_row_s:.2f} s; --help: {help_s:.2f} s")


def pacing() -> None:
    """Run a job that sets no limits against a hidden rate limit that changes, and draw docs/pacing.png."""
    import matplotlib.pyplot as plt

    rates = [100, 40, 160]
    step_s = 20
    capacity = sum(rates) * step_s
    with start_server("--rates", *rates, "--step", step_s, "--latency", 0.3) as (url, counts):
        measure(bulkgen_command(url, write_prompts(capacity)))
    seconds = range(len(rates) * step_s)
    accepted = [counts["accepted"].get(str(second), 0) for second in seconds]
    refused = [counts["refused"].get(str(second), 0) for second in seconds]
    print(f"  used {sum(accepted) / capacity:.2f} of the limit, with {sum(refused) / sum(accepted):.3f} refusals a row")

    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    limits = [rates[second // step_s] for second in seconds]
    axes.stairs(limits, baseline=None, color="#555", linestyle="--", label="hidden limit")
    midpoints = [second + 0.5 for second in seconds]
    axes.plot(midpoints, accepted, color="#2a7d55", linewidth=2, label="accepted")
    axes.bar(midpoints, refused, color="#d9822b", label="refused with 429")
    axes.set(xlabel="seconds", ylabel="requests a second", xlim=(0, len(seconds)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(ROOT / "docs/pacing.png", dpi=110)


def simulated() -> None:
    """Run the adaptive limiter against 60 simulated providers of each kind."""
    from simulation import random_scenario, simulate

    for kind in ("bucket", "fixed", "sliding", "cap", "queue"):
        results = [simulate(random_scenario(kind, seed)) for seed in range(60)]
        utilization = sorted(result.utilization for result in results)
        refusals = [result.throttles_per_row for result in results]
        print(
            f"  {kind}: use median {median(utilization):.2f}, tenth percentile {utilization[6]:.2f}, "
            f"worst {utilization[0]:.2f}; refusals a row mean {fmean(refusals):.3f}, worst {max(refusals):.2f}"
        )


def ray() -> None:
    """Measure the driver's CPU time for each row under Ray. Comparing two sizes of job leaves out the start-up."""
    import ray_sandbox

    if not ray_sandbox.is_isolated():
        subprocess.run(ray_sandbox.isolate_command([sys.executable, __file__, "ray"]), check=True)
        return
    small_rows = 10_000
    large_rows = 50_000
    with ray_sandbox.start_cluster(nodes=2) as (cluster, _, _), start_server() as (url, _):
        for stream in (False, True):
            for ray_flags in ([], ["--ray", cluster.address]):
                flags = ["--concurrency", 1024, *ray_flags, *_stream_flags(stream)]
                small = measure(bulkgen_command(url, write_prompts(small_rows), *flags))
                large = measure(bulkgen_command(url, write_prompts(large_rows), *flags))
                row_s = (large.cpu_seconds - small.cpu_seconds) / (large_rows - small_rows)
                name = f"{'streamed' if stream else 'whole'}, {'Ray driver' if ray_flags else 'local'}"
                print(f"  {name}: {row_s * 1e6:.0f} µs a row, which one core could do {1 / row_s:,.0f} times a second")


def steps() -> None:
    """Measure a job of three steps, each of which prints the text of the one before it."""
    source = write_prompts(100_000)
    job = source.with_name("job.toml")
    job.write_text(
        'input = "in.jsonl"\n'
        'steps.draft.prompt = "Draft {{ id }}: {{ prompt }}"\n'
        'steps.edit.prompt = "Edit {{ id }}: {{ draft }}"\n'
        'steps.title.prompt = "Title {{ id }}: {{ edit }}"\n'
    )
    with start_server() as (url, _):
        for name in ("run", "unchanged rerun", "rerun with one new row"):
            if "new row" in name:
                with source.open("a") as file:
                    file.write('{"id": "new", "prompt": "One more."}\n')
            result = measure(bulkgen_command(url, job, "--concurrency", CONCURRENCY))
            print(f"  {name}: {result.seconds:.1f} s, {result.cpu_seconds:.1f} s of CPU, {result.megabytes:.0f} MB")


def _stream_flags(stream: bool) -> list[str]:
    return ["--stream"] if stream else []


# A benchmark is selected by its function's name, and its docstring is printed as its title.
BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        overhead,
        peer,
        startup,
        pacing,
        simulated,
        ray,
        scale,
        nightly,
        steps,
        inputs,
        batches,
        costs,
        pack,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {unknown.pop()}")
    os.environ |= {"no_proxy": "127.0.0.1", "OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    for name in names:
        print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            BENCHMARKS[name]()
            os.chdir(ROOT)


if __name__ == "__main__":
    main()
