"""A proxy on loopback, to see whether a process calls out. Import the fixture where it is needed."""

import http.server
import threading

import pytest


@pytest.fixture
def proxy():
    """Records what is asked of it, and passes nothing on."""
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def record(self):
            asked.append(self.path)
            self.send_error(502)

        do_GET = do_POST = do_PUT = do_CONNECT = record

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
