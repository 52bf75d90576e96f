"""Weights & Biases: online for a user who is logged in, or else into files for `wandb sync`."""

import os
import uuid
from pathlib import Path
from typing import Any

from ablate.execution.loggers.logger import Logger, epoch_metrics, final_metrics
from ablate.store.records import Epoch, Manifest, TrialRecord

# The trials train in other processes, so this one's output, code and load would say nothing of them.
QUIET = {"silent": True, "console": "off", "save_code": False, "disable_git": True}
QUIET |= {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}


def _is_logged_in(host: str) -> bool:
    from wandb.sdk.lib.wbauth import authenticate_session  # `wandb.login` would also ask the server

    found = authenticate_session(host=host, source="ablate", prompt=False)
    return bool(found and found.host.is_same_url(host))  # with none for this host, it gives the last that it used


class WandbLogger(Logger):
    shares_run_ids = True  # so a run that `wandb sync` has uploaded is resumed, and not made a second time

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        chosen = wandb.setup().settings.model_copy()
        chosen.update_from_env_vars(dict(os.environ))  # W&B reads them once, and a notebook may have changed them
        self._host, self._entity, self._project = chosen.base_url, chosen.entity, chosen.project or "ablate"
        self.is_disabled = chosen.mode == "disabled"
        self._mode: str = chosen.mode
        # With no key it would stop to ask for one.
        if chosen.mode in ("offline", "dryrun", "disabled") or not _is_logged_in(self._host):
            self._mode, self._address = "offline", ""
        else:
            self._address = "/".join(filter(None, [self._host, self._entity, self._project]))
        self.destination = self._address or f"{folder} (offline)"
        self._wandb: Any = wandb
        self._runs: dict[str, Any] = {}

    def address(self) -> str:
        return self._address

    def address_of(self, destination: str, run: str) -> str | None:
        if not destination or any(self.folder.glob(f"wandb/offline-run-*-{run}")):
            return ""
        return self._address if self._address and destination == f"the project {self._project}" else None

    def _run(self, run: str, record: TrialRecord) -> Any:
        if run not in self._runs:
            self._runs[run] = self._wandb.init(
                id=run,
                resume="allow",
                reinit="create_new",
                mode=self._mode,
                dir=self.folder,
                entity=self._entity,
                project=self._project,
                group=self.manifest.name[:128],
                job_type=record.phase,
                name=record.name,
                config=self.settings(record),
                settings=self._wandb.Settings(base_url=self._host, **QUIET),
            )
        return self._runs[run]

    def create(self, record: TrialRecord) -> str:
        return uuid.uuid4().hex[:12]

    def send(self, run: str, record: TrialRecord, epochs: list[Epoch]) -> None:
        opened = self._run(run, record)
        for epoch in epochs:
            opened.log(epoch_metrics(epoch), step=epoch.epoch, commit=True)
        opened.summary.update(final_metrics(record) | {"status": record.status})
        if record.status != "running":
            self._runs.pop(run).finish(int(record.status in ("diverged", "failed")))

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].finish(1)
