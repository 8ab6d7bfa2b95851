"""The base class of the tests' HTTP servers."""

import socket
import threading
from http.server import ThreadingHTTPServer


class LoopbackServer(ThreadingHTTPServer):
    """A server on a free loopback port. It starts at once, on a background thread."""

    request_queue_size = 1024

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        # `serve_forever` would have to wake many times a second to stop promptly, which slows every test.
        while not self._is_stopping:
            self.handle_request()

    def verify_request(self, request, client_address):
        return not self._is_stopping

    def handle_error(self, request, client_address):
        """Ignore broken connections, because tests kill the client on purpose."""

    def stop(self):
        if self._is_stopping:
            return
        self._is_stopping = True
        socket.create_connection(self.server_address).close()  # This wakes the thread.
        self._thread.join()
        self.server_close()
