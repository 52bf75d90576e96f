"""The results that a user chooses among: a search's trials, or an ablation's arms."""

import math
from dataclasses import dataclass
from typing import Any

from ablate.analysis.arms import baseline_first, design, sample_of
from ablate.analysis.trials import by_key, factor_value, in_study
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    score: float  # an arm's is the mean over seeds; NaN if there is none
    trials: list[TrialRecord]  # one, or one per seed
    factors: dict[str, Any]
    interval: tuple[float, float] = (math.nan, math.nan)

    @property
    def record(self) -> TrialRecord:
        return self.trials[0]

    @property
    def id(self) -> int:
        return self.record.trial


def results_of(snapshot: Snapshot) -> list[Result]:
    manifest = snapshot.manifest
    if manifest.kind == "search":
        return [
            Result(
                f"Trial {record.trial}",
                record.status,
                record.scores.get(manifest.metric, math.nan),
                [record],
                {key: factor_value(record, key) for key in manifest.factors},
            )
            for record in in_study(snapshot)
        ]
    found = []
    for key, trials in by_key(in_study(snapshot)).items():
        arms, sample = [arm for arm in baseline_first(manifest) if arm.key == key], sample_of(trials, manifest.metric)
        # The mean of the seeds that survived would flatter an arm that diverged.
        status = "diverged" if sample.diverged else "complete" if sample.n else trials[0].status
        interval = sample.interval(design(manifest)["alpha"])
        name = " / ".join(arm.name for arm in arms)
        found.append(Result(name, status, sample.mean, trials, arms[0].factors, interval))
    return found
