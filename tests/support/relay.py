"""An HTTP proxy on loopback that can drop requests and replies, to simulate an unreliable network."""

from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler

from loopback import LoopbackServer

# The client gets a 503 for both. With the first the server never sees the request, and with the second it acts on it.
REFUSE = "refuse"
LOSE_REPLY = "lose the reply"


class ProxyHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        failure = self.server.script(self.command, self.path)
        if failure != REFUSE:
            with closing(HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                content = reply.read()
        if failure:
            self.send_error(503)
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = forward


class FlakyProxy(LoopbackServer):
    """Forwards requests to `url`. `script` takes a method and a path, and returns `REFUSE`, `LOSE_REPLY` or None."""

    def __init__(self, url):
        super().__init__(ProxyHandler)
        self.upstream = url.removeprefix("http://")
        self.url = self.origin
        self.script = lambda method, path: None
