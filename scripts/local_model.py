"""Gets a small real model and serves it on loopback, for the demo and the tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bulkgen"
LLAMA_SERVER = CACHE / "llama.cpp" / "bin" / "llama-server"
PIP_SERVER = CACHE / "transformers" / "bin" / "transformers"
PIP_PACKAGES = ["torch==2.13.0", "transformers[serving]", "requests"]
MODEL_FILES = ["*.json", "model.safetensors"]
START_S = 300


def conda_client() -> str | None:
    return next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)


def installed_llama_server() -> str | None:
    return shutil.which("llama-server") or (str(LLAMA_SERVER) if LLAMA_SERVER.exists() else None)


def can_get_llama_cpp() -> bool:
    return bool(installed_llama_server() or conda_client())


def gguf_path(model: str) -> Path:
    return CACHE / f"{model.split('/')[-1]}.gguf"


def model_folder(model: str) -> Path:
    return CACHE / model.split("/")[-1]


def download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    folder = model_folder(model)
    if not (folder / "complete").exists():
        snapshot_download(model, local_dir=folder, allow_patterns=MODEL_FILES, ignore_patterns=["*/*"])
        (folder / "complete").touch()
    return folder


def llama_cpp_command(model: str) -> list[str]:
    from gguf_model import convert

    if not installed_llama_server():
        build = "llama.cpp" if sys.platform == "darwin" else "llama.cpp=*=cpu*"
        creating = [conda_client() or "conda", "create", "-qy", "-p", str(LLAMA_SERVER.parent.parent)]
        subprocess.run(
            [*creating, "--override-channels", "-c", "conda-forge", build], check=True, stdout=subprocess.DEVNULL
        )
    if not gguf_path(model).exists():
        convert(download(model), gguf_path(model))
    sizes = ["--ctx-size", "8192", "--parallel", "4"]
    return [installed_llama_server() or "", "--model", str(gguf_path(model)), *sizes, "--offline", "--no-webui"]


def transformers_command(model: str) -> list[str]:
    if not PIP_SERVER.exists():
        subprocess.run([sys.executable, "-m", "venv", PIP_SERVER.parent.parent], check=True)
        subprocess.run([PIP_SERVER.with_name("pip"), "install", "--quiet", *PIP_PACKAGES], check=True)
    return [str(PIP_SERVER), "serve", str(download(model))]


@contextmanager
def serving(model: str, *, pip_only: bool = False) -> Iterator[str]:
    """Yield the base URL of a server that is stopped afterwards."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "setup.lock"):
        command = transformers_command(model) if pip_only else llama_cpp_command(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, address = CACHE / "server.log", f"http://127.0.0.1:{port}"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with log.open("w") as output:
        listening = ["--host", "127.0.0.1", "--port", str(port)]
        # Its own session, so that Ctrl-C leaves it to finish the replies that bulkgen waits for.
        server = subprocess.Popen(
            [*command, *listening], stdout=output, stderr=output, env=offline, start_new_session=True
        )
    try:
        wait_until_healthy(server, address, log)
        yield f"{address}/v1"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(10)
        server.kill()


def wait_until_healthy(server: "subprocess.Popen[bytes]", address: str, log: Path) -> None:
    direct, give_up_at = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + START_S
    while server.poll() is None and time.monotonic() < give_up_at:
        with suppress(OSError), direct.open(f"{address}/health", timeout=5):
            return
        time.sleep(0.2)
    raise SystemExit(f"The model server did not start. Its log is {log}.")
