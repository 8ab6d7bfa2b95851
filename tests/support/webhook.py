"""A mock of the webhooks that `[notify]` posts to."""

import json
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from loopback import LoopbackServer

WEBHOOK_TOKEN = "hk58d1c0e7b3a94f26aa"


class ReceivedNotice(NamedTuple):
    path: str
    headers: Any
    body: dict


class WebhookHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.notices.append(ReceivedNotice(self.path, self.headers, body))
        self.send_response(self.server.respond())
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()


class MockWebhook(LoopbackServer):
    """`table` is the `[notify]` of a job that posts here. `respond` returns the status of each response."""

    def __init__(self):
        super().__init__(WebhookHandler)
        self.url = self.origin
        self.table = {key: f"{self.url}/{key}/{WEBHOOK_TOKEN}" for key in ("on_success", "on_failure")}
        self.notices = []
        self.respond = lambda: 200

    def take(self, key):
        """Check that exactly one notice has come since the last call, to the URL of this key, and return it."""
        assert [notice.path for notice in self.notices] == [f"/{key}/{WEBHOOK_TOKEN}"], self.notices
        return self.notices.pop().body
