"""Runs the `bulkgen` command in forks of a process that has done the imports, which take most of a command's time.

A fork has its own arguments, folder, environment and streams, and it goes through the command's entry point and
Python's usual exit. The server shares nothing with the tests' process, so their patches do not reach the command.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from importlib import import_module
from pathlib import Path

PRELOADED_MODULES = (
    "bulkgen.cli.process",
    "bulkgen.api.job",
    "bulkgen.providers.client",
    "bulkgen.prompts.templates",
    "genai_prices.data",
)
# Python and its libraries read these variables only as they start, so a fork would ignore a change to them.
STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "SSL_", "ARROW_")


class ForkServer:
    """The tests' side of the server, which starts when it is first needed and runs one command at a time."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._process = None
        self._lock = threading.Lock()

    def run(self, command, folder, timeout_s):
        """Return the completed command, or None if it needs a fresh process."""
        changed = self._environment.items() ^ os.environ.items()
        if any(name.startswith(STARTUP_VARIABLES) for name, _ in changed) or not self._lock.acquire(blocking=False):
            return None
        try:
            with tempfile.TemporaryDirectory() as temp_dir:
                outputs = [Path(temp_dir, "stdout"), Path(temp_dir, "stderr")]
                request = {"argv": command, "cwd": folder, "env": dict(os.environ), "outputs": outputs}
                code = self._send(request, timeout_s)
                return subprocess.CompletedProcess(command, code, *(path.read_text() for path in outputs))
        finally:
            self._lock.release()

    def stop(self):
        if self._process:
            self._process.communicate()

    def _send(self, request, timeout_s):
        """Have the server run a command, and return its exit code. The command is killed if it takes too long."""
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            # With -P, the modules in this folder cannot hide those of a job.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__], env=self._environment, text=True, **pipes
            )
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        process_id = int(self._process.stdout.readline())
        watchdog = threading.Timer(timeout_s, os.kill, [process_id, signal.SIGKILL])
        watchdog.daemon = True
        watchdog.start()
        try:
            return int(self._process.stdout.readline())
        finally:
            watchdog.cancel()


def serve():
    """Fork for each request on standard input, and print the fork's id and exit code. Only a fork returns."""
    for name in PRELOADED_MODULES:
        import_module(name)
    assert "pyarrow" not in sys.modules, "A command must be able to decide whether Arrow imports NumPy."
    # A fork's garbage collections would otherwise copy the pages that hold the imported objects.
    gc.freeze()
    while line := sys.stdin.readline():
        process_id = os.fork()
        if process_id == 0:
            return json.loads(line)
        print(process_id, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
    sys.exit()


def run_command(request):
    for descriptor, path in enumerate([os.devnull, *request["outputs"]]):
        with Path(path).open("wb" if descriptor else "rb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    import_module("bulkgen.cli.main").main()


if __name__ == "__main__":
    run_command(serve())
