"""Stand-ins on loopback for an MLflow tracking server and a W&B host, with as much of each as a logger uses."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@contextmanager
def serving(service):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            asked = json.loads(body) if body.startswith(b"{") else dict(parse_qsl(url.query))
            reply = service.answer(url.path, asked)
            content = json.dumps({"error_code": "RESOURCE_DOES_NOT_EXIST"} if reply is None else reply).encode()
            self.send_response(404 if reply is None else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        service.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield service
        finally:
            server.shutdown()


class MLflowServer:
    def __init__(self):
        self.experiments, self.runs = {}, {}

    def add(self, name, stage="active"):
        number = str(len(self.experiments) + 1)
        self.experiments[number] = {"experiment_id": number, "name": name, "lifecycle_stage": stage}
        return number

    def runs_in(self, name):
        return sum(self.experiments[run["experiment_id"]]["name"] == name for run in self.runs.values())

    def answer(self, path, asked):
        match path.partition("/mlflow/")[2]:
            case "experiments/create":
                return {"experiment_id": self.add(asked["name"])}
            case "experiments/get" | "experiments/get-by-name":
                found = [
                    each
                    for number, each in self.experiments.items()
                    if number == asked.get("experiment_id") or each["name"] == asked.get("experiment_name")
                ]
                return {"experiment": found[0]} if found else None
            case "runs/create":
                run = f"{len(self.runs):032x}"
                self.runs[run] = {"run_id": run, "run_uuid": run, "experiment_id": asked["experiment_id"]}
                return {"run": {"info": self.runs[run]}}
            case "runs/get":
                return {"run": {"info": self.runs[asked["run_id"]]}} if asked["run_id"] in self.runs else None
            case "runs/update":
                return {"run_info": self.runs[asked["run_id"]]}
            case "runs/log-batch":
                return {}


class WandbHost:
    def __init__(self):
        self.runs, self.epochs = set(), 0  # each run as its entity, project and id

    def answer(self, path, asked):
        if path.endswith("/file_stream"):
            self.epochs += len(asked.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        if "createRunFiles" in asked.get("query", ""):
            files = [{"name": name, "uploadUrl": f"{self.address}/upload"} for name in asked["variables"]["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        if "upsertBucket" not in asked.get("query", ""):
            return {"data": {}}
        given = asked["variables"]
        entity, project = given.get("entity") or "me", given.get("project")
        self.runs.add((entity, project, given["name"]))
        place = {"id": "1", "name": project, "entity": {"id": "1", "name": entity}}
        return {"data": {"upsertBucket": {"bucket": {"id": "1", "name": given["name"], "project": place}}}}
