"""Drives the real coordinator, agenda and run folder with made-up training, so that no Ray is needed."""

import contextlib
from unittest import mock

from ablate.errors import RunFailed
from ablate.execution import runner
from ablate.execution.executor import Event
from ablate.execution.launch import open_storage
from ablate.execution.loop import Coordinator
from ablate.execution.progress import Display
from ablate.execution.resources import Machine
from ablate.execution.storage import weights_name
from ablate.store.folder import RunFolder
from ablate.store.records import Epoch
from ablate.study.study import load_study


def learning(record, final):
    """The events of a trial that climbs to the accuracy `final`."""
    epochs = record.train["epochs"]
    curve = [Epoch(epoch=n, loss=1, accuracy=final - 0.02 * (epochs - n), seconds=1) for n in range(1, epochs + 1)]
    yield from (Event("epoch", curve[:n]) for n in range(len(record.curve) + 1, epochs + 1))
    yield Event("complete", curve, test_accuracy=final - 0.01 if record.phase == "confirm" else None)


def by_size(attempt):
    return learning(attempt.record, 0.9 - 20 / attempt.record.flops**0.5)


@contextlib.contextmanager
def pretending(behaviour, machine=Machine(2)):  # noqa: B008 - frozen
    def launch(work, ledger, agenda):
        storage = open_storage(work, ledger)
        allotter = work.allotter([machine], agenda)
        coordinator = Coordinator(ledger, work.planner, agenda, allotter, storage, Display(agenda.total, 0))
        while attempt := coordinator.next_attempt():
            storage.write(weights_name(attempt.record), b"weights")
            if not coordinator.handle(attempt, Event("started")):
                assert any(coordinator.handle(attempt, event) for event in behaviour(attempt))
        return coordinator.out_of_time

    with mock.patch.object(runner, "launch", launch):
        yield


def pretend_run(content, out, behaviour=by_size, *, overrides=(), retry_failed=False, **options):
    with pretending(behaviour, **options):
        runner.run(load_study(content, overrides), RunFolder(out), lambda folder: None, None, retry_failed)
    return RunFolder(out).read()


def halting_after(trials, behaviour=by_size):
    """Like `behaviour`, but the driver dies one epoch into a later trial."""

    def halting(attempt):
        for event in behaviour(attempt):
            yield event
            if attempt.record.trial >= trials:
                raise RunFailed("halted")

    return halting
