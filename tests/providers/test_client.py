"""How the client handles what HTTP allows a server or a proxy to do."""

import base64
import gzip
import json
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from provider import MockAnswer
from workspace import prompt_rows

ANSWER = json.dumps({"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}).encode()
MAX_REQUEST_BYTES = 1 << 20


def http_response(body=ANSWER, status=b"200 OK", headers=b""):
    return b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body)


class RawHandler(socketserver.StreamRequestHandler):
    """Answers every request with the bytes in `server.response`, and rejects a large request without reading it."""

    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            while head := self.read_head():
                self.server.request_heads.append(head.decode())
                size = int(head.lower().partition(b"content-length: ")[2].split()[0])
                if size > MAX_REQUEST_BYTES:
                    self.wfile.write(http_response(b'{"error": {"code": "too_large"}}', b"413 Too Large"))
                    self.server.stopping.wait()
                    return
                self.rfile.read(size)
                self.wfile.write(self.server.response)
                if b"Content-Length" not in self.server.response:
                    return

    def read_head(self):
        """Read the request line and the headers."""
        head = b""
        while (line := self.rfile.readline()) not in (b"\r\n", b""):
            head += line
        return head


@pytest.fixture
def server(ws):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RawHandler) as server:
        server.connections = 0
        server.request_heads = []
        server.response = http_response()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        server.stopping = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        ws.job(prompt_rows(3), base_url=f"http://{server.address}/v1?v=1", limits={"concurrency": 1, "attempts": 1})
        yield server
        server.stopping.set()
        server.shutdown()


@pytest.mark.parametrize(
    "response, connections",
    [
        (http_response(), 1),
        (http_response(gzip.compress(ANSWER), headers=b"Content-Encoding: gzip\r\n"), 1),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + http_response(), 1),
        (http_response(headers=b"Connection: close\r\n"), 3),
        (b"HTTP/1.0 200 OK\r\n\r\n" + ANSWER, 3),
    ],
    ids=["plain", "gzip", "hints first", "asks to close", "ends by closing"],
)
def test_every_form_of_response_is_read_and_connections_are_reused_when_possible(ws, server, response, connections):
    server.response = response
    assert ws.run().ok == 3
    assert server.connections == connections
    last_head = server.request_heads[2]
    assert last_head.startswith("POST /v1/chat/completions?v=1 HTTP/1.1\r\n")
    assert f"Host: {server.address}\r\n" in last_head
    assert "User-Agent: bulkgen\r\n" in last_head


def test_a_response_that_is_not_http_is_a_connection_error(ws, server):
    server.response = b"SSH-2.0\r\n\r\n"
    ws.run(patience=1, limit=1)
    assert {attempt["error_code"] for attempt in ws.ledger()} == {"connection"}


def test_a_rejection_is_read_before_the_whole_request_has_been_sent(ws, server):
    ws.input([*prompt_rows(1), {"id": "big", "prompt": "x" * (20 << 20)}, {"id": "next", "prompt": "a"}])
    ws.run()
    assert ws.column("error_code") == [None, "too_large", None]
    assert server.connections == 2


def test_a_late_response_is_not_mistaken_for_the_next_one(ws, provider):
    gate = threading.Event()

    def hold_the_second_until_the_third_arrives(request):
        if request.prompt == "topic 1":
            return MockAnswer(gate=gate)
        if request.number > 2:
            gate.set()
        return None

    provider.script = hold_the_second_until_the_third_arrives
    ws.job(prompt_rows(3), limits={"concurrency": 1, "attempts": 1, "timeout": 1})
    ws.run()
    assert ws.column("content") == ["About topic 0", None, "About topic 2"]


def test_an_http_proxy_gets_the_full_url_and_its_password_with_every_request(ws, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://shop:secret@{server.address}")
    assert ws.run(base_url="http://models.invalid/v1").ok == 3
    for head in server.request_heads:
        assert head.startswith("POST http://models.invalid/v1/chat/completions ")
        assert f"Proxy-Authorization: Basic {base64.b64encode(b'shop:secret').decode()}" in head


def test_the_modules_that_send_nothing_do_not_import_aiohttp():
    names = ["errors", "profiles", "prices", "endpoints", "request_body"]
    modules = ", ".join(f"bulkgen.providers.{name}" for name in names)
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'aiohttp' not in sys.modules"], check=True)


@pytest.mark.parametrize("name", ["Content-Type", "content-type"])
def test_a_job_cannot_add_a_second_content_type(ws, provider, name):
    headers = {name: "text/plain"}
    for settings in ({"headers": headers}, {"endpoints": [{"name": "a", "headers": headers}]}):
        ws.job(prompt_rows(1), **settings)
        assert "cannot be the name of a header" in ws.refusal()
