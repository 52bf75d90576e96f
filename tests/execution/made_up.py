"""Made-up training under the real loop, schedulers and run folder, with trials that overlap."""

import random
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

from ablate.errors import RunFailed
from ablate.execution import run
from ablate.execution.confirm import confirm_run
from ablate.execution.events import Event
from ablate.execution.executor import Executor
from ablate.execution.resources import Machine
from ablate.execution.storage import checkpoint_name, predictions_name, weights_name
from ablate.plan.loading import study_for_run
from ablate.registry import METRICS
from ablate.store.folder import RunFolder
from ablate.store.predictions import encode
from ablate.store.records import Epoch


def learning(record, final):
    """The events of a trial that climbs to the score `final`."""
    epochs = record.train["epochs"]
    curve = [
        Epoch(epoch=n, loss=1, scores=dict.fromkeys(METRICS, final - 0.02 * (epochs - n)), seconds=1)
        for n in range(1, epochs + 1)
    ]
    yield from (Event(record.trial, "epoch", curve[:n]) for n in range(len(record.curve) + 1, epochs + 1))
    yield Event(record.trial, "complete", curve, test_scores=curve[-1].scores if record.phase == "confirm" else {})


def by_size(record, resources):
    return learning(record, 0.9 - 20 / record.flops**0.5)


def ends(record, kind, message=""):
    return [Event(record.trial, kind, message=message)]


def halting_in(trial, behaviour=by_size):
    """Like `behaviour`, but the driver dies one epoch into this trial."""

    def halting(record, resources):
        for event in behaviour(record, resources):
            yield event
            if record.trial == trial:
                raise RunFailed("halted")

    return halting


class MadeUp(Executor):
    """`behaviour(record, resources)` gives a task's events. Tasks take turns, an event each."""

    def __init__(self, behaviour=by_size, at_once=3, machine=Machine(4)):  # noqa: B008 - frozen
        self.behaviour, self.at_once, self.machines, self.running = behaviour, at_once, [machine], {}

    @contextmanager
    def started(self, context, *rest):
        self.storage = context.storage
        yield

    def capacity(self, typical):
        return self.at_once

    def submit(self, task, resources):
        self.running[task.record.trial] = self.run(task, resources)

    def poll(self):
        trial = next(iter(self.running))
        self.running[trial] = events = self.running.pop(trial)
        return next(events)

    def release(self, trial):
        self.running.pop(trial).close()

    def predictions(self, record):
        return encode({})

    def run(self, task, resources):
        yield Event(task.record.trial, "started")
        self.storage.write(weights_name(task.record), b"weights")
        self.storage.write(predictions_name(task.record), self.predictions(task.record))
        checkpoint = checkpoint_name(task.record)  # it holds the number of epochs, and training goes on from there
        epochs = int(self.storage.read(checkpoint) or 0)
        self.storage.write(checkpoint, b"%d" % epochs)
        for event in self.behaviour(task.record.model_copy(update={"curve": task.record.curve[:epochs]}), resources):
            if event.kind == "epoch":
                self.storage.write(checkpoint, b"%d" % len(event.curve))
            yield event
            if len(event.curve or ()) == task.until < task.record.train["epochs"]:
                yield Event(event.trial, "paused", event.curve)
                return


def run_on(executor, content, out, *, overrides=(), retry_failed=False):
    study, folder = study_for_run(content, overrides, out)
    run.run_into(study, folder, executor, lambda folder: None, retry_failed)
    return folder.read()


def pretend_run(content, out, behaviour=by_size, *, overrides=(), retry_failed=False, **options):
    return run_on(MadeUp(behaviour, **options), content, out, overrides=overrides, retry_failed=retry_failed)


def confirm_on(executor, out, seeds, overrides=()):
    confirm_run(RunFolder(out), seeds, overrides, executor, lambda folder: None)
    return RunFolder(out).read()


def run_through_halts(content, out, behaviour, chance, seed):
    """The driver dies after an event with this chance, and is launched again until the study is done.

    Returns the run, the number of halts, and how often each epoch of each trial was trained.
    """

    def halting(record, resources):
        for event in behaviour(record, resources):
            yield event
            if event.kind == "epoch":
                trained[record.identity, len(event.curve)] += 1
            if rng.random() < chance:
                raise RunFailed("halted")

    rng, trained = random.Random(seed), Counter()
    for halts in count():
        with suppress(RunFailed):
            return pretend_run(content, out, halting), halts, trained
