"""The interval and the p-values that a verdict rests on. See docs/statistics.md.

The variance comes from `contrasts.py`. One arm's own interval is `Sample.interval`.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.looks import LOOKS, Rules
from ablate.formatting import signed

INCONCLUSIVE, NO_VERDICT, COST_ONLY = "inconclusive", "no verdict", "cost only"
SEEDS_ALONE, SEEDS_AND_IMAGES = "seeds", "seeds and images"
NEARLY_ALL = 0.8  # of the precision that `max_seeds` would give, from which a look is a comparison's last
ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Comparison:
    """A contrast's interval, to which `verdicts.py` adds a verdict, and `advice.py` what would settle it."""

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

    @property
    def gap_text(self) -> str:
        """In points, as in `+0.33 [−0.10, +0.76]`."""
        interval = "" if math.isnan(self.low) else f" [{signed(self.low)}, {signed(self.high)}]"
        return signed(self.difference) + interval


def welch_test(contrast: Contrast, rules: Rules, most_freedom: float = math.inf) -> Comparison:
    """Welch's t interval, at this look's share of alpha, and the tests of a gap and of equivalence."""
    difference, margin, alpha = contrast.difference, rules.margin, rules.alpha
    if any(sample.unfinished or not sample.n for sample in contrast.samples):
        return Comparison(difference, verdict=NO_VERDICT)
    if contrast.seeds < 2:
        return Comparison(difference, note="one run cannot show the spread between seeds")
    if math.sqrt(contrast.variance()[0]) < ROUNDING_ERROR:
        return Comparison(difference, note="every seed gave the same score, so there is no spread to test against")
    share, unplanned = _share(contrast, rules)
    return Comparison(
        difference,
        *contrast.interval(alpha * share),
        p=min(2 * contrast.tail(abs(difference), most_freedom) / share, 1),
        p_equivalent=min(contrast.tail(margin - abs(difference), most_freedom) / share, 1),
        covers=SEEDS_AND_IMAGES if contrast.images else SEEDS_ALONE,
        level=1 - alpha * share,
        unplanned_looks=unplanned,
    )


def _share(contrast: Contrast, rules: Rules) -> tuple[float, int]:
    """Of alpha, and the looks that were no part of this one's plan, with which it is divided evenly.

    Seeds that were looked at before keep the plan of that time, so no edit of the study alone can turn a verdict.
    """
    now, looks = tuple(sample.n + sample.diverged for sample in contrast.samples), contrast.earlier_looks
    rules = replace(rules, max_seeds=looks.get(now, rules.max_seeds))
    before = takewhile(lambda seeds: seeds != now, looks)
    unplanned = sum(not rules.max_seeds or looks[seeds] != rules.max_seeds for seeds in before)
    return rules.share(is_last_look(contrast, rules)) / (1 + unplanned), unplanned


def is_last_look(contrast: Contrast, rules: Rules) -> bool:
    """It rests on the spreads and not on the gap, so it is no way of choosing a lucky moment."""
    if not rules.max_seeds or min(sample.n + sample.diverged for sample in contrast.samples) >= rules.max_seeds:
        return True
    return contrast.seeds >= LOOKS[1] and contrast.projected(rules.max_seeds)[0] >= NEARLY_ALL * contrast.variance()[0]
