"""A folder with a job in it, and the ways in which a user would drive that job."""

import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fork_server import ForkServer
from stepped import SteppedClock

import bulkgen
from bulkgen.config.load import load_config
from bulkgen.io.storage import is_remote
from bulkgen.runtime import REAL_TIME, Interrupts, Observer, RunContext

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("bulkgen")
COMMAND_TIMEOUT_S = 180
FORK_SERVER = ForkServer()
MODEL = "Amara S1.2"
PRICES = {MODEL: {"input": 2.0, "cached": 0.5, "output": 10.0}}


def prompt_rows(count):
    """Return rows that each have their own prompt."""
    return [{"id": f"q{n}", "prompt": f"topic {n}"} for n in range(count)]


def product_rows(count, **changes):
    """Return rows of a product catalogue, which need a prompt template."""
    return [{"sku": f"P{n}", "name": f"plant {n}", "notes": "hardy", "stock": n} | changes for n in range(count)]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never became true."
        time.sleep(0.01)


def require_program(available, name):
    """Skip a test if a program is missing, or fail it in CI, which must run every test."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {name}")
    pytest.skip(f"needs {name}")


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {to_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(to_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


class RecordingObserver(Observer):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


class WorkspaceJob(bulkgen.Job):
    """A job whose paths start from a workspace's folder, and whose warnings go to that workspace."""

    def __init__(self, workspace, target, options, clock=REAL_TIME, interrupts=None):
        self._workspace = workspace
        self._clock = clock
        self._interrupts = interrupts or Interrupts()
        super().__init__(target, **options)

    def _execute(self, command):
        context = RunContext(self._workspace.observer, self._interrupts, self._clock)
        # A browser's event loop may be running on this thread.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(command, context).result()

    def _load_config(self, options):
        return self._workspace.load(self._target, **options)

    def _working_folder(self):
        return self._workspace.folder


class Workspace:
    """A temporary folder and a mock provider.

    `run`, `retry`, `preview` and `cancel` work in this process, on a clock that skips the waits. `cli` and `start` use
    the real command in a subprocess.
    """

    def __init__(self, folder, provider):
        self.folder = folder
        self.provider = provider
        self.processes = []
        self.observer = RecordingObserver()

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()

    # These methods write the workspace's files.

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def input(self, rows, name="in.jsonl"):
        self.write(name, "".join(f"{json.dumps(row)}\n" for row in rows))

    def job(self, rows=None, name="job.toml", **keys):
        """Write a job file for the mock provider, and its input if rows are given. A key that is None is left out."""
        if rows is not None:
            self.input(rows)
        defaults = {"input": "in.jsonl", "output": "out.parquet", "provider": "syntic", "model": MODEL}
        keys = defaults | {"base_url": self.provider.url} | keys
        lines = [f"{key} = {to_toml(value)}\n" for key, value in keys.items() if value is not None]
        return self.write(name, "".join(lines))

    def batch_job(self, rows=None, limits=None, **keys):
        defaults = {"provider": self.provider.name, "batch": True, "prices": PRICES, "params": {"max_tokens": 50}}
        return self.job(rows, limits=limits, **defaults | keys)

    def lose_journal(self):
        for path in self.folder.glob("*.journal*"):
            path.unlink()

    # These methods run commands in this process.

    def load(self, name="job.toml", **options):
        return load_config(str(name), options, self.folder)

    def open_job(self, name="job.toml", **options):
        return WorkspaceJob(self, name, options)

    def run(self, name="job.toml", retry=None, interrupts=None, **options):
        job = self._open_stepped_job(name, options, interrupts)
        return job.retry(code=retry.codes, row=retry.ids) if retry else job.run()

    def retry(self, name="job.toml", codes=(), ids=(), **options):
        return self._open_stepped_job(name, options).retry(code=codes, row=ids)

    def refusal(self, name="job.toml", **options):
        """Check that a run raises JobError and sends nothing, and return the error's message."""
        request_count = len(self.provider.requests)
        with pytest.raises(bulkgen.JobError) as raised:
            self.run(name, **options)
        assert len(self.provider.requests) == request_count
        return str(raised.value)

    def preview(self, count=3, name="job.toml", **options):
        return self._open_stepped_job(name, options).preview(count)

    def cancel(self, *, forget=False):
        return self._open_stepped_job("job.toml", {}).cancel(forget=forget)

    def plan(self, name="job.toml", **options):
        return self.open_job(name, **options).plan()

    def status(self, where="job.toml"):
        return self.open_job(where).status()

    def runs(self):
        return self.open_job().runs()

    def undo(self, run=None):
        return self.open_job().undo(run=run)

    def prune(self, keep_s=0, where="job.toml"):
        return self.open_job(where).prune(keep=keep_s)

    def review(self, name="sheet.csv", *, with_decided=False):
        """Write a review file. Return its lines if it is a CSV file, and otherwise its path."""
        path = self.open_job().review(name, all=with_decided)
        return self.table(name) if name.endswith(".csv") else path

    def apply(self, lines=None, name="sheet.csv"):
        """Apply a sheet, after writing these lines to it if any are given."""
        if lines:
            with (self.folder / name).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([lines[0].keys(), *(line.values() for line in lines)])
        return self.open_job().apply(name)

    def decide(self, **edits):
        """Write a sheet, edit it and apply it. Each keyword is a row's id, with a decision or a dict of new cells."""
        (self.folder / "sheet.csv").unlink(missing_ok=True)
        cells = {row_id: {"decision": edit} if isinstance(edit, str) else edit for row_id, edit in edits.items()}
        return self.apply([line | cells.get(line["id"], {}) for line in self.review(with_decided=True)])

    def fill(self, name="shop.csv", *, only_changed=False, raw=False, columns=None, all_columns=True, **options):
        """Write a filled file, and return its text. By default it is a full copy, which can be the next input."""
        path = self.open_job(**options).fill(
            name, changed=only_changed, raw=raw, columns=columns, all_columns=all_columns
        )
        return path.read_bytes().decode(errors="replace").replace("\r\n", "\n")

    def _open_stepped_job(self, name, options, interrupts=None):
        config = self.load(name, **options)
        # Leases and Ray's actors go by real time.
        needs_real_time = config.cluster.ray or is_remote(config.files.output)
        clock = REAL_TIME if needs_real_time else SteppedClock().clock
        self.provider.now = clock.monotonic
        return WorkspaceJob(self, name, options, clock, interrupts)

    # These methods run the real command.

    def start(self, *arguments, fresh=False, cwd=None, env=os.environ, **popen_options):
        """Start the command, with its output going to pipes.

        It runs in a fork that has done the imports, unless `fresh` or an option of Popen asks for a new interpreter.
        """
        command = [COMMAND, *map(str, arguments)]
        if fresh or popen_options or not FORK_SERVER.can_run(env):
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(command, cwd=cwd or self.folder, env=env, text=True, **pipes | popen_options)
        else:
            process = FORK_SERVER.start(command, cwd or self.folder, env)
        self.processes.append(process)
        return process

    def cli(self, *arguments, code=0, **options):
        """Run the command to its end, and check its exit code. The options are those of `start`."""
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=COMMAND_TIMEOUT_S)
        result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stdout + result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    # These methods read the results.

    @property
    def warnings(self):
        return "\n".join(self.observer.warnings)

    def at(self, name):
        return str(self.folder / name)

    def rows(self, name="out.parquet"):
        with pq.ParquetFile(self.folder / name) as file:
            return file.read(use_threads=False).to_pylist()

    def column(self, column, name="out.parquet"):
        with pq.ParquetFile(self.folder / name) as file:
            return file.read([column], use_threads=False)[column].to_pylist()

    def columns(self, *names):
        return [tuple(row[name] for name in names) for row in self.rows()]

    def table(self, name, delimiter=","):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter=delimiter))

    def ledger(self, where="job.toml"):
        self.open_job(where).export("ledger.parquet", attempts=True)
        return self.rows("ledger.parquet")
