"""A folder with a job in it, and the ways a user would drive it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import bulkgen

ROOT = Path(__file__).parent.parent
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


class Workspace:
    def __init__(self, folder, provider):
        self.folder, self.provider = folder, provider
        self.processes = []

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

    def run(self, name="job.toml", **options):
        """In this process, which is quicker."""
        return bulkgen.run(self.folder / name, **options)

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
        self.cli("export", where, "ledger.parquet", "--attempts")
        return self.rows("ledger.parquet")

    def lose_journal(self):
        for path in self.folder.glob("*.journal*"):
            path.unlink()

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()
