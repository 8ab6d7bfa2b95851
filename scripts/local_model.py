"""Download a small language model and serve it on loopback, for the demo and the tests."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import gguf_model
import huggingface_hub
from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "bulkgen"
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
OPTIONAL_MODEL_FILES = ["generation_config.json"]
TRANSFORMERS_PACKAGES = ["torch==2.13.0", "transformers[serving]", "requests"]
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 10

# A chat server needs a template that turns messages into a prompt, and GPT-2 comes without one.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class SetupError(Exception):
    """The model cannot be served. The message tells the user why, and what to do about it."""


class DownloadError(SetupError):
    """The model hub could not be reached, or it did not send the model."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"{model} could not be downloaded ({reason}).")
        self.reason = reason


def model_folder(model: str) -> Path:
    return CACHE / "models" / model


def is_downloaded(model: str) -> bool:
    """Return whether the model's files are all there. The hub's client names a file only once it is complete."""
    return all((model_folder(model) / name).is_file() for name in MODEL_FILES)


def setup_lock() -> FileLock:
    """Return the lock that keeps two processes from downloading or installing at the same time."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(CACHE / "setup.lock")


def download(model: str) -> None:
    """Download the model unless it is already in the cache. Raise DownloadError if the hub does not send it."""
    with setup_lock():
        if is_downloaded(model):
            return
        try:
            huggingface_hub.snapshot_download(
                model, local_dir=model_folder(model), allow_patterns=MODEL_FILES + OPTIONAL_MODEL_FILES
            )
        except Exception as error:  # The client passes on the errors of several HTTP and transfer libraries.
            raise DownloadError(model, describe_download_failure(error)) from error
        # When the hub is unreachable, the client accepts whatever an earlier, interrupted download left behind.
        if not is_downloaded(model):
            raise DownloadError(model, "some of its files did not arrive")


def describe_download_failure(error: BaseException | None) -> str:
    """Find a short reason for a failed download in the error or in one of its causes."""
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return f"the hub answered with HTTP {response.status_code}"
        if isinstance(error, OSError) and error.strerror:
            return error.strerror
        error = error.__cause__ or error.__context__
    return "the connection to the hub failed"


def ensure_chat_template(model: str) -> None:
    """Give the downloaded model a plain chat template if it has none of its own."""
    path = model_folder(model) / "tokenizer_config.json"
    config = gguf_model.read_json(path)
    if "chat_template" not in config:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(config | {"chat_template": PLAIN_CHAT_TEMPLATE}))
        partial.replace(path)


def find_conda() -> str | None:
    return shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")


def run_installer(commands: list[list[str]], folder: Path, advice: str) -> None:
    """Run the commands that install a server into `folder`, and remove the folder if they do not finish."""
    log = CACHE / "install.log"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with log.open("w") as output:
            for command in commands:
                subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=True)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, subprocess.CalledProcessError):
            raise SetupError(f"{folder.name} could not be installed. The details are in {log}.\n{advice}") from error
        raise


class LlamaCpp:
    """This server is llama.cpp's `llama-server`, which is taken from the PATH or installed with conda."""

    description = "llama.cpp from conda-forge (about 1 GB)"
    advice = "Put a recent llama-server on your PATH, or run `make demo DEMO_FLAGS=--pip` to use transformers instead."

    def find_program(self) -> str | None:
        return shutil.which("llama-server") or shutil.which("llama-server", path=CACHE / "llama.cpp" / "bin")

    def is_available(self) -> bool:
        """Return whether llama.cpp is installed already or can be installed."""
        return bool(self.find_program() or find_conda())

    def install(self) -> None:
        conda = find_conda()
        if conda is None:
            raise SetupError(f"Neither llama-server nor conda is installed.\n{self.advice}")
        folder = CACHE / "llama.cpp"
        package = "llama.cpp" if sys.platform == "darwin" else "llama.cpp=*=cpu*"
        command = [conda, "create", "-qy", "-p", str(folder), "--override-channels", "-c", "conda-forge", package]
        run_installer([command], folder, self.advice)

    def prepare_arguments(self, model: str) -> list[str]:
        """Convert the model if that has not been done yet, and return the arguments that serve it."""
        path = model_folder(model) / "model.gguf"
        if not path.exists():
            gguf_model.convert(model_folder(model), path)
        # Each of the four slots gets 1,024 tokens, which is all that GPT-2 can read.
        slots = ["--ctx-size", "4096", "--parallel", "4"]
        return ["--model", str(path), "--alias", model, *slots, "--offline", "--no-webui"]


class Transformers:
    """This server is `transformers serve`. It is slower than llama.cpp, but pip alone can install it."""

    description = "transformers and PyTorch with pip (1 GB, or several where PyTorch includes CUDA)"
    advice = "Install llama.cpp's llama-server, or micromamba or conda, and run `make demo` without --pip."

    def find_program(self) -> str | None:
        return shutil.which("transformers", path=CACHE / "transformers" / "bin")

    def install(self) -> None:
        folder = CACHE / "transformers"
        create_environment = [sys.executable, "-m", "venv", str(folder)]
        install_packages = [str(folder / "bin" / "pip"), "install", *TRANSFORMERS_PACKAGES]
        run_installer([create_environment, install_packages], folder, self.advice)

    def prepare_arguments(self, model: str) -> list[str]:
        """Return the arguments that serve the model. Its name is also its path from the server's working directory."""
        return ["serve", model]


Server = LlamaCpp | Transformers


def install(server: Server) -> str:
    """Install the server unless it is installed already, and return the path of its program."""
    with setup_lock():
        if server.find_program() is None:
            server.install()
        program = server.find_program()
    if program is None:
        raise SetupError(f"The model server's program is missing after its installation.\n{server.advice}")
    return str(Path(program).absolute())


def prepare_command(model: str, server: Server) -> list[str]:
    """Download and install whatever is missing, and return the command that serves the model."""
    download(model)
    program = install(server)
    with setup_lock():
        try:
            ensure_chat_template(model)
            return [program, *server.prepare_arguments(model)]
        except (KeyError, ValueError) as error:
            raise SetupError(
                f"The files of {model} could not be read: {error}\nDelete {model_folder(model)} and try again."
            ) from error


@contextmanager
def serve(model: str, server: Server) -> Iterator[str]:
    """Start a server for the model and yield its base URL. The server is stopped when the block ends."""
    command = prepare_command(model, server)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    log = CACHE / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=CACHE / "models",
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ctrl-C must not reach the server, because bulkgen waits for the replies that are in flight.
            start_new_session=True,
        )
    try:
        if not wait_until_healthy(process, address):
            raise SetupError(f"The model server did not start. The details are in {log}.\n{server.advice}")
        yield f"{address}/v1"
        if process.poll() is not None:
            raise SetupError(f"The model server stopped unexpectedly. The details are in {log}.\n{server.advice}")
        log.unlink(missing_ok=True)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
        process.kill()
        process.wait()


def wait_until_healthy(process: subprocess.Popen[bytes], address: str) -> bool:
    """Wait for the server to load its model. Return False if it exits or takes too long."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, HTTPException), opener.open(f"{address}/health", timeout=5):
            return True
        time.sleep(0.2)
    return False
