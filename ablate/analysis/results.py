"""The results that a user chooses among: a search's trials, or an ablation's arms."""

import math
from dataclasses import dataclass
from typing import Any

from ablate.analysis.arms import arm_samples, baseline_first
from ablate.analysis.classes import FEW, beats_shuffling
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample, sample_of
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
    sample: Sample
    alpha: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.sample.interval(self.alpha)

    @property
    def record(self) -> TrialRecord:
        return self.trials[0]

    @property
    def id(self) -> int:
        return self.record.trial


def results_of(snapshot: Snapshot) -> list[Result]:
    manifest, alpha = snapshot.manifest, rules_of(snapshot.manifest).alpha
    if manifest.kind == "search":
        return [
            Result(
                f"Trial {record.trial}",
                record.status,
                record.scores.get(manifest.metric, math.nan),
                [record],
                {key: factor_value(record, key) for key in manifest.factors},
                sample_of(snapshot, [record]),
                alpha,
            )
            for record in in_study(snapshot)
        ]
    found, samples = [], arm_samples(snapshot)
    any_whole = any(sample.n and not (sample.unfinished or sample.diverged) for sample in samples.values())
    for key, trials in by_key(in_study(snapshot)).items():
        arms = [arm for arm in baseline_first(manifest) if arm.key == key]
        sample = samples[arms[0].name]
        # The mean of the seeds that survived would flatter an arm.
        lost = "diverged" if sample.diverged else "failed" if sample.failed else None
        lost = lost or ("running" if sample.unfinished and any_whole else None)
        status = lost or ("complete" if sample.n else trials[0].status)
        name = " / ".join(arm.name for arm in arms)
        found.append(Result(name, status, sample.mean, trials, arms[0].factors, sample, alpha))
    return found


def no_better_than_guessing(snapshot: Snapshot, result: Result, among: int) -> bool:
    """The best of many guesses can look good, so the test is stricter the more results it is `among`."""
    guess, sample = guessing_score(snapshot.manifest), result.sample
    if guess is None or not sample.n or sample.beats(guess, result.alpha / among):
        return False
    if (worst := min(sample.values)) <= guess:
        return True
    # One rare image can move the score by half, which leaves its interval too wide to tell.
    rarest = min(count for count in snapshot.manifest.data.val_counts if count)
    is_coarse = rarest < FEW and metric_of(snapshot.manifest).by_class
    return worst < 1 and not (is_coarse and beats_shuffling(snapshot, result.trials, result.alpha, among))
