"""Arms on one split: how often intervals miss on a run's predictions, and verdicts are false in simulation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from ablate.analysis.metrics import FACTS
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.images import ImageEffects, largest_weight
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import more_seeds, verdicts
from ablate.analysis.trials import arm_trials
from ablate.registry import METRICS
from ablate.store.folder import RunFolder
from ablate.store.predictions import Predictions, RecordedPredictions

DECISIVE = ("better", "worse")


def sample(
    values: Sequence[np.ndarray], name: str = "", heaviest: float = 0.0, groups: np.ndarray | None = None
) -> Sample:
    """From each seed's values per image."""
    images = ImageEffects.of(values, groups, heaviest)
    return Sample(tuple(float(each.mean()) for each in values), name=name, find_images=lambda: images)


def against_the_first(samples: Sequence[Sample]) -> list[Contrast]:
    return [Contrast([(1, other), (-1, samples[0])]) for other in samples[1:]]


def misses(
    labels: np.ndarray, arms: list[np.ndarray], metric: str, images: int, seeds: int, skew: float, draws: int
) -> np.ndarray:
    """The shares of intervals that miss: for a gap, for one arm, and for a gap by its seeds alone.

    Each arm is [seeds, images] of predicted classes. All of them are the population that studies are drawn from.
    """

    def values(predicted: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        return METRICS[metric](labels[rows], Predictions(predicted[rows], np.zeros(0), np.zeros(0)))

    truths = np.array([np.mean([values(run, slice(None)).mean() for run in arm]) for arm in arms])
    rng, missed = np.random.default_rng(0), []
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    shares = np.geomspace(1, 1 / skew, len(members))
    for _ in range(draws):
        counts = np.maximum(np.rint(images * rng.permutation(shares) / shares.sum()), 1).astype(int)
        rows = np.concatenate([rng.choice(own, count) for own, count in zip(members, counts, strict=True)])
        heaviest = largest_weight(metric, labels[rows])
        drawn = [
            sample([values(arm[at], rows) for at in rng.integers(len(arm), size=seeds)], "", heaviest) for arm in arms
        ]
        alone = [replace(each, find_images=lambda: None) for each in drawn]
        of_arms = _missed([each.interval(0.05) for each in drawn], truths)
        missed.append([_missed_gaps(drawn, truths), of_arms, _missed_gaps(alone, truths)])
    return np.mean(missed, axis=0)


def _missed_gaps(samples: Sequence[Sample], truths: np.ndarray) -> float:
    comparisons = verdicts(against_the_first(samples), Rules())
    return _missed([(comparison.low, comparison.high) for comparison in comparisons], truths[1:] - truths[0])


def _missed(intervals: list[tuple[float, float]], truths: np.ndarray) -> float:
    low, high = np.array(intervals).T
    return float(np.mean((truths < low) | (truths > high)))


def coverage(run: Path, draws: int) -> Iterator[str]:
    folder = RunFolder(run)
    snapshot, files = folder.read(), folder.predictions
    labels = files.labels(fingerprint := snapshot.manifest.data.fingerprint).labels
    arms = [
        np.array([files.of(RecordedPredictions.of(record, "val", fingerprint)).predicted for record in trials])
        for trials in arm_trials(snapshot).values()
    ]
    yield "| Metric, classes | Images | Seeds | A gap | One arm | A gap, by seeds alone |\n|---|" + "---:|" * 5
    cases = ("accuracy", 1), ("balanced_accuracy", 1), ("balanced_accuracy", 50)
    for (metric, skew), images, seeds in product(cases, (200, 2000), (3, 5, 10)):
        cells = " | ".join(f"{share:.1%}" for share in misses(labels, arms, metric, images, seeds, skew, draws))
        yield f"| {FACTS[metric].title}, {'even' if skew == 1 else f'{skew} to 1'} | {images:,} | {seeds} | {cells} |"


class World:
    """Images differ in difficulty, each arm has its own strengths among them, and each run its own luck.

    With `groups`, of very uneven sizes, the images of a group share half of the variance of the first two.
    """

    def __init__(
        self, seed: int, gaps: Sequence[float], images: int, quirks: float, deviation: float, groups: int = 0
    ) -> None:
        self.rng, self.deviation = np.random.default_rng(seed), deviation
        self.scores = 0.8 + np.array([0, *gaps])
        self.spread = np.sqrt(1 + quirks**2 + 0.3**2)
        self.hardness, self.groups = self._hardness(images, quirks), None
        if groups:
            sizes = self.rng.lognormal(size=groups)
            self.groups = self.rng.choice(groups, images, p=sizes / sizes.sum())
            self.hardness = (self.hardness + self._hardness(groups, quirks)[:, self.groups]) / np.sqrt(2)
        self.run = cache(self._run)

    def _hardness(self, count: int, quirks: float) -> np.ndarray:
        return self.rng.normal(size=count) + quirks * self.rng.normal(size=(len(self.scores), count))

    def _run(self, arm: int, seed: int) -> np.ndarray:
        skill = self.spread * ndtri(self.scores[arm] + self.deviation * self.rng.normal())
        return (self.hardness[arm] + 0.3 * self.rng.normal(size=self.hardness.shape[1]) < skill).astype(float)

    def study(self, seeds: int | None, max_seeds: int = 20) -> tuple[list[str], int]:
        """The verdicts and the trials that they took. Without `seeds` it goes as `seeds: auto` does."""
        rules = Rules(max_seeds=None if seeds else max_seeds)
        counts = dict.fromkeys(map(str, range(len(self.scores))), seeds or rules.looks[0])
        while True:
            runs = {arm: [self.run(int(arm), seed) for seed in range(count)] for arm, count in counts.items()}
            contrasts = against_the_first([sample(values, arm, groups=self.groups) for arm, values in runs.items()])
            if not (more := more_seeds(counts, [contrasts], rules)):
                break
            counts |= more
        return [comparison.verdict for comparison in verdicts(contrasts, rules)], sum(counts.values())


CASES = {  # other arms, and the rest of a World's arguments
    "200 images": (3, 200, 0.3, 0.004),
    "2,000 images": (3, 2000, 0.3, 0.004),
    "Noisy seeds, two arms": (1, 2000, 0.1, 0.02),
    "Noisy seeds, 13 arms": (12, 2000, 0.1, 0.02),
    "20 uneven groups, two arms": (1, 1000, 0.3, 0.004, 20),
}


def false_verdicts(seeds: int | None, case: str, studies: int) -> float:
    worlds = (World(seed, [0] * CASES[case][0], *CASES[case][1:]) for seed in range(studies))
    return float(np.mean([any(verdict in DECISIVE for verdict in world.study(seeds)[0]) for world in worlds]))


MIXES = {  # true gaps to the baseline, and validation images
    "4 clear, 3 close": ((-0.07, -0.04, 0.05, -0.03, 0.012, -0.008, 0.0), 4000),
    "2 clear, 2 close": ((-0.06, 0.04, 0.01, -0.006), 2000),
}
FIXED = (3, 5, 8, 10, 12, 14, 17, 20)


def saving(gaps: Sequence[float], images: int, studies: int) -> tuple[float, float, float]:
    """The share of arms that `auto` gets right, its mean trials, and those of a fixed design that gets as many."""
    rights = [DECISIVE[gap < 0] if gap else "equivalent" for gap in gaps]
    outcomes = []
    for world in (World(seed, gaps, images, 0.1, 0.006) for seed in range(studies)):
        designs = map(world.study, (None, *FIXED))
        outcomes.append([(np.mean(np.array(found) == rights), trials) for found, trials in designs])
    (right, trials), *fixed = np.mean(outcomes, axis=0)
    powers, costs = np.transpose(fixed)
    enough = next((at for at, power in enumerate(powers) if power >= right), len(powers) - 1)
    around = slice(max(enough - 1, 0), enough + 1)
    return right, trials, float(np.interp(right, powers[around], costs[around]))


def simulate(studies: int) -> Iterator[str]:
    yield f"| Seeds | {' | '.join(CASES)} |"
    for seeds in (2, 3, 5, 10, 20, None):
        rates = (false_verdicts(seeds, case, studies) for case in CASES)
        yield f"| {seeds or 'auto'} | {' | '.join(f'{rate:.1%}' for rate in rates)} |"
    yield "\n| Arms | Right verdicts | Trials with auto | With fixed seeds, as many right | Saving |"
    for name, (gaps, images) in MIXES.items():
        right, trials, fixed = saving(gaps, images, studies // 4)
        yield f"| {name} | {right:.0%} | {trials:.0f} | {fixed:.0f} | {1 - trials / fixed:.0%} |"
