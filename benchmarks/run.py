"""Measures whole processes against a loopback server. It needs Linux, two cores and a quiet machine."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from costs import costs
from measuring import BULKGEN, CONCURRENCY, HERE, ROOT, measure, ours, prompts, server

PEER, PEER_PYTHON = "flexllm==0.17.10", ROOT / ".cache/flexllm/bin/python"


def overhead() -> None:
    """CPU for each row, with the journal and Parquet, beside a loop that keeps nothing."""
    for stream, rows in ((False, 40_000), (True, 20_000)):
        with server() as (url, _):
            source = prompts(rows)
            rival = [sys.executable, HERE / "rivals.py", "bare" + "-stream" * stream, url, source, CONCURRENCY]
            own = ours(url, source, "--concurrency", CONCURRENCY, *["--stream"] * stream)
            bare, full = (cost.cpu_seconds / rows * 1e6 for cost in measure(rival, own, core=0))
        name = "streamed" if stream else "whole"
        print(f"  {name}: {full:.0f} µs a row, bare {bare:.0f}: {bare / full:.2f} of its speed")


def peer() -> None:
    """Rows a second, beside flexllm."""
    if not PEER_PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_PYTHON.parent.parent], check=True)
    subprocess.run([PEER_PYTHON, "-m", "pip", "install", "--quiet", PEER], check=True)
    rows = 30_000
    with server() as (url, _):
        source = prompts(rows)
        (theirs,) = measure([PEER_PYTHON, HERE / "rivals.py", "flexllm", url, source, CONCURRENCY])
        (own,) = measure(ours(url, source, "--concurrency", CONCURRENCY))
    for name, cost in (("bulkgen", own), (PEER, theirs)):
        print(f"  {name}: {rows / cost.seconds:,.0f} rows a second, {cost.megabytes:.0f} MB")


def scale() -> None:
    """Time and peak memory of each command."""
    for rows in (100_000, 1_000_000):
        with server() as (url, _):
            source = prompts(rows)
            output, run = source.with_name("in.out.parquet"), ours(url, source, "--concurrency", CONCURRENCY)
            steps = {
                "run": run,
                "unchanged rerun": run,
                "rerun with one new row": run,
                "plan": ours(url, source, command="plan"),
                "status": [BULKGEN, "status", output],
                "export to CSV": [BULKGEN, "export", output, source.with_name("rows.csv")],
                "export of the ledger": [BULKGEN, "export", output, source.with_name("ledger.parquet"), "--attempts"],
                "report": [BULKGEN, "report", output, source.with_name("report.html")],
            }
            for name, command in steps.items():
                if "new row" in name:
                    with source.open("a") as file:
                        file.write('{"id": "new", "prompt": "One more."}\n')
                (cost,) = measure(command)
                print(f"  {rows:>9,} rows, {name}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True)
        sizes = (f"{path.name} {path.stat().st_size / 1e6:.1f}" for path in sorted(source.parent.iterdir()))
        print(f"  files, in MB: {', '.join(sizes)}")


def nightly() -> None:
    """Reruns of a CSV catalogue with a long system prompt, as a share of its first run."""
    rows, source = 200_000, Path("feed.csv")
    wording = ["--system", "Write plainly. " * 120, "--prompt", "Describe {{ name }}. {{ notes }}"]
    with server() as (url, _):
        seconds = []
        for night in (0, 0, 1):
            names = (f"Plant {n} anew" if night and n % 100 == 0 else f"Plant {n}" for n in range(rows))
            lines = (f"{n},{name},Likes sun and flowers in June.,{(n + night) % 50}\n" for n, name in enumerate(names))
            source.write_text("id,name,notes,stock\n" + "".join(lines))
            seconds.append(measure(ours(url, source, "--concurrency", CONCURRENCY, *wording))[0].seconds)
    first, unchanged, moved = seconds
    stored = Path("feed.out.parquet.journal").stat().st_size / rows
    print(f"  first run: {first:.1f} s, and {stored:.0f} bytes of journal a row")
    print(f"  unchanged: {unchanged / first:.1%}; all stock moved and 1% renamed: {moved / first:.1%}")


def inputs() -> None:
    """`plan` of the same rows as a JSON array, as a glob of ten shards, and through a pipe."""
    for rows in (100_000, 1_000_000):
        source = prompts(rows)
        with source.open() as lines, (array := source.with_suffix(".json")).open("w") as file:
            file.writelines(f"{',' if n else '['}{line}" for n, line in enumerate(lines))
            file.write("]")
        subprocess.run(
            ["split", "-n", "l/10", "--additional-suffix=.jsonl", source, source.with_name("part")], check=True
        )
        nowhere, output = "http://127.0.0.1:9", ["-o", "out.parquet"]
        ways = {
            "array": ours(nowhere, array, *output, command="plan"),
            "glob": ours(nowhere, source.with_name("part*.jsonl"), *output, command="plan"),
            "pipe": ["sh", "-c", 'cat "$0" | "$@"', source, *ours(nowhere, Path("-"), *output, command="plan")],
        }
        for name, command in ways.items():
            (cost,) = measure(command)
            print(f"  {rows:>9,} rows, {name}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True)


def batches() -> None:
    """A whole job through a stand-in for each batch protocol."""
    for provider in ("openai", "anthropic"):
        for rows in (20_000, 200_000):
            with server(provider, program="stand_in.py") as (url, _):
                (cost,) = measure(ours(f"{url}/v1", prompts(rows), "--provider", provider, "--batch"))
            print(
                f"  {rows:>7,} rows, {provider}: {cost.cpu_seconds:.1f} s of CPU, {cost.megabytes:.0f} MB", flush=True
            )


def startup() -> None:
    """The best of five."""
    with server() as (url, _):
        one = min(measure(ours(url, prompts(1)))[0].seconds for _ in range(5))
    print(f"  one row: {one:.2f} s; --help: {min(measure([BULKGEN, '--help'])[0].seconds for _ in range(5)):.2f} s")


def pacing() -> None:
    """A hidden limit that moves, with no limits given. Draws docs/pacing.png."""
    import matplotlib.pyplot as plt

    rates, step_s = [100, 40, 160], 20
    with server("--rates", *rates, "--step", step_s, "--latency", 0.3) as (url, counts):
        measure(ours(url, prompts(sum(rates) * step_s)))
    seconds = range(len(rates) * step_s)
    accepted, refused = ([counts[kind].get(str(second), 0) for second in seconds] for kind in ("accepted", "refused"))
    use, waste = sum(accepted) / sum(rates) / step_s, sum(refused) / sum(accepted)
    print(f"  used {use:.2f} of the limit, with {waste:.3f} refusals a row")
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.stairs(
        [rates[second // step_s] for second in seconds],
        baseline=None,
        color="#555",
        linestyle="--",
        label="hidden limit",
    )
    middles = [second + 0.5 for second in seconds]
    axes.plot(middles, accepted, color="#2a7d55", linewidth=2, label="accepted")
    axes.bar(middles, refused, color="#d9822b", label="refused with 429")
    axes.set(xlabel="seconds", ylabel="requests a second", xlim=(0, len(seconds)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(ROOT / "docs/pacing.png", dpi=110)


def simulated() -> None:
    """The pacer against 60 simulated providers of each kind."""
    from simulation import family, simulate

    for kind in ("bucket", "fixed", "sliding", "cap", "queue"):
        results = [simulate(family(kind, seed)) for seed in range(60)]
        uses, wastes = sorted(result.use for result in results), [result.waste for result in results]
        print(f"  {kind}: use median {median(uses):.2f}, tenth percentile {uses[6]:.2f}, worst {uses[0]:.2f}; ", end="")
        print(f"refusals a row mean {fmean(wastes):.3f}, worst {max(wastes):.2f}")


def ray() -> None:
    """The driver's CPU for each row under Ray: the difference between two sizes of job, which leaves start-up out."""
    import ray_sandbox

    if not ray_sandbox.is_isolated():
        subprocess.run(ray_sandbox.isolated([sys.executable, __file__, "ray"]), check=True)
        return
    small, large = 10_000, 50_000
    with ray_sandbox.cluster(nodes=2) as (cluster, _, _), server() as (url, _):
        for stream in (False, True):
            for place in ([], ["--ray", cluster.address]):
                flags = ["--concurrency", 1024, *place, *["--stream"] * stream]
                few, many = (measure(ours(url, prompts(rows), *flags))[0].cpu_seconds for rows in (small, large))
                each_s = (many - few) / (large - small)
                name = f"{'streamed' if stream else 'whole'}, {'Ray driver' if place else 'local'}"
                print(
                    f"  {name}: {each_s * 1e6:.0f} µs a row, which one core could do {1 / each_s:,.0f} times a second"
                )


BENCHMARKS = {
    each.__name__: each
    for each in (overhead, peer, startup, pacing, simulated, ray, scale, nightly, inputs, batches, costs)
}

if __name__ == "__main__":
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
