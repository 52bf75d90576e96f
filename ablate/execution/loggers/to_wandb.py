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


class WandbLogger(Logger):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb
        from requests.utils import get_netrc_auth

        address = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
        has_key = (
            os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or get_netrc_auth(address)
        )
        # With no key it would stop to ask for one. With a key, W&B's own settings decide.
        self._mode = os.environ.get("WANDB_MODE") or (None if has_key else "offline")
        self._wandb: Any = wandb
        self._project = os.environ.get("WANDB_PROJECT") or "ablate"
        self.external_destination = "" if self._mode == "offline" else f"the project {self._project}"
        self.destination = self.external_destination or f"{folder} (offline)"
        self._runs: dict[str, Any] = {}

    def _run(self, run: str, record: TrialRecord) -> Any:
        if run not in self._runs:
            self._runs[run] = self._wandb.init(
                id=run,
                resume="allow",
                reinit="create_new",
                mode=self._mode,
                dir=self.folder,
                project=self._project,
                group=self.manifest.name[:128],
                job_type=record.phase,
                name=record.name,
                config=self.settings(record),
                settings=self._wandb.Settings(**QUIET),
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
