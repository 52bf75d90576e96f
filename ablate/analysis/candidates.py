"""The models that a user chooses among: a search's trials or an ablation's arms, and their front by any cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import moocore

from ablate.analysis.arms import baseline_first, design, sample_of
from ablate.analysis.formatting import FLOPS_MEANING, counted, quantity
from ablate.analysis.trials import arm_trials, factor_value, in_phase, on_front
from ablate.store.folder import Snapshot
from ablate.store.records import Latency, TrialRecord


@dataclass(frozen=True)
class Candidate:
    name: str
    status: str
    accuracy: float  # an arm's is the mean over seeds; NaN if there is none
    trials: list[TrialRecord]  # one, or one per seed
    factors: dict[str, Any]
    interval: tuple[float, float] = (math.nan, math.nan)

    @property
    def record(self) -> TrialRecord:
        return self.trials[0]

    @property
    def id(self) -> int:
        return self.record.trial

    @property
    def block(self) -> str:
        return " + ".join(sorted({stage.block for stage in self.record.stages}))

    @property
    def shift(self) -> str:
        # A stage whose map fits in one window never shifts, and should not make the model look like a hybrid.
        return " + ".join(sorted({stage.shift for stage in self.record.stages} - {"none"})) or "none"


def candidates(snapshot: Snapshot) -> list[Candidate]:
    manifest = snapshot.manifest
    if manifest.kind == "search":
        return [
            Candidate(
                f"Trial {record.trial}",
                record.status,
                math.nan if record.accuracy is None else record.accuracy,
                [record],
                {key: factor_value(record, key) for key in manifest.factors},
            )
            for record in in_phase(snapshot)
        ]
    found = []
    for key, trials in arm_trials(snapshot).items():
        arms, sample = [arm for arm in baseline_first(manifest) if arm.key == key], sample_of(trials)
        status = "diverged" if sample.diverged else "complete" if sample.n else trials[0].status
        interval = sample.interval(design(manifest)["alpha"])
        name = " / ".join(arm.name for arm in arms)
        found.append(Candidate(name, status, sample.mean, trials, arms[0].factors, interval))
    return found


@dataclass(frozen=True)
class Cost:
    name: str
    title: str  # of an axis
    meaning: str
    of: Callable[[TrialRecord], float | None]  # None for a model that was not timed
    is_latency: bool = False

    def text(self, value: float | None) -> str:
        if value is None:
            return "not timed"
        return f"{float(f'{value:.3g}'):g} ms" if self.is_latency else quantity(value)


FLOPS = Cost("FLOPs", "FLOPs (multiply-accumulates per image)", FLOPS_MEANING, lambda record: record.flops)
PARAMS = Cost("Parameters", "Parameters", "Parameters are the model's learned numbers.", lambda record: record.params)


def _latency_cost(latency: Latency) -> Cost:
    conditions = f"batch {latency.batch_size} on {latency.device}, {counted(latency.threads, 'thread')}"
    return Cost(
        f"Latency, {conditions}",
        f"Median latency in ms, batch {latency.batch_size}",
        f"Latency is the median time for one {conditions}. Models that were not timed are left out.",
        lambda record: timing.median_ms if (timing := latency.timings.get(record.key)) else None,
        is_latency=True,
    )


def costs(snapshot: Snapshot) -> list[Cost]:
    """FLOPs, parameters, and each latency measurement on its own, the newest first."""
    return [FLOPS, PARAMS, *map(_latency_cost, reversed(snapshot.latencies))]


def front_by(cost: Cost, models: list[Candidate]) -> list[tuple[float, Candidate]]:
    """The complete models that no other beats, with their costs, the cheapest first."""
    priced = [(price, m) for m in models if m.status == "complete" and (price := cost.of(m.record)) is not None]
    kept = on_front([price for price, _ in priced], [model.accuracy for _, model in priced])
    return sorted((pair for pair, keep in zip(priced, kept, strict=True) if keep), key=lambda pair: pair[0])


def choices(cost: Cost, models: list[Candidate]) -> list[tuple[float, Candidate]]:
    """The front without its dearer twins: a model that only repeats a cheaper one's function is never the best."""
    cheapest: dict[str, tuple[float, Candidate]] = {}
    for price, model in front_by(cost, models):
        cheapest.setdefault(model.record.function_key, (price, model))
    return list(cheapest.values())


def front_progress(snapshot: Snapshot) -> list[tuple[float, float, int]]:
    """Each time the front grew: the training seconds spent, its hypervolume over today's, and the trial.

    The hypervolume is in log FLOPs and accuracy, from just past the dearest and the least accurate complete trials.
    """
    ended = sorted((r for r in in_phase(snapshot) if r.status != "running"), key=lambda r: r.finished or 0)
    points = {r.trial: (math.log(max(r.flops, 1)), -(r.accuracy or 0)) for r in ended if r.status == "complete"}
    if not points:
        return []
    corner = [max(values) + (0.1 * (max(values) - min(values)) or 1) for values in zip(*points.values(), strict=True)]
    front: list[tuple[float, float]] = []
    steps, spent = [], 0.0
    for record in ended:
        spent += record.seconds
        if (new := points.get(record.trial)) and not any(x <= new[0] and y <= new[1] for x, y in front):
            front = [*((x, y) for x, y in front if x < new[0] or y < new[1]), new]
            steps.append((spent, moocore.hypervolume(front, ref=corner), record.trial))
    return [(seconds, volume / steps[-1][1], trial) for seconds, volume, trial in steps]
