"""Runs the `bulkgen` command in forks of a process that has done the imports, which take most of a command's time.

A fork has its own arguments, folder, environment and streams, and it goes through the command's entry point and
Python's exit handlers. The server shares nothing with the tests' process, so their patches do not reach the command.
Arrow is loaded without NumPy, so a job that passes data between the two needs a new interpreter.
"""

import atexit
import gc
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

PRELOADED_LIBRARIES = ("genai_prices.data", "openpyxl", "uvloop")
# These modules start the command, or import Ray or pandas.
UNLOADED_MODULES = ("bulkgen.__main__", "bulkgen.send.ray", "bulkgen.io.pandas", "bulkgen.io.polars")
# Python and its libraries read these variables only as they start, so a fork would ignore a change to them.
STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "SSL_CERT_FILE", "ARROW_")


class ForkedProcess:
    """A running command, with the part of Popen's interface that the tests use."""

    def __init__(self, args, stdout, stderr, reports):
        self.args = args
        self.stdin = None
        self.stdout = stdout
        self.stderr = stderr
        self.returncode = None
        self._has_ended = threading.Event()
        # This pipe gives the command's process id, and later its exit code.
        self.pid = int(reports.readline())
        threading.Thread(target=self._read_exit_code, args=[reports], daemon=True).start()

    def _read_exit_code(self, reports):
        with reports:
            self.returncode = int(reports.readline())
        self._has_ended.set()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        executor = ThreadPoolExecutor()
        outputs = executor.map(_read_and_close, [self.stdout, self.stderr])
        executor.shutdown(wait=False)
        self.wait(timeout)
        return tuple(outputs)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read_and_close(stream):
    if stream.closed:
        return ""
    with stream:
        return stream.read()


class ForkServer:
    """The tests' side of the server, which starts when it is first needed."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._process = None
        self._channel = None
        self._lock = threading.Lock()

    def can_run(self, environment):
        changed = self._environment.items() ^ environment.items()
        return not any(name.startswith(STARTUP_VARIABLES) for name, _ in changed)

    def start(self, command, folder, environment):
        """Start a command that has no input, and whose output goes to pipes."""
        request = json.dumps({"argv": command, "cwd": folder, "env": dict(environment)}, default=str)
        # The pipes are for standard output, standard error, and the server's reports on the process.
        readers, writers = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
        with self._lock:
            if self._process is None:
                self._start_server()
            socket.send_fds(self._channel, [b"."], writers)  # Descriptors can only be sent along with some data.
            self._channel.sendall(f"{request}\n".encode())
            for writer in writers:
                os.close(writer)
            return ForkedProcess(command, *map(os.fdopen, readers))

    def stop(self):
        if self._process:
            self._channel.close()
            _, errors = self._process.communicate()
            assert self._process.returncode == 0, errors

    def _start_server(self):
        self._channel, server_end = socket.socketpair()
        # A fork keeps the server's stream objects, so they must have been made for pipes too.
        pipes = {"stdin": server_end, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with server_end:
            # With -P, the modules in this folder cannot hide those of a job.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__], env=self._environment, text=True, **pipes
            )


def preload():
    """Do the imports as the command does, so that Arrow uses the system's allocator and does not load NumPy."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    sys.modules["numpy"] = None
    for name in PRELOADED_LIBRARIES:
        import_module(name)
    for module in pkgutil.walk_packages(import_module("bulkgen").__path__, "bulkgen."):
        if not module.name.startswith(UNLOADED_MODULES):
            import_module(module.name)
    del sys.modules["numpy"]
    # A fork's garbage collections would otherwise copy the pages that hold the imported objects.
    gc.freeze()


def serve():
    """Fork for each request on standard input. Only a fork returns, with its request and its two output streams."""
    with socket.socket(fileno=os.dup(0)) as channel, channel.makefile() as requests:
        while descriptors := socket.recv_fds(channel, bufsize=1, maxfds=3)[1]:
            request = json.loads(requests.readline())
            *outputs, reports = descriptors
            process_id = os.fork()
            if process_id == 0:
                os.close(reports)
                return request, outputs
            for descriptor in outputs:
                os.close(descriptor)
            threading.Thread(target=report_on, args=[process_id, reports], daemon=True).start()
    sys.exit()


def report_on(process_id, descriptor):
    os.write(descriptor, b"%d\n" % process_id)
    os.write(descriptor, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
    os.close(descriptor)


def run_command(request, outputs, exit_codes):
    for target, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    try:
        import_module("bulkgen.cli.main").main()
    except SystemExit as stop:
        exit_codes.append(stop.code)
        raise


def skip_module_cleanup(exit_codes):
    """End a fork once its threads and exit handlers are done, since freeing the modules would copy all their pages."""
    if exit_codes:
        os._exit(exit_codes[0])


def main():
    exit_codes = []
    atexit.register(skip_module_cleanup, exit_codes)  # The first handler to be registered is the last to run.
    preload()
    run_command(*serve(), exit_codes)


if __name__ == "__main__":
    main()
