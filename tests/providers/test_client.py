"""How the client handles what HTTP allows a server or a proxy to do."""

import base64
import gzip
import json
import socketserver
import threading
from contextlib import suppress

import pytest
from provider import Say
from workspace import asks

ANSWER = json.dumps({"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}).encode()


def reply(body=ANSWER, status=b"200 OK", more=b""):
    return b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n%s" % (status, more, len(body), body)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            while head := b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")):
                self.server.heads.append(head.decode())
                size = int(head.lower().partition(b"content-length: ")[2].split()[0])
                if size > self.server.largest:
                    self.wfile.write(reply(b'{"error": {"code": "too_large"}}', b"413 Too Large"))
                    self.server.ending.wait()
                    return
                self.rfile.read(size)
                self.wfile.write(self.server.reply)
                if b"Content-Length" not in self.server.reply:
                    return


@pytest.fixture
def server(ws):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.connections, server.heads, server.reply, server.largest = 0, [], reply(), 1 << 20
        server.address, server.ending = f"127.0.0.1:{server.server_address[1]}", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        ws.job(asks(3), base_url=f"http://{server.address}/v1?v=1", limits={"concurrency": 1, "attempts": 1})
        yield server
        server.ending.set()
        server.shutdown()


@pytest.mark.parametrize(
    "sent, connections",
    [
        (reply(), 1),
        (reply(gzip.compress(ANSWER), more=b"Content-Encoding: gzip\r\n"), 1),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + reply(), 1),
        (reply(more=b"Connection: close\r\n"), 3),
        (b"HTTP/1.0 200 OK\r\n\r\n" + ANSWER, 3),
    ],
    ids=["plain", "gzip", "hints first", "asks to close", "ends by closing"],
)
def test_each_way_of_replying(ws, server, sent, connections):
    server.reply = sent
    assert (ws.run().ok, server.connections) == (3, connections)
    assert server.heads[2].startswith("POST /v1/chat/completions?v=1 HTTP/1.1\r\n")
    assert f"Host: {server.address}\r\n" in server.heads[2] and "User-Agent: bulkgen\r\n" in server.heads[2]


def test_a_reply_that_is_not_http_is_a_broken_connection(ws, server):
    server.reply = b"SSH-2.0\r\n\r\n"
    ws.run(patience=1, limit=1)
    assert {line["error_code"] for line in ws.ledger()} == {"connection"}


def test_a_refusal_is_read_before_the_whole_request_is_taken(ws, server):
    ws.input([*asks(1), {"id": "big", "prompt": "x" * (20 << 20)}, {"id": "next", "prompt": "a"}])
    ws.run()
    assert (ws.column("error_code"), server.connections) == ([None, "too_large", None], 2)


def test_a_late_reply_is_never_taken_for_the_next_request_s(ws, provider):
    gate = threading.Event()
    provider.script = lambda seen: (
        Say(gate=gate) if seen.prompt == "topic 1" else gate.set() if seen.number > 2 else None
    )
    ws.job(asks(3), limits={"concurrency": 1, "attempts": 1, "timeout": 1})
    ws.run()
    assert ws.column("content") == ["About topic 0", None, "About topic 2"]


def test_a_plain_proxy_gets_the_whole_address_and_its_password_each_time(ws, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://shop:secret@{server.address}")
    assert ws.run(base_url="http://models.invalid/v1").ok == 3
    for head in server.heads:
        assert head.startswith("POST http://models.invalid/v1/chat/completions ")
        assert f"Proxy-Authorization: Basic {base64.b64encode(b'shop:secret').decode()}" in head
