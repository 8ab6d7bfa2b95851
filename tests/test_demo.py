"""Run the demo against a stand-in model hub and a stand-in llama-server, both on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from workspace import ROOT

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
COMMIT = "a" * 40

LLAMA_SERVER = """
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()
        message = {"role": "assistant", "content": "It is a fine\\x1b plant."}
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

port = int(sys.argv[sys.argv.index("--port") + 1])
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""
FAILING_PROGRAM = "raise SystemExit('This program is broken.')"


def make_model_files():
    """Return the files of a model that has no weights, which is enough for the converter."""
    config = {
        "model_type": "gpt2",
        "n_positions": 8,
        "n_layer": 1,
        "n_embd": 32,
        "n_head": 1,
        "layer_norm_epsilon": 1e-5,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    tokenizer = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}, "added_tokens": []}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": b"{}",
        "model.safetensors": (2).to_bytes(8, "little") + b"{}",
    }


class HubHandler(BaseHTTPRequestHandler):
    """This handler serves the files in its server's `models`, and answers 404 for any other model."""

    def do_GET(self):
        path = urlsplit(self.path).path
        model = next((name for name in self.server.models if name in path), None)
        if model is None:
            self.reply(404, b"")
            return
        files = self.server.models[model]
        if "/resolve/" in path:
            self.reply(200, files[path.rsplit("/", 1)[-1]])
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.reply(200, json.dumps(tree).encode())
        else:
            self.reply(200, json.dumps({"id": model, "sha": COMMIT}).encode())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Demo:
    """This is a copy of the demo with an empty cache, and with only stand-in programs on its PATH."""

    def __init__(self, folder, hub):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        self.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        self.environment["HF_HOME"] = str(folder / "huggingface")
        self.environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        self.environment["XDG_CACHE_HOME"] = str(folder / "cache")
        self.environment["PATH"] = str(folder / "bin")
        for name in ("scripts", "jobs", "sample_data"):
            shutil.copytree(ROOT / name, folder / name)
        (folder / "bin").mkdir()
        self.add_program("llama-server", LLAMA_SERVER)

    def add_program(self, name, source):
        path = self.folder / "bin" / name
        path.write_text(f"#!{sys.executable}\n{source}")
        path.chmod(0o755)

    def run(self, exit_code=0):
        """Run the demo, check that it ends without a traceback, and return what it printed."""
        command = [sys.executable, self.folder / "scripts" / "demo.py"]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        printed = result.stdout + result.stderr
        assert "Traceback" not in printed
        assert result.returncode == exit_code, printed
        return printed


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.models = {GPT2: make_model_files()}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def demo(tmp_path, hub):
    return Demo(tmp_path, hub)


def test_the_demo_falls_back_to_gpt2_until_smollm_can_be_downloaded(demo, hub):
    printed = demo.run()
    assert f"{SMOLLM} could not be downloaded (the hub answered with HTTP 404), so the demo will use gpt2.\n" in printed
    assert f"--model {GPT2}" in printed
    assert printed.count("It is a fine plant.") == 5

    hub.models[SMOLLM] = make_model_files()
    printed = demo.run()
    assert "could not be downloaded" not in printed
    assert f"--model {SMOLLM}" in printed
    assert printed.count("It is a fine plant.") == 5


def test_the_demo_shows_what_the_checks_caught(demo):
    demo.add_program("llama-server", LLAMA_SERVER.replace("It is a fine", "It is a 400 cm"))
    printed = demo.run()
    assert printed.count("! numbers: ") == 4 and "caught 4 of these 5 texts" in printed


def test_a_second_run_needs_no_hub_and_sends_the_next_rows(demo, hub):
    demo.run()
    hub.models.clear()
    assert "10 ok" in demo.run()


def test_the_demo_says_what_to_do_when_the_hub_has_no_model(demo, hub):
    hub.models.clear()
    printed = demo.run(exit_code=1)
    assert "so the demo has no model to run" in printed
    assert "set HF_ENDPOINT to a mirror" in printed


def test_the_demo_says_what_to_do_when_the_hub_is_unreachable(demo):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        demo.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert "gpt2 could not be downloaded either (Connection refused)" in demo.run(exit_code=1)


def test_a_model_with_a_missing_file_does_not_count_as_downloaded(demo, hub):
    del hub.models[GPT2]["model.safetensors"]
    assert "some of its files did not arrive" in demo.run(exit_code=1)


def test_the_demo_names_the_folder_of_a_damaged_model(demo, hub):
    hub.models[GPT2]["model.safetensors"] = b"<html>Please sign in.</html>"
    assert f"Delete {demo.folder / 'cache/bulkgen/models' / GPT2} and try again." in demo.run(exit_code=1)


def test_the_demo_says_what_to_do_when_the_server_cannot_be_installed(demo):
    (demo.folder / "bin" / "llama-server").unlink()
    demo.add_program("conda", FAILING_PROGRAM)
    printed = demo.run(exit_code=1)
    assert "llama.cpp could not be installed" in printed
    assert "DEMO_FLAGS=--pip" in printed


def test_the_demo_keeps_the_log_of_a_server_that_does_not_start(demo):
    demo.add_program("llama-server", FAILING_PROGRAM)
    printed = demo.run(exit_code=1)
    (log,) = demo.folder.glob("cache/bulkgen/server-*.log")
    assert f"The model server did not start. The details are in {log}." in printed
    assert "This program is broken." in log.read_text()


def test_the_demo_says_what_to_do_when_its_cache_cannot_be_written(demo):
    (demo.folder / "cache").write_text("This file is in the way.")
    assert "Set XDG_CACHE_HOME to use another folder." in demo.run(exit_code=1)
