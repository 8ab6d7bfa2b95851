"""Measures whole processes against a server on loopback, and prints the results as Markdown tables.

It needs Linux, two cores and an otherwise idle machine.
"""

import argparse
import compileall
import os
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from costs import costs, pack
from harness import ROOT
from rate_limits import CHART, pacing, simulated
from speed import checks, overhead, peer, ray
from tables import Row, format_tables, replace_rows
from usage import batches, inputs, nightly, scale, startup, steps

PAGE = ROOT / "docs/performance.md"
# A benchmark is selected by its function's name. Those that report memory come before those that load libraries into
# this process, because Linux counts a parent's memory in the peak of a new process.
BENCHMARKS = {
    benchmark.__name__: benchmark
    for group in (
        (overhead, checks, peer, pack, ray),
        (startup, scale, nightly, steps, inputs, batches),
        (pacing, simulated, costs),
    )
    for benchmark in group
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--size", type=float, default=1, help="a factor for each job's size, such as 0.01 for a trial")
    parser.add_argument("--write", action="store_true", help="also put the results into docs/performance.md")
    options = parser.parse_args()
    if options.write and options.size != 1:
        parser.error("--write needs the full size")
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {unknown.pop()}")
    os.environ |= {"no_proxy": "127.0.0.1", "OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    # pip compiles a package that it installs, but not a checkout. With PYTHONDONTWRITEBYTECODE, nothing else would.
    compileall.compile_dir(ROOT / "bulkgen", quiet=1)

    rows: list[Row] = []
    try:
        for name, benchmark in BENCHMARKS.items():
            if name in options.names or not options.names:
                started_at = time.monotonic()
                with tempfile.TemporaryDirectory() as folder, chdir(folder):
                    results = list(benchmark(options.size))
                    if options.write and Path(CHART).exists():
                        shutil.copyfile(CHART, PAGE.with_name(CHART))
                rows += results
                if options.write:
                    PAGE.write_text(replace_rows(PAGE.read_text(), name, results))
                print(f"{name} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)
    finally:
        print(f"\n{format_tables(rows)}")


if __name__ == "__main__":
    main()
