"""`ablate dashboard`: serving the live page for a folder of runs."""

import ipaddress
import logging
import os
import secrets
import socket
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from werkzeug.serving import BaseWSGIServer, make_server

from ablate.errors import InputError
from ablate.report.server.access import refuse_foreign_host, require_token
from ablate.report.server.live import create_app
from ablate.report.server.runs import Runs

TOKEN_VARIABLE = "ABLATE_TOKEN"


def bind(
    folder: Path, host: str = "127.0.0.1", port: int = 8050, no_token: bool = False
) -> tuple[BaseWSGIServer, str | None]:
    """A server that listens but does not yet answer, and its token if it asks for one. Port 0 takes any free port."""
    app = create_app(Runs(folder))
    # Bound here, because Werkzeug would end the process on a busy port.
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from error
    with listener:
        address, port = listener.getsockname()[:2]
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
        if not no_token or not ipaddress.ip_address(address).is_loopback:
            token = token or secrets.token_urlsafe(24)
        app.before_request(partial(require_token, token) if token else refuse_foreign_host)
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or each poll prints a line
        return make_server(address, port, app, threaded=True, fd=listener.fileno()), token


def serve(folder: Path, host: str = "127.0.0.1", port: int = 8050, no_token: bool = False) -> None:
    """Serve a folder of runs, or one run, until interrupted."""
    server, token = bind(folder, host, port, no_token)
    name = f"[{server.host}]" if ":" in server.host else server.host
    name = socket.gethostname() if ipaddress.ip_address(server.host).is_unspecified else name
    address = f"http://{name}:{server.port}/" + (f"?{urlencode({'token': token})}" if token else "")
    lines = [f"Dashboard of {folder}: {address} (Ctrl-C ends it)"]
    if not ipaddress.ip_address(server.host).is_loopback:
        lines.append("Whoever has the token can read the runs. The connection is not encrypted.")
    if not folder.expanduser().exists():
        lines.append(f"{folder} does not exist yet. Its runs will show as they start.")
    print("\n".join(lines), file=sys.stderr, flush=True)
    server.serve_forever()
