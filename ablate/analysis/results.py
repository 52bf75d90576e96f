"""The results that a user chooses among: a search's trials, or an ablation's arms."""

import math
from dataclasses import dataclass
from typing import Any

from ablate.analysis.arms import arm_samples
from ablate.analysis.classes import FEW, beats_shuffling
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.references import baseline_first
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import Comparison
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample, sample_of
from ablate.analysis.trials import by_key, factor_value, in_study
from ablate.store.folder import Snapshot
from ablate.store.records import Scores, TrialRecord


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


@dataclass(frozen=True)
class Confirmation:
    """What `ablate confirm` found on fresh seeds. It is shown beside a model, and never chooses or orders one."""

    validation: Sample
    test: Sample
    other_tests: dict[str, Sample]  # `data.tests`, by name

    def drop(self, name: str, alpha: float) -> Comparison:
        """From the test split to another test set, paired on the weights and on the images that they share."""
        other = self.other_tests.get(name, Sample(()))
        if other.seeds != self.test.seeds:
            return Comparison()
        contrast = Contrast([(1, self.test), (-1, other)], sides=[0, 0])
        low, high = contrast.interval(alpha) if contrast.seeds > 1 else (math.nan, math.nan)
        return Comparison(contrast.difference, low, high)


def shown_scores(record: TrialRecord) -> Scores:
    """A paused trial has none of its own, so those of its last epoch stand in."""
    return record.curve[-1].scores if record.status == "paused" and record.curve else record.scores


def _trial_result(snapshot: Snapshot, record: TrialRecord, alpha: float) -> Result:
    score = shown_scores(record).get(snapshot.manifest.metric, math.nan)
    factors = {key: factor_value(record, key) for key in snapshot.manifest.factors}
    return Result(
        f"Trial {record.trial}", record.status, score, [record], factors, sample_of(snapshot, [record]), alpha
    )


def _arm_status(sample: Sample, first: TrialRecord, any_arm_is_whole: bool) -> str:
    """One lost seed keeps an arm off the front, since the mean of those that survived would flatter it."""
    if sample.diverged:
        return "diverged"
    if sample.failed:
        return "failed"
    if sample.unfinished and any_arm_is_whole:
        return "running"
    return "complete" if sample.n else first.status


def results_of(snapshot: Snapshot) -> list[Result]:
    manifest, alpha = snapshot.manifest, rules_of(snapshot.manifest).alpha
    if manifest.kind == "search":
        return [_trial_result(snapshot, record, alpha) for record in in_study(snapshot)]
    found, samples = [], arm_samples(snapshot)
    any_whole = any(sample.n and not (sample.unfinished or sample.diverged) for sample in samples.values())
    ordered = baseline_first(manifest)
    for key, trials in by_key(in_study(snapshot)).items():
        arms = [arm for arm in ordered if arm.key == key]
        name, sample = " / ".join(arm.name for arm in arms), samples[arms[0].name]
        status = _arm_status(sample, trials[0], any_whole)
        found.append(Result(name, status, sample.mean, trials, arms[0].factors, sample, alpha))
    return found


def model_ids(snapshot: Snapshot) -> dict[int, int]:
    """For each trial of the study itself, the id of its result: its own number, or that of its arm's first."""
    trials = in_study(snapshot)
    groups = by_key(trials).values() if snapshot.manifest.kind == "ablation" else ([record] for record in trials)
    return {part.trial: group[0].trial for group in groups for record in group for part in record.parts}


def confirmations(snapshot: Snapshot) -> dict[str, Confirmation]:
    """By the key of the trial or arm that was retrained."""
    found = {}
    for key, records in by_key(in_study(snapshot, "confirm")).items():
        manifest = snapshot.manifest.on(records[0].dataset)
        asked = manifest.confirm_seeds.get(key, ())
        validation, test = (sample_of(snapshot, records, asked=asked, split=split) for split in ("val", "test"))
        others = {name: sample_of(snapshot, records, "", asked, "test", name) for name in manifest.other_tests}
        found[key] = Confirmation(validation, test, others)
    return found


def no_better_than_guessing(snapshot: Snapshot, result: Result, among: int) -> bool:
    """The best of many guesses can look good, so the test is stricter the more results it is `among`."""
    manifest = snapshot.manifest.on(result.record.dataset)
    guess, sample = guessing_score(manifest), result.sample
    if guess is None or not sample.n or sample.beats(guess, result.alpha / among):
        return False
    if (worst := min(sample.values)) <= guess:
        return True
    # One rare image can move the score by half, which leaves its interval too wide to tell.
    rarest = min(count for count in manifest.data.val_counts if count)
    is_coarse = rarest < FEW and metric_of(manifest).by_class
    return worst < 1 and not (is_coarse and beats_shuffling(snapshot, result.trials, result.alpha, among))
