"""`ablate dashboard`: serving a folder of runs. It only reads."""

import ipaddress
import logging
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import flask
from werkzeug.serving import BaseWSGIServer, make_server

from ablate.errors import InputError
from ablate.report.live import create_app
from ablate.report.runs import Runs


def _refuse_foreign_host() -> None:
    """Any web page can point its own name at 127.0.0.1 and read the answers, but its requests still carry that name."""
    name = urlsplit(f"//{flask.request.host}").hostname or ""
    try:
        local = name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        local = False
    if not local:
        flask.abort(403, "This dashboard answers only to localhost and loopback addresses.")


def bind(folder: Path, host: str = "127.0.0.1", port: int = 8050) -> BaseWSGIServer:
    """A server that listens but does not yet answer. Port 0 takes any free port."""
    runs = Runs(folder)
    # Bound here, because Werkzeug would end the process on a busy port.
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from error
    with listener:
        address, port = listener.getsockname()[:2]
        app = create_app(runs).server
        if ipaddress.ip_address(address).is_loopback:
            app.before_request(_refuse_foreign_host)
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or each poll prints a line
        return make_server(address, port, app, threaded=True, fd=listener.fileno())


def serve(folder: Path, host: str = "127.0.0.1", port: int = 8050) -> None:
    """Serve a folder of runs, or one run, until interrupted."""
    server = bind(folder, host, port)
    address = f"[{server.host}]" if ":" in server.host else server.host
    print(f"Dashboard of {folder}: http://{address}:{server.port}/ (Ctrl-C ends it)", file=sys.stderr, flush=True)
    if not ipaddress.ip_address(server.host).is_loopback:
        print("It has no password: anyone who can reach this address can read the runs.", file=sys.stderr)
    server.serve_forever()
