"""MLflow: the tracking server or store that the user has set, or else a database in the run folder."""

import os
import re
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.execution.loggers.logger import Logger, scalars
from ablate.store.records import Epoch, Manifest, TrialRecord

STATUSES = {"running": "RUNNING", "paused": "SCHEDULED", "complete": "FINISHED", "stopped": "KILLED"}


def _database_uri(file: Path) -> str:
    from sqlalchemy import URL  # which knows how its own version spells a `?` or a `%` in a path

    return URL.create("sqlite", database=str(file)).render_as_string()


class MLflowLogger(Logger):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # for a user who names one
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        self._mlflow, self._is_own = mlflow, not mlflow.is_tracking_uri_set()
        self._uri = _database_uri(folder / "mlflow.db") if self._is_own else mlflow.get_tracking_uri()
        self.destination = re.sub(r"(?<=://)[^/]*@", "", self._uri)  # without a password
        self.external_destination = "" if self._is_own else self.destination
        self._open: set[str] = set()

    @cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @cached_property
    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or self.manifest.name
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        return self._client.create_experiment(name, (self.folder / "artifacts").as_uri() if self._is_own else None)

    def create(self, record: TrialRecord) -> str:
        run = self._client.create_run(self._experiment, run_name=record.name).info.run_id
        params = [self._mlflow.entities.Param(key, str(value)) for key, value in self.settings(record).items()]
        self._client.log_batch(run, params=params)
        return run

    def send(self, run: str, record: TrialRecord, epochs: list[Epoch]) -> None:
        now, metric = int(1000 * time.time()), self._mlflow.entities.Metric
        metrics = [metric(name, value, now, step) for name, value, step in scalars(record, epochs)]
        self._client.log_batch(run, metrics, tags=[self._mlflow.entities.RunTag("status", record.status)])
        if record.status == "running":
            self._open.add(run)
            self._client.update_run(run, STATUSES[record.status])
        else:
            self._open.discard(run)
            self._client.set_terminated(run, STATUSES.get(record.status, "FAILED"))

    def close(self) -> None:
        while self._open:
            self._client.set_terminated(self._open.pop(), "KILLED")
