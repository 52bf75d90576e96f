"""Testing a family of contrasts: intervals, Holm's correction, verdicts and advice. See docs/statistics.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from scipy.special import stdtr, stdtrit

from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.looks import LOOKS, Rules
from ablate.analysis.stats.samples import Sample

INCONCLUSIVE, NO_VERDICT = "inconclusive", "no verdict"
MORE_SEEDS, MORE_IMAGES, NEITHER = "more seeds", "more validation images", "neither within reason"
SEEDS_ALONE, SEEDS_AND_IMAGES = "seeds", "seeds and images"

POWER = 0.8
WORTH_TRYING = 0.1  # the chance of a verdict below which `seeds: auto` gives up
NEARLY_ALL = 0.8  # of the precision that `max_seeds` would give, from which a look is a comparison's last
REASONABLE_SEEDS, REASONABLE_IMAGES = 30, 50_000
SEEDS_WITH_MORE_IMAGES = 10  # the most that advice to get images also asks for
FEW_UNITS = 30  # images or groups: fewer say too little of a gap to call it out of reach
ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Finding:
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_holm: float = math.nan
    p_equivalent: float = math.nan  # of the two one-sided tests; Holm-corrected once judged
    verdict: str = INCONCLUSIVE
    seeds_needed: int | None = None
    note: str = ""
    covers: str | None = None  # what the interval counts the luck of
    needs: str | None = None  # what would settle it
    images_needed: int | None = None
    groups_needed: int | None = None  # that those images must come from, where they are grouped
    level: float = math.nan  # of the interval
    unplanned_looks: int = 0  # taken before the number of seeds was changed by hand


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values. A test that could not be made (NaN) still counts in the family."""
    adjusted, highest = list(p_values), 0.0
    made = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    for rank, (p, index) in enumerate(made):
        highest = adjusted[index] = max(highest, min(1.0, p * (len(p_values) - rank)))
    return adjusted


def trouble(sample: Sample) -> str:
    """What became of the seeds that are not complete, as in `diverged on 2 of 5 seeds`."""
    total, waiting = sample.n + sample.diverged + sample.unfinished, sample.unfinished - sample.failed
    counts = {"diverged on": sample.diverged, "failed on": sample.failed, "has yet to finish": waiting}
    parts = " and ".join(f"{words} {count}" for words, count in counts.items() if count)
    return f"{parts} of {total} seed{'s' * (total > 1)}" if parts else "" if total else "has no trial yet"


def _is_last_look(contrast: Contrast, rules: Rules) -> bool:
    """It rests on the spreads and not on the gap, so it is no way of choosing a lucky moment."""
    if not rules.max_seeds or min(sample.n + sample.diverged for sample in contrast.samples) >= rules.max_seeds:
        return True
    return contrast.seeds >= LOOKS[1] and contrast.projected(rules.max_seeds)[0] >= NEARLY_ALL * contrast.variance()[0]


def _share(contrast: Contrast, rules: Rules) -> tuple[float, int]:
    """Of alpha, and the looks that were no part of this one's plan, with which it is divided evenly.

    Seeds that were looked at before keep the plan of that time, so no edit of the study alone can turn a verdict.
    """
    now, looks = tuple(sample.n + sample.diverged for sample in contrast.samples), contrast.earlier_looks
    rules = replace(rules, max_seeds=looks.get(now, rules.max_seeds))
    before = takewhile(lambda seeds: seeds != now, looks)
    unplanned = sum(not rules.max_seeds or looks[seeds] != rules.max_seeds for seeds in before)
    return rules.share(_is_last_look(contrast, rules)) / (1 + unplanned), unplanned


def _test(contrast: Contrast, rules: Rules) -> Finding:
    difference, margin, alpha = contrast.difference, rules.margin, rules.alpha
    if any(sample.unfinished or not sample.n for sample in contrast.samples):
        return Finding(difference, verdict=NO_VERDICT)
    if contrast.seeds < 2:
        return Finding(difference, note="one run cannot show the spread between seeds")
    variance, freedom = contrast.variance()
    if (error := math.sqrt(variance)) < ROUNDING_ERROR:
        return Finding(difference, note="every seed gave the same score, so there is no spread to test against")
    share, unplanned = _share(contrast, rules)
    half = float(stdtrit(freedom, 1 - alpha * share / 2)) * error
    widest = sum(abs(weight) for weight, _ in contrast.terms) / 2
    return Finding(
        difference,
        max(difference - half, -widest),
        min(difference + half, widest),
        p=min(2 * float(stdtr(freedom, -abs(difference) / error)) / share, 1),
        p_equivalent=min(float(stdtr(freedom, (abs(difference) - margin) / error)) / share, 1),
        covers=SEEDS_AND_IMAGES if contrast.images else SEEDS_ALONE,
        level=1 - alpha * share,
        unplanned_looks=unplanned,
    )


def _against_the_diverged(contrast: Contrast) -> set[str]:
    """Survivors flatter an arm, so the only verdict that can stand is one against the side that diverged."""
    return {"worse" if weight > 0 else "better" for weight, sample in contrast.terms if sample.diverged}


def _verdict(finding: Finding, contrast: Contrast, alpha: float) -> Finding:
    verdict, note = finding.verdict, finding.note
    if finding.p_equivalent < alpha:
        verdict, note = "equivalent", "a real gap, but inside the margin" if finding.p_holm < alpha else ""
    elif finding.p_holm < alpha:
        verdict = "better" if finding.difference > 0 else "worse"
    if against := _against_the_diverged(contrast):
        verdict = verdict if against == {verdict} or verdict == NO_VERDICT else INCONCLUSIVE
    if troubles := [f"{sample.name} {words}".strip() for sample in contrast.samples if (words := trouble(sample))]:
        survivors = against and not math.isnan(finding.difference)
        note = "; ".join(troubles) + (", so the gap is of the survivors alone" if survivors else "")
    return replace(finding, verdict=verdict, note=note)


def _is_undecided(contrast: Contrast, finding: Finding) -> bool:
    """Inconclusive for want of evidence, and not because of a fault."""
    leaning = "better" if finding.difference > 0 else "worse"
    return finding.verdict == INCONCLUSIVE and _against_the_diverged(contrast) <= {leaning}


def _advised(finding: Finding, contrast: Contrast, rules: Rules, alpha: float) -> Finding:
    """With what would give a verdict an 80% chance."""
    margin, by_hand = rules.margin, rules.counts_looks and not rules.max_seeds
    if contrast.seeds < 2:
        return replace(finding, needs=MORE_SEEDS)
    if math.isnan(finding.p):
        return replace(finding, needs=MORE_IMAGES)

    def fewest_seeds(least: int, most: int, scale: float = 1.0) -> int | None:
        level = alpha / (finding.unplanned_looks + 1 + by_hand) if scale == 1 else alpha  # other images make a new run
        return next((n for n in range(least, most + 1) if contrast.power(n, scale, margin, level) >= POWER), None)

    now = contrast.seeds
    if now < 3:  # two seeds say too little of their spread for any figure, or for giving up on seeds
        hopeless = contrast.images and contrast.prospect(10**6, margin, alpha) < WORTH_TRYING
        return replace(finding, needs=MORE_IMAGES if hopeless else MORE_SEEDS)
    if seeds := fewest_seeds(now + 1, REASONABLE_SEEDS):
        return replace(finding, needs=MORE_SEEDS, seeds_needed=seeds)
    units = contrast.groups or contrast.images
    for most in (now, SEEDS_WITH_MORE_IMAGES, REASONABLE_SEEDS) if contrast.images else ():
        scales = (step * 10**power for power in range(4) for step in (2, 3, 5, 10))
        for scale in (scale for scale in scales if scale * units <= REASONABLE_IMAGES):
            if seeds := fewest_seeds(now, most, scale):
                images, groups = (n and int(float(f"{scale * n:.2g}")) for n in (contrast.images, contrast.groups))
                more = seeds if seeds > now else None
                return replace(
                    finding, needs=MORE_IMAGES, images_needed=images, groups_needed=groups, seeds_needed=more
                )
    return replace(finding, needs=MORE_IMAGES if 0 < units < FEW_UNITS else NEITHER)


def _strictest(findings: Sequence[Finding], rules: Rules) -> float:
    """The level that one more verdict would have to meet, at the last look."""
    unsettled = sum(not finding.p_holm < rules.alpha for finding in findings)
    return rules.alpha * rules.share(last=True) / max(unsettled, 1)


def verdicts(contrasts: Sequence[Contrast], rules: Rules) -> list[Finding]:
    """The chance of any false `better` or `worse` is at most about `alpha`, over all of a study's looks."""
    tests = [_test(contrast, rules) for contrast in contrasts]
    corrected = zip(holm([test.p for test in tests]), holm([test.p_equivalent for test in tests]), strict=True)
    return [
        _verdict(replace(test, p_holm=p_holm, p_equivalent=p_equivalent), contrast, rules.alpha)
        for contrast, test, (p_holm, p_equivalent) in zip(contrasts, tests, corrected, strict=True)
    ]


def judge(contrasts: Sequence[Contrast], rules: Rules) -> list[Finding]:
    """The verdicts, and for an inconclusive one what would settle it."""
    findings = verdicts(contrasts, rules)
    level = _strictest(findings, rules)
    return [
        _advised(finding, contrast, rules, level) if _is_undecided(contrast, finding) else finding
        for contrast, finding in zip(contrasts, findings, strict=True)
    ]


def _may_be_settled(contrast: Contrast, finding: Finding, rules: Rules, level: float) -> bool:
    if not _is_undecided(contrast, finding) or _is_last_look(contrast, rules):
        return False
    if contrast.seeds < 2:
        return True
    return not math.isnan(finding.p) and contrast.prospect(rules.max_seeds or 0, rules.margin, level) >= WORTH_TRYING


def more_seeds(asked: Mapping[str, int], families: Iterable[Sequence[Contrast]], rules: Rules) -> dict[str, int]:
    """With `seeds: auto`, once all that was `asked` is in: the arms to take to the next look, and its seeds."""
    look = next((seeds for seeds in rules.looks if seeds > max(asked.values())), 0)
    names = set()
    for contrasts in families if look else ():
        findings = verdicts(contrasts, rules)
        level = _strictest(findings, rules)
        for contrast, finding in zip(contrasts, findings, strict=True):
            if _may_be_settled(contrast, finding, rules, level):
                names |= {sample.name for sample in contrast.samples}
    return dict.fromkeys(names, look)
