"""What would settle an inconclusive comparison: more seeds, more images, or neither. See docs/statistics.md."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import SEEDS_AND_IMAGES, Comparison
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.verdicts import WORTH_TRYING, is_undecided, strictest_level, verdicts

MORE_SEEDS, MORE_IMAGES, NEITHER = "more seeds", "more validation images", "neither within reason"
POWER = 0.8
REASONABLE_SEEDS, REASONABLE_IMAGES = 30, 50_000
SEEDS_WITH_MORE_IMAGES = 10  # the most that advice to get images also asks for
SCALES = [step * 10**power for power in range(4) for step in (2, 3, 5, 10)]  # times the images that there are
FEW_UNITS = 30  # images or groups: fewer say too little of a gap to call it out of reach


def _advised(comparison: Comparison, contrast: Contrast, rules: Rules, alpha: float) -> Comparison:
    """With what would give a verdict an 80% chance."""
    margin, by_hand = rules.margin, rules.counts_looks and not rules.max_seeds
    if contrast.seeds < 2:
        return replace(comparison, needs=MORE_SEEDS)
    if math.isnan(comparison.p):
        return replace(comparison, needs=MORE_IMAGES)

    def fewest_seeds(least: int, most: int, scale: float = 1.0) -> int | None:
        level = (
            alpha / (comparison.unplanned_looks + 1 + by_hand) if scale == 1 else alpha
        )  # other images make a new run
        return next((n for n in range(least, most + 1) if contrast.power(n, scale, margin, level) >= POWER), None)

    now = contrast.seeds
    if now < 3:  # two seeds say too little of their spread for any figure, or for giving up on seeds
        hopeless = contrast.images and contrast.prospect(10**6, margin, alpha) < WORTH_TRYING
        return replace(comparison, needs=MORE_IMAGES if hopeless else MORE_SEEDS)
    if seeds := fewest_seeds(now + 1, REASONABLE_SEEDS):
        return replace(comparison, needs=MORE_SEEDS, seeds_needed=seeds)
    if not (units := contrast.groups or contrast.images):
        return replace(comparison, needs=NEITHER)
    for most, scale in product((now, SEEDS_WITH_MORE_IMAGES, REASONABLE_SEEDS), SCALES):
        if scale * units <= REASONABLE_IMAGES and (seeds := fewest_seeds(now, most, scale)):
            images, groups = (n and int(float(f"{scale * n:.2g}")) for n in (contrast.images, contrast.groups))
            more = seeds if seeds > now else None
            return replace(comparison, needs=MORE_IMAGES, images_needed=images, groups_needed=groups, seeds_needed=more)
    return replace(comparison, needs=MORE_IMAGES if units < FEW_UNITS else NEITHER)


def verdicts_with_advice(contrasts: Sequence[Contrast], rules: Rules) -> list[Comparison]:
    """The verdicts, and for an inconclusive one what would settle it."""
    comparisons = verdicts(contrasts, rules)
    level = strictest_level(comparisons, rules)
    return [
        _advised(comparison, contrast, rules, level) if is_undecided(contrast, comparison) else comparison
        for contrast, comparison in zip(contrasts, comparisons, strict=True)
    ]


def advice_text(comparison: Comparison, group: str | None = None) -> str:
    """Where images are grouped, more help only if they come from new groups. `group` is the name of those."""
    if comparison.needs == NEITHER:
        means = "neither seeds nor validation images" if comparison.covers == SEEDS_AND_IMAGES else "no number of seeds"
        return f"{means} would settle it within reason"
    images = f"about {comparison.images_needed:,} validation images" if comparison.images_needed else None
    if comparison.groups_needed or (group and comparison.needs == MORE_IMAGES):
        count = f"about {comparison.groups_needed:,}" if comparison.groups_needed else "more"
        images = f"validation images from {count} groups" + (f" ({group})" if group else "")
    seeds = f"about {comparison.seeds_needed} seeds" if comparison.seeds_needed else None
    return f"needs {' and '.join(filter(None, [images, seeds])) or comparison.needs}" if comparison.needs else ""
