"""TensorBoard's event files, a folder for each trial."""

import re
import time
from pathlib import Path

from tensorboardX import SummaryWriter
from tensorboardX.summary import hparams

from ablate.execution.loggers.logger import Logger, scalars
from ablate.store.records import Epoch, Manifest, TrialRecord


class TensorBoardLogger(Logger):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.destination = str(folder)
        self._writers: dict[str, SummaryWriter] = {}

    def _writer(self, run: str) -> SummaryWriter:
        if run not in self._writers:
            # Files are named by the second and read in the order of their names, and two can open within one.
            suffix = f".{time.time_ns()}"
            self._writers[run] = SummaryWriter(str(self.folder / run), filename_suffix=suffix, flush_secs=5)
        return self._writers[run]

    def create(self, record: TrialRecord) -> str:
        run = re.sub(r"[^\w.=+-]+", "_", record.name)[:100]
        _, session, _ = hparams(self.settings(record), {})  # from these, TensorBoard works out its table's columns
        self._writer(run).file_writer.add_summary(session)
        return run

    def send(self, run: str, record: TrialRecord, epochs: list[Epoch]) -> None:
        writer = self._writer(run)
        for name, value, step in scalars(record, epochs):
            writer.add_scalar(name, value, step)
        writer.flush()
        if record.status != "running":
            self._writers.pop(run).close()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
