"""A fresh Ray Tuner that is stepped from outside. Ray's own folder is disposable.

`Tuner.fit` returns only at the end, so it runs in a thread that takes turns with the caller: it waits inside a hook
until the next `step`. The two never run at once, and Tune has the next task before it lets an actor go.
"""

import queue
import threading
import uuid
from collections import deque
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from ablate.execution.events import Event
from ablate.execution.ray.trainable import ThinTrial
from ablate.execution.storage import CheckpointStorage


class _Halt(Exception):
    """Ends Tune's loop so that it releases its actors, and spends no time on a summary of its own."""


THIN = tune.PlacementGroupFactory([{"memory": 1_000_000}])  # a trial must ask for something


class _KeepingActors(TuneController):
    """Tune takes actors to hold scarce resources. So it ends one that is idle for a moment, and one that is still
    starting when another comes free. With short tasks it would for ever be starting them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._actor_cache.increase_max(THIN, by=1_000_000)

    def step(self) -> None:
        super().step()
        # Tune keeps all its trials, and scans them several times a step. The records remember those that have ended.
        for trial in self._stopped_trials | self._failed_trials:
            self._trials.remove(trial)
            for held in (self._stopped_trials, self._failed_trials, self._live_trials, self._trials_to_cache):
                held.discard(trial)

    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        is_starting = trial in self._trial_to_actor and trial not in self._resetting_trials
        return not is_starting and super()._maybe_reuse_cached_actor(trial)


class SteppedTuner:
    def __init__(self, storage: CheckpointStorage, reuse_actors: bool) -> None:
        self.waiting: deque[dict[str, Any]] = deque()  # configs that Tune has not yet asked for
        self.ids: dict[int, str] = {}  # Tune's, by the number of our trial, until that is released
        self.live: set[str] = set()  # those ids
        self.halted = False
        self._heard: queue.SimpleQueue[Event | BaseException | None] = queue.SimpleQueue()
        self._turn = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._fit, args=(storage, reuse_actors), daemon=True)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its hooks for a restore that is never used

    def submit(self, config: dict[str, Any]) -> None:
        self.waiting.append(config)

    def release(self, trial: int) -> None:
        self.live.discard(self.ids.pop(trial))

    def step(self) -> Event | None:
        """Let Tune run until it has an event, or nothing to say."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._turn.release()
        if isinstance(heard := self._heard.get(), BaseException):
            raise heard
        return heard

    def close(self) -> None:
        self.halted = True
        self._turn.release()
        if self._thread.is_alive():
            self._thread.join()

    def hand_over(self, heard: Event | None) -> None:
        if not self.halted:
            self._heard.put(heard)
            self._turn.acquire()

    def _hear(self, trial_id: str, result: Any) -> bool:
        """Hand over a result's events, and say whether Tune is to stop the trial."""
        for event in result.pop("events", ()):
            if trial_id in self.live:
                self.hand_over(event)
        return trial_id not in self.live

    def _fit(self, storage: CheckpointStorage, reuse_actors: bool) -> None:
        try:
            tuner = tune.Tuner(
                tune.with_resources(ThinTrial, THIN),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(self),
                    num_samples=-1,
                    reuse_actors=reuse_actors,
                    trial_name_creator=lambda trial: trial.config["name"],
                    trial_dirname_creator=lambda trial: f"{trial.config['name'][:80]}-{trial.trial_id}",
                ),
                run_config=tune.RunConfig(
                    name=f"launch-{uuid.uuid4().hex[:8]}",
                    storage_path=f"{storage.root}/ray",
                    storage_filesystem=storage.filesystem,
                    stop=self._hear,
                    callbacks=[_StepCallback(self)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                ),
            )
            with (
                mock.patch("ray.tune.tune.TuneController", _KeepingActors),
                # Its own callbacks write logs that nobody reads, and hold on to every trial.
                mock.patch("ray.tune.tune._create_default_callbacks", lambda callbacks, **_: callbacks),
                # For its usage report, it would spend seconds importing W&B and MLflow.
                mock.patch("ray.air._internal.usage.tag_callbacks"),
            ):
                tuner.fit()
            raise RuntimeError("Ray Tune ended before its trials did")
        except BaseException as error:  # nobody listens after `close`
            self._heard.put(error)


class _Searcher(tune.search.Searcher):
    def __init__(self, tuner: SteppedTuner) -> None:
        super().__init__()
        self.tuner = tuner

    def suggest(self, trial_id: str) -> Any:
        if self.tuner.halted or not self.tuner.waiting:
            return self.FINISHED if self.tuner.halted else None
        config = self.tuner.waiting.popleft()
        self.tuner.ids[config["trial"]] = trial_id
        self.tuner.live.add(trial_id)
        return config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class _StepCallback(tune.Callback):
    def __init__(self, tuner: SteppedTuner) -> None:
        self.tuner = tuner

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if trial.trial_id in self.tuner.live:
            self.tuner.hand_over(Event(trial.config["trial"], "lost", message="its Tune trial's process or node died"))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self.tuner.hand_over(None)
        if self.tuner.halted:
            raise _Halt
