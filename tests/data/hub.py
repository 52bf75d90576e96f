"""A stand-in for the Hugging Face hub on loopback, which serves a folder as the data set owner/pets."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def serving(root):
    """Its address, and the paths asked for."""
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
    pages = {f"/datasets/owner/pets/resolve/{COMMIT}/{name}": data for name, data in files.items()}
    for revision in ("main", "v2", "refs/convert/parquet", COMMIT):
        pages[f"/api/datasets/owner/pets/revision/{revision}"] = json.dumps(
            {"id": "owner/pets", "sha": COMMIT}
        ).encode()
        pages[f"/api/datasets/owner/pets/tree/{revision}"] = json.dumps(tree).encode()
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(path := unquote(urlsplit(self.path).path))
            body = pages.get(path, b"")
            self.send_response(200 if path in pages else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header(*(("X-Repo-Commit", COMMIT) if path in pages else ("X-Error-Code", "RepoNotFound")))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
