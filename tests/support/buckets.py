"""An S3 server on the loopback interface, and direct access to its buckets."""

import io
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pyarrow.parquet as pq
from obstore.store import S3Store
from workspace import wait_for

# `moto_server` would work out for every request which AWS service it is for, and that takes longer than the answer.
SERVER_PROGRAM = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import run_simple
run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
"""


def try_request(method, url):
    """Send an HTTP request without any proxy, and return whether it succeeded."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(urllib.request.Request(url, method=method), timeout=5):
        return True
    return False


@contextmanager
def run_moto():
    """Start a moto server, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", SERVER_PROGRAM, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: try_request("GET", f"http://127.0.0.1:{port}/"))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Bucket:
    """Direct access to a bucket, for setting up and inspecting a test."""

    def __init__(self, name):
        self.name = name
        self.store = S3Store(name, client_options={"allow_http": True})
        self.output = self.url("out.parquet")

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def read(self, key):
        return bytes(self.store.get(key).bytes())

    def column(self, name):
        with suppress(FileNotFoundError):
            return pq.read_table(io.BytesIO(self.read("out.parquet")))[name].to_pylist()
        return []
