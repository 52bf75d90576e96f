"""The thin join between the coordinator and a fresh Ray Tuner. Ray's own folder is disposable."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial

from ablate.errors import Interrupted
from ablate.execution.executor import Context, Event, Job
from ablate.execution.loop import Attempt, Coordinator
from ablate.execution.ray.cluster import live_machines
from ablate.execution.resources import slots

RECOUNT_SECONDS = 5


def train_trial(config: dict[str, Any]) -> None:
    from ablate.execution.worker import trial  # the driver has no use for timm

    trial(config)


@dataclass
class _Flight:
    attempt: Attempt
    trial: Trial | None = None
    silent_seconds: float | None = None  # None until the worker first speaks
    timed_out: bool = False


class _Halt(Exception):
    """Ends Tune's loop so that it releases its actors, and spends no time on a summary of its own."""


class _Bridge:
    def __init__(self, coordinator: Coordinator, context: Context, on_tick: Callable[[], None]) -> None:
        self.coordinator, self.context, self.on_tick = coordinator, ray.put(context), on_tick
        self.resources = coordinator.planner.study.spec.resources
        self.flights: dict[str, _Flight] = {}
        self.halted_by: BaseException | None = None
        self.finished = False
        self._weights: dict[str, Any] = {}
        self._ticked = time.monotonic()
        self._room, self._counted = 0, -float("inf")

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for a restore that is never used

    def _capacity(self) -> int:
        if time.monotonic() - self._counted > RECOUNT_SECONDS:  # nodes come and go
            base = self.coordinator.allotter.base
            # One trial more waits in line: the next free actor goes straight to it, and an autoscaler sees demand.
            room = max(slots(base, list(live_machines().values())) + (base.processes == 1), 1)
            self._room, self._counted = min(room, self.resources.max_concurrent or room), time.monotonic()
        return self._room

    def suggest(self, trial_id: str) -> Any:
        if self.halted_by or len(self.flights) >= self._capacity():
            return None
        if not (attempt := self.coordinator.next_attempt()):
            self.finished = not self.flights
            return None
        record, allotment = attempt.record, attempt.allotment
        if (weights := record.model["weights"]) and weights not in self._weights:
            self._weights[weights] = ray.put(self.coordinator.planner.load_weights(weights)[0])
        job = ray.put(Job(record, attempt.architecture, allotment, self._weights.get(weights)))
        self.flights[trial_id] = _Flight(attempt)
        # Ray Train reserves the processes of a data-parallel trial itself.
        bundle = {"CPU": allotment.cpus, "GPU": allotment.gpus} if allotment.processes == 1 else {"memory": 1_000_000}
        return {"name": record.name, "bundle": bundle, "context": self.context, "job": job}

    def result(self, trial_id: str, event: Event) -> bool:
        if not (flight := self.flights.get(trial_id)) or self.halted_by:
            return False
        flight.silent_seconds = 0.0
        if over := self.coordinator.handle(flight.attempt, event):
            del self.flights[trial_id]
        return over

    def died(self, trial: Trial) -> None:
        if not (flight := self.flights.pop(trial.trial_id, None)) or self.halted_by:
            return
        # `get_pickled_error` looks in the storage, which Tune has not yet copied this file to.
        error = ray.cloudpickle.loads(Path(file).read_bytes()) if (file := trial.pickled_error_file) else None
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            self.coordinator.handle(flight.attempt, Event("out_of_memory", message="the node ran out of memory"))
        elif flight.timed_out:
            self.coordinator.crashed(flight.attempt, f"timed out: no step for {self.resources.hang_timeout:g} s")
        elif isinstance(error, ray.exceptions.RayTaskError):
            self.coordinator.crashed(flight.attempt, str(error).strip().splitlines()[-1])
        else:
            self.coordinator.crashed(flight.attempt, "its worker process or node died")

    def tick(self) -> None:
        # Time in which the driver was busy, and so not listening, does not count against a worker.
        now = time.monotonic()
        waited, self._ticked = min(now - self._ticked, 1.0), now
        for flight in self.flights.values():
            if flight.silent_seconds is None:
                continue
            flight.silent_seconds += waited
            if flight.silent_seconds > self.resources.hang_timeout and not flight.timed_out:
                flight.timed_out = True
                _kill(flight.trial)
        self.on_tick()

    def guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Tune would take an error in one of its hooks for the trial's own."""
        try:
            return method(*arguments)
        except Exception as error:
            self.halted_by = self.halted_by or error
            return None


def _kill(trial: Trial | None) -> None:
    if trial and (actor := trial.temporary_state.ray_actor):
        ray.kill(actor)


class _Searcher(tune.search.Searcher):
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self.bridge = bridge

    def suggest(self, trial_id: str) -> Any:
        suggestion = self.bridge.guarded(self.bridge.suggest, trial_id)
        return self.FINISHED if self.bridge.halted_by or self.bridge.finished else suggestion

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class _Stopper(tune.Stopper):
    def __init__(self, bridge: _Bridge) -> None:
        self.bridge = bridge

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(self.bridge.guarded(self.bridge.result, trial_id, result.pop("event", None)))

    def stop_all(self) -> bool:
        return False


class _Watcher(tune.Callback):
    def __init__(self, bridge: _Bridge) -> None:
        self.bridge = bridge

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.bridge.flights[trial.trial_id].trial = trial

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.bridge.guarded(self.bridge.died, trial)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self.bridge.guarded(self.bridge.tick)
        if self.bridge.halted_by or self.bridge.finished:
            raise _Halt


@contextmanager
def _signals_deferred(bridge: _Bridge) -> Iterator[None]:
    """Let the first signal take effect between two of Tune's steps, and the second at once."""

    def defer(number: int, frame: object) -> None:
        if isinstance(bridge.halted_by, Interrupted | KeyboardInterrupt):
            raise bridge.halted_by
        bridge.halted_by = KeyboardInterrupt() if before[number] is signal.default_int_handler else Interrupted(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before: dict[int, Any] = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_trials(coordinator: Coordinator, context: Context, on_tick: Callable[[], None]) -> None:
    bridge = _Bridge(coordinator, context, on_tick)
    tuner = tune.Tuner(
        tune.with_resources(train_trial, lambda config: tune.PlacementGroupFactory([config["bundle"]])),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(bridge),
            num_samples=-1,
            reuse_actors=coordinator.allotter.base.processes == 1,
            trial_name_creator=lambda trial: trial.config["name"],
            trial_dirname_creator=lambda trial: f"{trial.config['name'][:80]}-{trial.trial_id}",
        ),
        run_config=tune.RunConfig(
            name=f"launch-{len(coordinator.ledger.manifest.launches)}",
            storage_path=f"{context.storage.root}/ray",
            storage_filesystem=context.storage.filesystem,
            stop=_Stopper(bridge),
            callbacks=[_Watcher(bridge)],
            verbose=0,
        ),
    )
    with _signals_deferred(bridge), suppress(_Halt):
        tuner.fit()
    if bridge.halted_by:
        raise bridge.halted_by
