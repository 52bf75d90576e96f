"""MLflow: the tracking server or store that the user has set, or else a database in the run folder."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.errors import InputError
from ablate.execution.loggers.logger import Logger, scalars, without_password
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
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # which is for results
        import mlflow

        self._mlflow, self._is_own = mlflow, not mlflow.is_tracking_uri_set()
        self._uri = _database_uri(folder / "mlflow.db") if self._is_own else mlflow.get_tracking_uri()
        self.destination = without_password(self._uri)
        self._store = "" if self._is_own else self.destination
        self._open: set[str] = set()

    @cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @cached_property
    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        # An id is of some other store's experiment, as a run's own database starts empty.
        wanted = None if self._is_own else os.environ.get("MLFLOW_EXPERIMENT_ID")
        if wanted:
            found = self._unless_absent(self._client.get_experiment, wanted)
            if not found:
                raise InputError(f"it has no experiment {wanted}. Change MLFLOW_EXPERIMENT_ID")
            if name and name != found.name:
                raise InputError(f"MLFLOW_EXPERIMENT_ID is of {found.name!r}, and not of {name!r}. Change or unset it")
        elif not (found := self._client.get_experiment_by_name(name := name or self.manifest.name)):
            return self._client.create_experiment(name, (self.folder / "artifacts").as_uri() if self._is_own else None)
        if found.lifecycle_stage == "deleted":  # it keeps its name, and takes no runs
            raise InputError(
                f"the experiment {found.name!r} is deleted. Run `mlflow experiments restore -x {found.experiment_id}`, "
                f"or choose another with MLFLOW_EXPERIMENT_{'ID' if wanted else 'NAME'}"
            )
        return found.experiment_id

    def _unless_absent(self, get: Callable[[str], Any], key: str) -> Any:
        try:
            return get(key)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def address(self) -> str:
        return f"{self._store}#{self._experiment}"

    def address_of(self, destination: str, run: str) -> str | None:
        found = destination == self._store and self._unless_absent(self._client.get_run, run)
        return f"{self._store}#{found.info.experiment_id}" if found else None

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
