"""Verdicts on a family of contrasts, by Holm's correction, and which need more seeds. See docs/statistics.md."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import harmonic_mean

from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import (
    INCONCLUSIVE,
    NO_VERDICT,
    SEEDS_AND_IMAGES,
    Comparison,
    is_last_look,
    welch_test,
)
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.samples import Sample
from ablate.formatting import counted

WORTH_TRYING = 0.1  # the chance of a verdict below which `seeds: auto` gives up


def holm(p_values: Sequence[float], family: int = 0) -> list[float]:
    """Holm's adjusted p-values. A test that could not be made (NaN) still counts, as do all of a larger `family`."""
    adjusted, highest, family = list(p_values), 0.0, max(family, len(p_values))
    made = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    for rank, (p, index) in enumerate(made):
        highest = adjusted[index] = max(highest, min(1.0, p * (family - rank)))
    return adjusted


def trouble(sample: Sample) -> str:
    """What became of the seeds that are not complete, as in `diverged on 2 of 5 seeds`."""
    if not sample.total:
        return "has no trial yet"
    counts = {"diverged on": sample.diverged, "failed on": sample.failed, "has yet to finish": sample.waiting}
    parts = " and ".join(f"{words} {count}" for words, count in counts.items() if count)
    return f"{parts} of {counted(sample.total, 'seed')}" if parts else ""


def _against_the_diverged(contrast: Contrast) -> set[str]:
    """Survivors flatter an arm, so the only verdict that can stand is one against the side that diverged."""
    return {"worse" if weight > 0 else "better" for weight, sample in contrast.terms if sample.diverged}


def _verdict(comparison: Comparison, contrast: Contrast, alpha: float) -> Comparison:
    verdict, note = comparison.verdict, comparison.note
    if comparison.p_equivalent < alpha:
        verdict, note = "equivalent", "a real gap, but inside the margin" if comparison.p_holm < alpha else ""
    elif comparison.p_holm < alpha:
        verdict = "better" if comparison.difference > 0 else "worse"
    against = _against_the_diverged(contrast)
    if against and against != {verdict} and verdict != NO_VERDICT:
        verdict = INCONCLUSIVE
    if troubles := [f"{sample.name} {words}".strip() for sample in contrast.samples if (words := trouble(sample))]:
        survivors = against and not math.isnan(comparison.difference)
        note = "; ".join(troubles) + (", so the gap is of the survivors alone" if survivors else "")
    return replace(comparison, verdict=verdict, note=note)


def is_undecided(contrast: Contrast, comparison: Comparison) -> bool:
    """Inconclusive for want of evidence, and not because of a fault."""
    leaning = "better" if comparison.difference > 0 else "worse"
    return comparison.verdict == INCONCLUSIVE and _against_the_diverged(contrast) <= {leaning}


def strictest_level(comparisons: Sequence[Comparison], rules: Rules) -> float:
    """The level that one more verdict would have to meet, at the last look."""
    unsettled = max(rules.family, len(comparisons)) - sum(c.p_holm < rules.alpha for c in comparisons)
    return rules.alpha * rules.share(last=True) / max(unsettled, 1)


def _usual_freedom(contrasts: Sequence[Contrast], tests: Sequence[Comparison]) -> list[float]:
    """For each contrast, the harmonic mean of the degrees of freedom of those with as many seeds.

    Where a few seeds agree by chance, Welch's test takes its degrees of freedom from the images, and its p-value is far
    too small. Among many contrasts that is bound to happen, but the others show how much seeds really differ.
    """
    kinds = [c.seeds if test.covers == SEEDS_AND_IMAGES else None for c, test in zip(contrasts, tests, strict=True)]
    freedoms = defaultdict(list)
    for contrast, seeds in zip(contrasts, kinds, strict=True):
        if seeds:
            freedoms[seeds].append(contrast.variance()[1])
    usual = {seeds: harmonic_mean(each) for seeds, each in freedoms.items()}
    return [usual[seeds] if seeds else math.inf for seeds in kinds]


def verdicts(contrasts: Sequence[Contrast], rules: Rules) -> list[Comparison]:
    """The chance of any false `better` or `worse` is at most about `alpha`, over all of a study's looks."""
    tests = [welch_test(contrast, rules) for contrast in contrasts]
    limits = _usual_freedom(contrasts, tests)
    cautious = [welch_test(contrast, rules, limit) for contrast, limit in zip(contrasts, limits, strict=True)]
    of_gaps, of_equivalence = [test.p for test in cautious], [test.p_equivalent for test in cautious]
    corrected = zip(holm(of_gaps, rules.family), holm(of_equivalence, rules.family), strict=True)
    return [
        _verdict(replace(test, p_holm=p_holm, p_equivalent=p_equivalent), contrast, rules.alpha)
        for contrast, test, (p_holm, p_equivalent) in zip(contrasts, tests, corrected, strict=True)
    ]


def _may_be_settled(contrast: Contrast, comparison: Comparison, rules: Rules, level: float) -> bool:
    if not is_undecided(contrast, comparison) or is_last_look(contrast, rules):
        return False
    if contrast.seeds < 2:
        return True
    return not math.isnan(comparison.p) and contrast.prospect(rules.max_seeds or 0, rules.margin, level) >= WORTH_TRYING


def more_seeds(asked: Mapping[str, int], families: Iterable[Sequence[Contrast]], rules: Rules) -> dict[str, int]:
    """With `seeds: auto`, once all that was `asked` is in: the arms to take to the next look, and its seeds."""
    if not (look := next((seeds for seeds in rules.looks if seeds > max(asked.values())), 0)):
        return {}
    names = set()
    for contrasts in families:
        comparisons = verdicts(contrasts, rules)
        level = strictest_level(comparisons, rules)
        for contrast, comparison in zip(contrasts, comparisons, strict=True):
            if _may_be_settled(contrast, comparison, rules, level):
                names |= {sample.name for sample in contrast.samples}
    return dict.fromkeys(names, look)
