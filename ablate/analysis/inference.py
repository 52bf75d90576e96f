"""Welch's test for any weighted sum of means, Holm's correction, and the verdicts. See docs/statistics.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.special import stdtr, stdtrit

DEFAULT_MARGIN = 0.005
DEFAULT_ALPHA = 0.05
POWER = 0.8
ASSUMED_DEVIATION = 0.005  # for planning seeds when no arm has two
ROUNDING_ERROR = 1e-12
SEED_COUNTS = np.concatenate([np.arange(2, 100), np.geomspace(100, 1e6, 100).round()])


@dataclass(frozen=True)
class Sample:
    """The accuracies of one arm's complete seeds, and a count of the others."""

    values: tuple[float, ...]
    diverged: int = 0
    unfinished: int = 0  # failed, stopped or still running

    @property
    def n(self) -> int:
        return len(self.values)

    @cached_property
    def mean(self) -> float:
        return fmean(self.values) if self.values else math.nan

    @cached_property
    def std(self) -> float:
        return float(np.std(self.values, ddof=1)) if self.n > 1 else math.nan

    def interval(self, alpha: float) -> tuple[float, float]:
        """Student's interval for the mean."""
        if self.n < 2:
            return math.nan, math.nan
        half = float(stdtrit(self.n - 1, 1 - alpha / 2)) * self.std / math.sqrt(self.n)
        return self.mean - half, self.mean + half


Contrast = Sequence[tuple[float, Sample]]  # weights and arms: [(1, arm), (-1, baseline)] is a plain difference


@dataclass(frozen=True)
class Finding:
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_holm: float = math.nan
    p_equivalent: float = math.nan  # of the two one-sided tests; Holm-corrected once judged
    verdict: str = "inconclusive"
    seeds_needed: int | None = None
    note: str = ""


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values. A test that could not be made (NaN) still counts in the family."""
    adjusted, highest = list(p_values), 0.0
    made = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    for rank, (p, index) in enumerate(made):
        highest = adjusted[index] = max(highest, min(1.0, p * (len(p_values) - rank)))
    return adjusted


def _welch(contrast: Contrast, margin: float, alpha: float) -> Finding:
    difference = sum(weight * sample.mean for weight, sample in contrast)
    if (fewest := min(sample.n for _, sample in contrast)) < 2:
        return Finding(difference, note="one run cannot show the spread between seeds" if fewest else "no result")
    parts = [(weight * sample.std) ** 2 / sample.n for weight, sample in contrast]
    error = math.sqrt(sum(parts))
    if error < ROUNDING_ERROR:
        return Finding(difference, note="every seed gave the same accuracy, so there is no spread to test against")
    freedom = error**4 / sum(part**2 / (sample.n - 1) for part, (_, sample) in zip(parts, contrast, strict=True))
    half = float(stdtrit(freedom, 1 - alpha / 2)) * error
    return Finding(
        difference,
        difference - half,
        difference + half,
        p=2 * float(stdtr(freedom, -abs(difference) / error)),
        p_equivalent=float(stdtr(freedom, (abs(difference) - margin) / error)),
    )


def _seeds_needed(contrast: Contrast, difference: float, margin: float, alpha: float, assumed: float) -> int | None:
    """Seeds per arm at which a verdict has an 80% chance, if the gap and the deviations seen are the true ones."""
    parts = np.array([(weight * (sample.std if sample.n > 1 else assumed)) ** 2 for weight, sample in contrast])
    if parts.sum() < ROUNDING_ERROR**2:
        return None
    counts = SEED_COUNTS[min(sample.n for _, sample in contrast) < SEED_COUNTS]
    error = np.sqrt(parts.sum() / counts)
    freedom = (counts - 1) * parts.sum() ** 2 / (parts**2).sum()
    differs = stdtr(freedom, abs(difference) / error - stdtrit(freedom, 1 - alpha / 2))
    critical = stdtrit(freedom, 1 - alpha)
    within = sum(stdtr(freedom, (margin + side * difference) / error - critical) for side in (1, -1)) - 1
    enough = counts[np.maximum(differs, within) >= POWER]
    return int(enough[0]) if len(enough) else None


def _verdict(finding: Finding, contrast: Contrast, alpha: float) -> Finding:
    verdict, note = "inconclusive", finding.note
    if finding.p_equivalent < alpha:
        verdict, note = "equivalent", "a real gap, but inside the margin" if finding.p_holm < alpha else ""
    elif finding.p_holm < alpha:
        verdict = "better" if finding.difference > 0 else "worse"
    # Survivors flatter an arm, so the only verdict that can stand is one against the side that diverged.
    if against := {"worse" if weight > 0 else "better" for weight, sample in contrast if sample.diverged}:
        verdict = verdict if against == {verdict} else "inconclusive"
        note = "seeds diverged" + ("" if math.isnan(finding.difference) else ", and the gap is of the survivors alone")
    return replace(finding, verdict=verdict, note=note)


def judge(contrasts: Sequence[Contrast], margin: float, alpha: float) -> list[Finding]:
    """Test a family of contrasts, so that the chance of any false `better` or `worse` is at most about `alpha`."""
    tests = [_welch(contrast, margin, alpha) for contrast in contrasts]
    variances = [sample.std**2 for sample in {s for contrast in contrasts for _, s in contrast} if sample.n > 1]
    assumed = math.sqrt(fmean(variances)) if variances else ASSUMED_DEVIATION
    corrected = zip(holm([test.p for test in tests]), holm([test.p_equivalent for test in tests]), strict=True)
    findings = []
    for contrast, test, (p_holm, p_equivalent) in zip(contrasts, tests, corrected, strict=True):
        finding = _verdict(replace(test, p_holm=p_holm, p_equivalent=p_equivalent), contrast, alpha)
        if finding.verdict == "inconclusive" and all(sample.n and not sample.diverged for _, sample in contrast):
            seeds = _seeds_needed(contrast, finding.difference, margin, alpha / len(contrasts), assumed)
            guess = "" if variances else f" (seeds needed assume a deviation of {100 * assumed:g} points)"
            finding = replace(finding, seeds_needed=seeds, note=finding.note + guess)
        findings.append(finding)
    return findings
