"""Feeding records to loggers. Each has a thread, so one that fails or hangs holds up no trial."""

import json
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ablate.console import notify
from ablate.errors import InputError, Interrupted
from ablate.execution.loggers.logger import Logger, without_password
from ablate.store.files import write_atomically
from ablate.store.records import TrialRecord
from ablate.store.writer import RunWriter

CLASSES = {"tensorboard": "TensorBoardLogger", "mlflow": "MLflowLogger", "wandb": "WandbLogger"}
PATIENCE_SECONDS = 60  # at the end of a launch, for a logger that gets nothing through
HURRIED_SECONDS = 5  # after an interruption: for what waits, and then for the send that is under way


class SentTrial(BaseModel):
    run: str
    epochs: int = 0
    status: str = ""


class SentLog(BaseModel):
    """What a logger has been sent, so that a later launch sends the rest and nothing twice."""

    by_address: dict[str, dict[str, SentTrial]] = {}
    # The older form: one destination, without W&B's host and entity, or MLflow's experiment.
    destination: str = ""
    trials: dict[str, SentTrial] = {}


def _read_log(file: Path) -> SentLog:
    """Its first line is a whole log. Each later one is a trial's newer entry, from a launch that was cut short."""
    log = SentLog()
    with suppress(OSError, ValueError):
        whole, *newer = file.read_bytes().splitlines()
        log = SentLog.model_validate_json(whole)
        for line in newer:
            with suppress(ValueError):  # it is torn
                address, identity, entry = json.loads(line)
                log.by_address.setdefault(address, {})[identity] = SentTrial(**entry)
    return log


class LoggerFeed:
    def __init__(self, name: str, logger: Logger) -> None:
        self._name, self._logger, self._file = name, logger, logger.folder / "sent.json"
        self._log = _read_log(self._file)
        self._waiting: queue.SimpleQueue[TrialRecord | None] = queue.SimpleQueue()
        self._sends, self._has_failed, self._is_given_up = 0, False, False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def put(self, record: TrialRecord) -> None:
        self._waiting.put(record)

    def _work(self) -> None:
        while (record := self._waiting.get()) and not self._is_given_up:
            with self._failure_reported():
                self._send(record)
                self._sends += 1
        with self._failure_reported():
            self._logger.close()
            if not self._is_given_up:  # or the file may be the next launch's by now
                self._save()

    @cached_property
    def _sent(self) -> dict[str, SentTrial]:
        """To the present destination. A new one gets every trial."""
        log, address = self._log, self._logger.address()
        if log.trials:
            earlier = self._logger.address_of(log.destination, next(iter(log.trials.values())).run)
            if earlier is not None:
                log.by_address[earlier] = log.trials | log.by_address.get(earlier, {})
                log.destination, log.trials = "", {}
        self._save()
        return log.by_address.setdefault(address, {})

    def _save(self) -> None:
        write_atomically(self._file, self._log.model_dump_json())

    def _note(self, identity: str, sent: SentTrial) -> None:
        """Writing the whole log after each epoch would take ever longer as the study grows."""
        with self._file.open("a") as file:
            file.write("\n" + json.dumps([self._logger.address(), identity, sent.model_dump()]))

    def _new_run(self, identity: str, record: TrialRecord) -> str:
        elsewhere = [sent[identity].run for sent in self._log.by_address.values() if identity in sent]
        return elsewhere[0] if elsewhere and self._logger.shares_run_ids else self._logger.create(record)

    def _send(self, record: TrialRecord) -> None:
        identity = f"{record.phase}-{record.identity}"
        if not (sent := self._sent.get(identity)):
            sent = self._sent[identity] = SentTrial(run=self._new_run(identity, record))
            self._note(identity, sent)
        if record.curve[sent.epochs :] or record.status != sent.status:
            self._logger.send(sent.run, record, record.curve[sent.epochs :])
            sent.epochs, sent.status = max(sent.epochs, len(record.curve)), record.status
            self._note(identity, sent)

    @contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                _tell_failure(self._name, error)
            self._has_failed = True

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for as long as it gets something through. An interrupted launch leaves its backlog to the next."""
        is_hurried, before = isinstance(error, Interrupted | KeyboardInterrupt), -1
        self._waiting.put(None)
        try:
            while self._thread.is_alive() and self._sends > before:
                before = self._sends
                self._thread.join(HURRIED_SECONDS if is_hurried else PATIENCE_SECONDS)
                self._is_given_up = is_hurried
        finally:
            self._is_given_up = True  # or it would go on beside the next launch of a notebook, and both would send
        if self._thread.is_alive():
            _tell_failure(self._name, TimeoutError("it did not answer"))


def _tell_failure(name: str, error: Exception) -> None:
    if isinstance(error, InputError):  # trying again is of no use
        notify(f"Logging to {name} failed: {error}. No trial is lost: after that, the same command sends them.")
    else:
        why = without_password(f"{type(error).__name__}: {error}")[:300]
        notify(f"Logging to {name} failed ({why}). No trial is lost, and the same command sends what is missing.")


def _opened(name: str, store: RunWriter) -> Logger | None:
    try:
        (folder := store.folder.logs / name).mkdir(parents=True, exist_ok=True)
        module = import_module(f"ablate.execution.loggers.to_{name}")
        logger: Logger = getattr(module, CLASSES[name])(folder, store.manifest)
    except Exception as error:
        _tell_failure(name, error)
        return None
    if logger.is_disabled:
        notify(f"Not logging to {name}: its own settings disable it.")
        return None
    notify(f"Logging to {name}: {logger.destination}")
    return logger


@contextmanager
def logging_to(names: Sequence[str], store: RunWriter) -> Iterator[None]:
    """The trials so far, and each record that is saved within the block."""
    with ExitStack() as feeds:
        for name in names:
            if logger := _opened(name, store):
                feed = feeds.enter_context(LoggerFeed(name, logger))
                store.listeners.append(feed.put)
                for record in store.snapshot().records:
                    feed.put(record)
        yield
