"""Stands between a client and a server on loopback, to lose requests and replies."""

import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSE, LOSE_REPLY = "refuse", "lose the reply"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.script(self.command, self.path)
        if fault != REFUSE:
            with closing(HTTPConnection(self.server.behind)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                content = reply.read()
        if fault:
            self.send_error(503)
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = relay


class Relay(ThreadingHTTPServer):
    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), Handler)
        self.behind, self.url = url.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.script = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill the client on purpose."""
