"""Tune's trial for each task. It is thin: it loads no torch, hands the task on, and reports what it hears."""

from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray._raylet import setproctitle

from ablate.execution.events import Event


class ThinTrial(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._name, self._epoch = config["name"], config["epoch"]
        self._news = _news(*ray.get(config["route"]))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        # A reused actor keeps its first name in the dashboard, so the process says which trial it is on.
        setproctitle(f"ray::{self._name} epoch {self._epoch}")
        events, last = next(self._news), {}
        for epoch in (event.curve[-1] for event in events if event.kind == "epoch"):
            self._epoch, last = epoch.epoch + 1, {**epoch.model_dump(exclude={"scores"}), **epoch.scores}
            print(self._name, last, flush=True)  # to this trial's log in the Ray dashboard
        return {"events": events, **last}


def _news(setup: Any, dispatcher: Any, submission: Any) -> Iterator[list[Event]]:
    if not dispatcher:
        from ablate.execution.ray.data_parallel import train_in_parallel  # Ray Train is slow to import

        yield from train_in_parallel(setup, *ray.get(submission.work))
    while True:
        yield ray.get(dispatcher.follow.remote(submission))
