"""The benchmarks that measure a command's time and memory. `size` scales the number of rows."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import BULKGEN, CONCURRENCY, Measurement, bulkgen_command, measure, scale_rows, start_server, write_prompts
from tables import Usage

STEPS_JOB = """
input = "in.jsonl"
steps.draft.prompt = "Draft {{ id }}: {{ prompt }}"
steps.edit.prompt = "Edit {{ id }}: {{ draft }}"
steps.title.prompt = "Title {{ id }}: {{ edit }}"
"""


def startup(size: float) -> Iterator[Usage]:
    """Time `--help` and a job of one row, taking the best of five tries."""
    yield _describe("startup", "`--help`", 0, min(measure([BULKGEN, "--help"]) for _ in range(5)))
    with start_server() as (url, _):
        yield _describe("startup", "`run`", 1, min(measure(bulkgen_command(url, write_prompts(1))) for _ in range(5)))


def scale(size: float) -> Iterator[Usage]:
    """Measure a first run at two sizes, and then the other commands on the larger job."""
    with start_server() as (url, _):
        for rows in (scale_rows(50_000, size), scale_rows(500_000, size)):
            source = write_prompts(rows)
            run = bulkgen_command(url, source, "--concurrency", CONCURRENCY)
            yield _describe("scale", "`run`", rows, measure(run), source.parent)
        yield from _measure_reruns("scale", run, source, rows)
    output = source.with_name("in.out.parquet")
    commands = {
        "`plan`": bulkgen_command(url, source, command="plan"),
        "`status`": [BULKGEN, "status", output],
        "`export` to CSV": [BULKGEN, "export", output, "rows.csv"],
        "`export --attempts`": [BULKGEN, "export", output, "ledger.parquet", "--attempts"],
        "`report`": [BULKGEN, "report", output, "report.html"],
    }
    for name, command in commands.items():
        yield _describe("scale", name, rows, measure(command))


def nightly(size: float) -> Iterator[Usage]:
    """Measure a CSV catalogue with a long system prompt: its first run, and its reruns on two later nights."""
    rows = scale_rows(100_000, size)
    source = Path("feed.csv")
    prompt_flags = ["--system", "Write plainly. " * 120, "--prompt", "Describe {{ name }}. {{ notes }}"]
    with start_server() as (url, _):
        run = bulkgen_command(url, source, "--concurrency", CONCURRENCY, *prompt_flags)
        _write_catalogue(source, rows, night=0)
        yield _describe("nightly", "`run`", rows, measure(run), Path())
        yield _describe("nightly", "Rerun, nothing changed", rows, measure(run))
        _write_catalogue(source, rows, night=1)
        yield _describe("nightly", "Rerun, 1% to send", rows, measure(run))


def steps(size: float) -> Iterator[Usage]:
    """Measure a job of three steps, each of whose prompts has the text of the step before it."""
    rows = scale_rows(30_000, size)
    source = write_prompts(rows)
    job = source.with_name("job.toml")
    job.write_text(STEPS_JOB)
    with start_server() as (url, _):
        run = bulkgen_command(url, job, "--concurrency", CONCURRENCY)
        yield _describe("steps", "`run`", rows, measure(run))
        yield from _measure_reruns("steps", run, source, rows)


def inputs(size: float) -> Iterator[Usage]:
    """Measure a first `plan` of the same rows as a JSON array, as a glob of ten files, and through a pipe."""

    def plan_command(source: Path) -> list:
        # `plan` sends nothing, so no server listens at this address.
        return bulkgen_command("http://127.0.0.1:9", source, "-o", "out.parquet", command="plan")

    rows = scale_rows(100_000, size)
    source = write_prompts(rows)
    array = source.with_suffix(".json")
    with source.open() as lines, array.open("w") as file:
        file.writelines(f"{',' if n else '['}{line}" for n, line in enumerate(lines))
        file.write("]")
    subprocess.run(["split", "-n", "l/10", "--additional-suffix=.jsonl", source, source.with_name("part")], check=True)
    commands = {
        "`plan` of a JSON array": plan_command(array),
        "`plan` of ten files": plan_command(source.with_name("part*.jsonl")),
        "`plan` of a pipe": ["sh", "-c", 'cat "$0" | "$@"', source, *plan_command(Path("-"))],
    }
    for name, command in commands.items():
        yield _describe("inputs", name, rows, measure(command))


def batches(size: float) -> Iterator[Usage]:
    """Measure a whole job against a mock of each batch protocol. Only CPU time counts, since the job also waits."""
    rows = scale_rows(30_000, size)
    for provider in ("OpenAI", "Anthropic"):
        with start_server(provider.lower(), script="batch_server.py") as (url, _):
            flags = ["--provider", provider.lower(), "--batch"]
            result = measure(bulkgen_command(f"{url}/v1", write_prompts(rows), *flags))
        yield _describe("batches", f"`run --batch`, {provider}", rows, result._replace(seconds=result.cpu_seconds))


def _measure_reruns(benchmark: str, run: list, source: Path, rows: int) -> Iterator[Usage]:
    yield _describe(benchmark, "Rerun, nothing changed", rows, measure(run))
    with source.open("a") as file:
        file.write('{"id": "new", "prompt": "One more."}\n')
    yield _describe(benchmark, "Rerun, one new row", rows, measure(run))


def _write_catalogue(path: Path, rows: int, night: int) -> None:
    """Write a catalogue. After night 0, every stock level differs, and one product in a hundred has another name."""
    with path.open("w") as file:
        file.write("id,name,notes,stock\n")
        for n in range(rows):
            name = f"Plant {n} anew" if night and n % 100 == 0 else f"Plant {n}"
            file.write(f"{n},{name},Likes sun and flowers in June.,{(n + night) % 50}\n")


def _describe(benchmark: str, command: str, rows: int, result: Measurement, folder: Path | None = None) -> Usage:
    """Return a row of the table. With `folder`, it has the size of the journal that is there."""
    journal = f"{next(folder.glob('*.journal')).stat().st_size / 1e6:,.0f} MB" if folder else ""
    seconds = f"{result.seconds:.{2 if result.seconds < 1 else 1}f} s"
    return Usage(f"`{benchmark}`", command, f"{rows:,}" if rows else "", seconds, f"{result.megabytes:.0f} MB", journal)
