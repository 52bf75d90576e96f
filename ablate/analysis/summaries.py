"""One answer over all conditions: each named arm's mean difference, and its trends. See docs/statistics.md."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from ablate.analysis.conditions import Namer, level_of, lines_along, ordered_keys, variants
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import COST_ONLY, INCONCLUSIVE, NO_VERDICT, Comparison
from ablate.analysis.stats.samples import Sample
from ablate.store.records import Arm, Manifest

CHANGES_SIGN, NO_TREND = "changes sign", "no clear trend"
SIGNS = {"better": 1, "worse": -1}


@dataclass(frozen=True)
class Summary:
    """Of one named arm. A trend's difference is the change in the gap from the first level to the last."""

    mean: Comparison
    exceptions: str  # the conditions that are shown to go against the mean's verdict
    trends: dict[str, Comparison]  # by ordered key


@dataclass(frozen=True)
class Question:
    variant: str
    key: str | None  # of a trend; None for the mean


def _trend_weights(key: str, order: list[Any], arms: list[Arm]) -> dict[str, float]:
    """For the least-squares line over the levels' ranks, with a height of its own in each of the other conditions."""
    centred: dict[str, float] = {}
    for line in lines_along(key, arms):
        ranks = [order.index(level_of(arm, key)) for arm in line]
        centred |= {arm.name: rank - fmean(ranks) for arm, rank in zip(line, ranks, strict=True)}
    spread = sum(rank**2 for rank in centred.values())
    return {name: (len(order) - 1) * rank / spread for name, rank in centred.items() if spread}


def _questions(manifest: Manifest) -> Iterator[tuple[Question, dict[str, float]]]:
    """Each with the weight of every condition's gap, by its arm's name."""
    if not (manifest.study.get("ablation") or {}).get("summaries", True):
        return
    orders = ordered_keys(manifest)
    for variant, arms in variants(manifest).items():
        if all(arm.against == arm.name for arm in arms):  # an arm can also stand for the baseline in only some
            continue
        yield Question(variant, None), {arm.name: 1 / len(arms) for arm in arms}
        for key, order in orders.items():
            yield Question(variant, key), _trend_weights(key, order, arms)


def summary_contrasts(
    manifest: Manifest, pairs: Mapping[str, tuple[Arm, Arm]], samples: Mapping[str, Sample]
) -> dict[Question, Contrast]:
    """Without those that are zero by construction, or that repeat an earlier one.

    `pairs` has, by name, the two arms whose difference is an arm's gap. Any other arm's gap is zero.
    """
    contrasts, seen = {}, set()
    for question, weights in _questions(manifest):
        totals: dict[str, float] = defaultdict(float)
        firsts: dict[str, tuple[int, Arm]] = {}
        for name in (name for name in weights if name in pairs):
            for sign, arm in zip((1, -1), pairs[name], strict=True):
                trials = arm.name if arm.pending else arm.key  # conditions that a model ignores share its trials
                totals[trials] += sign * weights[name]
                firsts.setdefault(trials, (sign, arm))
        kept = {trials: weight for trials, weight in totals.items() if not np.isclose(weight, 0)}
        identity = frozenset((trials, round(weight, 9)) for trials, weight in kept.items())
        if kept and identity not in seen:
            seen.add(identity)
            terms = [(weight, samples[firsts[trials][1].name]) for trials, weight in kept.items()]
            contrasts[question] = Contrast(terms, sides=[firsts[trials][0] for trials in kept])
    return contrasts


def _exceptions(mean: Comparison, arms: list[Arm], gaps: Mapping[str, Comparison], namer: Namer) -> str:
    """A verdict on the mean must not hide a condition that is shown to go against it."""
    if mean.verdict not in (*SIGNS, "equivalent"):
        return ""
    against = {word: [a for a in arms if gaps[a.name].verdict == word] for word in SIGNS if word != mean.verdict}
    return "; ".join(
        f"yet {word} at {' and at '.join(namer.conditions(own)) or 'each'}" for word, own in against.items() if own
    )


def _trend(trend: Comparison, mean_sign: int | None, lines: Sequence[Sequence[Comparison]]) -> Comparison:
    """A line's far end is further from zero than its near end just if its slope has the sign of its mean."""
    if trend.verdict in (NO_VERDICT, COST_ONLY):
        return trend
    if any({gap.verdict for gap in line} >= SIGNS.keys() for line in lines):
        return replace(trend, verdict=CHANGES_SIGN, needs=None)
    if not (sign := SIGNS.get(trend.verdict)):
        return replace(trend, verdict=NO_TREND if trend.verdict == INCONCLUSIVE else "steady")
    if not mean_sign:
        return replace(trend, verdict="rises" if sign > 0 else "falls")
    return replace(trend, verdict="grows" if sign == mean_sign else "shrinks")


def summaries(manifest: Manifest, gaps: Mapping[Any, Comparison]) -> dict[str, Summary]:
    """By named arm, from the verdicts on arms, by name, and on questions.

    Each word rests on verdicts of that one family, so it is false only if one of those is.
    """
    found: dict[str, Summary] = {}
    named, namer = variants(manifest), Namer(manifest)
    for question, weights in _questions(manifest):
        comparison, arms = gaps.get(question, Comparison(verdict=COST_ONLY)), named[question.variant]
        if question.key is None:
            found[question.variant] = Summary(comparison, _exceptions(comparison, arms, gaps, namer), {})
            continue
        summary = found[question.variant]
        mean_sign = SIGNS.get(summary.mean.verdict) if len(weights) == len(arms) else None  # or it is of other gaps
        lines = [[gaps[arm.name] for arm in line] for line in lines_along(question.key, arms)]
        summary.trends[question.key] = _trend(comparison, mean_sign, lines)
    return found
