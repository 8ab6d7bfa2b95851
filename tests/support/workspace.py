"""A folder with a job in it, and the ways a user would drive it."""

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
from stepped import SteppedClock

import bulkgen
from bulkgen.cli.print_review import review_page
from bulkgen.commands.apply import apply
from bulkgen.commands.cancel import cancel
from bulkgen.commands.export import Selection, export
from bulkgen.commands.fill import fill
from bulkgen.commands.plan import plan_job
from bulkgen.commands.preview import preview_job
from bulkgen.commands.prune import prune
from bulkgen.commands.review import write_review
from bulkgen.commands.run import run_job
from bulkgen.commands.runs import list_runs
from bulkgen.commands.status import status
from bulkgen.commands.undo import undo
from bulkgen.config.load import load_config
from bulkgen.io.storage import is_remote
from bulkgen.plan.prepare import Retry
from bulkgen.runtime import REAL_TIME, Interrupts, Observer, RunContext

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("bulkgen")
MODEL = "Amara S1.2"
PRICES = {MODEL: {"input": 2.0, "cached": 0.5, "output": 10.0}}


def asks(count):
    return [{"id": f"q{n}", "prompt": f"topic {n}"} for n in range(count)]


def plants(count, **changes):
    return [{"sku": f"P{n}", "name": f"plant {n}", "notes": "hardy", "stock": n} | changes for n in range(count)]


def wait_for(condition, seconds=60):
    give_up_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up_at, "waited in vain"
        time.sleep(0.01)


def needs(available, what):
    """CI must run everything. Elsewhere a missing program skips its tests."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


class Listener(Observer):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


class Workspace:
    def __init__(self, folder, provider):
        self.folder, self.provider = folder, provider
        self.processes, self.listener = [], Listener()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def input(self, rows, name="in.jsonl"):
        self.write(name, "".join(f"{json.dumps(row)}\n" for row in rows))

    def job(self, rows=None, name="job.toml", **keys):
        if rows is not None:
            self.input(rows)
        usual = {"input": "in.jsonl", "output": "out.parquet", "provider": "syntic", "model": MODEL}
        keys = usual | {"base_url": self.provider.url} | keys
        return self.write(name, "".join(f"{key} = {toml(value)}\n" for key, value in keys.items() if value is not None))

    def batch_job(self, rows=None, limits=None, **keys):
        usual = {"provider": self.provider.name, "batch": True, "prices": PRICES, "params": {"max_tokens": 50}}
        return self.job(rows, limits=limits, **usual | keys)

    def cancel(self, *, forgets=False):
        job = self.load()
        return cancel(job, self.context(job), forgets=forgets).summary

    def load(self, name="job.toml", **options):
        return load_config(str(name), options, self.folder)

    def run(self, name="job.toml", retry=None, interrupts=None, **options):
        """In this process, and on a clock that skips the waits. Warnings are added to `warnings`."""
        job = self.load(name, **options)
        with ThreadPoolExecutor(1) as thread:  # a browser's loop may be running on this one
            return thread.submit(run_job, job, self.context(job, interrupts), retry).result().summary

    def retry(self, name="job.toml", codes=(), ids=(), **options):
        return self.run(name, Retry(frozenset(codes), frozenset(ids)), **options)

    def preview(self, count=3, name="job.toml", **options):
        job = self.load(name, **options)
        return preview_job(job, self.context(job), count)

    def plan(self, name="job.toml", **options):
        return plan_job(self.load(name, **options), self.listener)

    def status(self, where="job.toml"):
        return status(str(self.folder / where), self.listener)[0]

    def prune(self, keep_s=0, where="job.toml"):
        return prune(str(self.folder / where), keep_s, RunContext(self.listener, Interrupts()))

    def at(self, name):
        return str(self.folder / name)

    def review(self, name="sheet.csv", *, with_decided=False):
        """For a CSV, returns its lines."""
        write_review(self.at("job.toml"), self.at(name), review_page, self.listener, with_decided=with_decided)
        return self.table(name) if name.endswith(".csv") else self.folder / name

    def table(self, name, delimiter=","):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter=delimiter))

    def apply(self, lines=None, name="sheet.csv"):
        if lines:
            with (self.folder / name).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([lines[0].keys(), *(line.values() for line in lines)])
        return apply(self.load(), self.at(name), RunContext(self.listener, Interrupts()))

    def decide(self, **typed):
        """A whole round. By id, a decision, or the cells that the editor changes."""
        (self.folder / "sheet.csv").unlink(missing_ok=True)
        cells = {key: {"decision": each} if isinstance(each, str) else each for key, each in typed.items()}
        return self.apply([line | cells.get(line["id"], {}) for line in self.review(with_decided=True)])

    def fill(self, name="shop.csv", *, only_changed=False, raw=False, **options):
        context = RunContext(self.listener, Interrupts())
        fill(self.load(**options), self.at(name), context, only_changed=only_changed, raw=raw)
        return (self.folder / name).read_bytes().decode(errors="replace").replace("\r\n", "\n")

    def undo(self, run=None):
        return undo(self.at("job.toml"), run, RunContext(self.listener, Interrupts()))

    def runs(self):
        return list_runs(self.at("job.toml"), self.listener)

    def columns(self, *names):
        return [tuple(row[name] for name in names) for row in self.rows()]

    def context(self, job, interrupts=None):
        clock = (
            REAL_TIME if job.cluster.ray or is_remote(job.files.output) else SteppedClock().clock
        )  # leases and actors are real
        self.provider.now = clock.monotonic
        return RunContext(self.listener, interrupts or Interrupts(), job.stopping.deadline, clock)

    @property
    def warnings(self):
        return "\n".join(self.listener.warnings)

    def refusal(self, name="job.toml", **options):
        sent = len(self.provider.seen)
        with pytest.raises(bulkgen.JobError) as raised:
            self.run(name, **options)
        assert len(self.provider.seen) == sent
        return str(raised.value)

    def start(self, *arguments, **popen):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([COMMAND, *map(str, arguments)], text=True, **{"cwd": self.folder} | pipes | popen)
        self.processes.append(process)
        return process

    def cli(self, *arguments, code=0, **popen):
        process = self.start(*arguments, **popen)
        out, err = process.communicate(timeout=180)
        assert (process.returncode, "Traceback" in err) == (code, False), out + err
        return subprocess.CompletedProcess(arguments, code, out, err)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def rows(self, name="out.parquet"):
        return pq.read_table(self.folder / name).to_pylist()

    def column(self, column, name="out.parquet"):
        return pq.read_table(self.folder / name, columns=[column])[column].to_pylist()

    def ledger(self, where="job.toml"):
        export(str(self.folder / where), str(self.folder / "ledger.parquet"), Selection(attempts=True), self.listener)
        return self.rows("ledger.parquet")

    def lose_journal(self):
        for path in self.folder.glob("*.journal*"):
            path.unlink()

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()
