"""What the command line prints."""

import fcntl
import os
import pty
import re
import shlex
import struct
import subprocess
import sys
import termios
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from provider import MockAnswer, MockError
from workspace import COMMAND, prompt_rows

from bulkgen.cli.commands import bulkgen
from bulkgen.config.invocation import record_invocation, shell_command


def run_on_terminal(ws, *arguments, **variables):
    """Run a command on a pseudo-terminal of 80 columns, and return all that it printed."""
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")}
    ws.start(*arguments, stdout=terminal, stderr=terminal, env=environment | {"TERM": "xterm"} | variables)
    os.close(terminal)
    output = b""
    with suppress(OSError):
        while chunk := os.read(controller, 4096):
            output += chunk
    os.close(controller)
    return output.decode()


def test_a_terminal_gets_a_bar_and_colour_unless_told_otherwise(ws, provider):
    provider.script = lambda request: MockAnswer(delay_s=0.3)
    ws.job(prompt_rows(10))
    shown = run_on_terminal(ws, "run", "job.toml")
    assert "/10 [" in shown and "0 failed" in shown and "\x1b[32m" in shown
    plain = run_on_terminal(ws, "plan", "job.toml", "--model", "Amara Quick", NO_COLOR="1")
    assert "\x1b" not in plain and max(map(len, plain.splitlines())) < 80


def test_quiet_is_silent_on_success_only(ws, provider):
    ws.job(prompt_rows(1), params={"seed": 1})
    process = ws.cli("run", "job.toml", "--quiet")
    assert process.stdout + process.stderr == ""
    provider.script = lambda request: MockError(400, "odd_row")
    ws.input(prompt_rows(2))
    process = ws.cli("run", "job.toml", "--quiet", code=3)
    assert "ignores seed" in process.stderr and "bulkgen retry job.toml --code odd_row" in process.stdout
    assert ws.cli("run", "job.toml", "--quiet", "--max-failed", "50%").stdout == ""


def test_the_suggested_command_fixes_the_same_job(ws, provider):
    provider.script = lambda request: MockError(400, "odd_row") if request.number == 1 else None
    ws.input(prompt_rows(3))
    flags = ["--provider", "syntic", "--base-url", provider.url, "--model", "Amara S1.2", "-o", "my answers.parquet"]
    shown = run_on_terminal(ws, "run", "in.jsonl", *flags, "--param", "stop=END", "--no-stream", "--limit", 3)
    command = shown[shown.index("bulkgen retry") :].strip()
    assert "--limit" not in command and command in ws.cli("status", "my answers.parquet").stdout
    ws.cli(*shlex.split(command)[1:])
    assert ws.column("status", "my answers.parquet") == ["ok"] * 3 and len(provider.requests) == 4
    assert provider.requests[3].body == provider.requests[0].body


def test_a_suggested_command_keeps_an_address_with_a_secret_out():
    invocation = record_invocation(
        "job.toml", {"base_url": "https://a.example/s3cret/v1", "max_tokens": 9}, Path("/shop")
    )
    assert shell_command(invocation, "retry", "--max-tokens 36", cwd="/shop") == (
        "bulkgen retry job.toml --base-url URL --max-tokens 36"
    )


@pytest.mark.parametrize("flags", [(), ("-o", "other.parquet")])
def test_a_suggested_command_fixes_cut_off_answers_from_any_folder(ws, provider, flags):
    provider.script = lambda request: MockAnswer("Cut", "length") if request.body["max_tokens"] < 2000 else None
    ws.job(prompt_rows(2), params={"max_tokens": 600})
    ws.cli("run", "job.toml", *flags, code=3)
    elsewhere = ws.folder / "elsewhere"
    elsewhere.mkdir()
    output = flags[1] if flags else "out.parquet"
    status = ws.cli("status", f"../{output}", cwd=elsewhere).stdout
    assert status.startswith("Last run") and "2 rows failed" in status.splitlines()[0]
    command = re.search(r"^Next +(.*)", status, re.M)[1]
    path = f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", command], cwd=elsewhere, env=os.environ | {"PATH": path}, check=True)
    assert ws.column("status", output) == ["ok", "ok"]


def test_verbose_logs_each_retry_with_its_request_id(ws, provider):
    provider.script = lambda request: MockError(503, "overloaded") if request.occurrence == 1 else None
    ws.job(prompt_rows(1))
    assert "q0: overloaded, request id req-1" in ws.cli("run", "job.toml", "-v").stderr


def test_messages_name_flags_and_not_keywords(ws):
    ws.job(prompt_rows(101))
    ws.run()
    assert "--on-change redo" in ws.cli("run", "job.toml", "--system", "Be brief.", code=2).stderr
    assert "`bulkgen runs`" in ws.cli("undo", "job.toml", "--run", 9, code=2).stderr


def test_a_malformed_param_is_recorded_as_a_refused_run(ws):
    ws.job(prompt_rows(1))
    ws.run()
    assert "KEY=VALUE" in ws.json("run", "job.toml", "--param", "seed", code=2)["error"]
    assert [run.exit_code for run in ws.runs()] == [0, 2]


@pytest.mark.parametrize("command", ["run", "retry"])
def test_a_plain_run_does_not_import_numpy(ws, command):
    ws.job(prompt_rows(1))
    if command == "retry":
        ws.run()
    imports = ws.cli(command, "job.toml", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "pyarrow" in imports
    assert "numpy." not in imports


def test_help_imports_no_slow_library(ws):
    imports = ws.cli("run", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert not re.search(r"\| +(pyarrow|aiohttp|jinja2|asyncio|sqlite3)$", imports, re.M)


def test_an_error_is_json_too_when_asked(ws):
    assert "does not exist" in ws.json("run", "gone.toml", code=2)["error"]


def test_help_version_and_completion_work(ws):
    assert all(f"bulkgen {name} " in command.epilog for name, command in bulkgen.commands.items())
    assert ws.cli("--version").stdout.startswith("bulkgen 0.")
    assert subprocess.check_output([sys.executable, "-m", "bulkgen", "--version"], text=True).startswith("bulkgen 0.")
    completing = {"_BULKGEN_COMPLETE": "bash_complete", "COMP_WORDS": "bulkgen run --conc", "COMP_CWORD": "2"}
    assert "--concurrency" in ws.cli(env=os.environ | completing).stdout


@pytest.mark.parametrize(
    "content, row_id",
    [
        ('Item Code;Pot size (L);"a""{{b}}\\";class\n1;2;3;4\n', "Item Code"),
        ("id,subject,body\n1,a,b\n", "id"),
        ("prompt\nHi\n", None),
    ],
)
def test_init_writes_a_job_that_plans(ws, content, row_id):
    ws.write("my feed.csv", content)
    job = ws.cli("init", "my feed.csv").stdout
    ws.write("job.toml", job)
    assert tomllib.loads(job).get("id") == row_id and ws.json("plan", "job.toml")["to_send"] == 1
