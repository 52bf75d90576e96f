"""Where sizes vary: the FLOPs at which an arm's reference would score the same. See docs/statistics.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from ablate.analysis.arms import ArmResult
from ablate.analysis.conditions import lines_along, size_key, variants
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.samples import Sample
from ablate.formatting import quantity
from ablate.store.records import Manifest

PRECISION = 1e-4  # of the step from one size to the next


@dataclass(frozen=True)
class FlopsToMatch:
    """Nothing is extrapolated: 0 stands for anything under the sizes tried, and infinity for anything over them."""

    flops: float
    low: float
    high: float
    tried: tuple[int, int]

    @property
    def text(self) -> str:
        beyond = {0: f"under {quantity(self.tried[0])}", math.inf: f"over {quantity(self.tried[1])}"}
        flops, low, high = (beyond.get(each) or quantity(each) for each in (self.flops, self.low, self.high))
        return flops if self.low == math.inf or self.high == 0 else f"{flops} [{low}, {high}]"


def _gap(arm: Sample, sizes: Sequence[Sample], place: float) -> Contrast:
    """To the reference at a `place` among its sizes, where 0.5 is halfway from the first to the second."""
    shares = [(1 - abs(place - index), size) for index, size in enumerate(sizes)]
    terms = [(-share, size) for share, size in shares if share > 0]
    return Contrast([(1, arm), *terms], sides=[1] + [-1] * len(terms))


def _first_root(value: Callable[[float], float], places: Sequence[int]) -> float | None:
    """Where a value that is positive at the first place stops being so. None if it never does."""
    from scipy.optimize import brentq  # which is slow to import

    after = next((at for at, place in enumerate(places) if value(place) <= 0), None)
    return None if after is None else float(brentq(value, places[after - 1], places[after], xtol=PRECISION))


def flops_to_match(arm: Sample, sizes: Sequence[tuple[int, Sample]], alpha: float) -> FlopsToMatch:
    """The reference's score is taken as straight in log FLOPs between its `sizes`, which come the least first.

    The interval holds every cost at which a test would not tell it from the arm.
    """
    costs, samples = [cost for cost, _ in sizes], [sample for _, sample in sizes]
    places = range(len(sizes))

    @cache
    def bounds(place: float) -> tuple[float, float]:
        return _gap(arm, samples, place).interval(alpha)

    def flops_at(place: float | None, otherwise: float) -> float:
        if place is None:
            return otherwise
        before = min(int(place), len(costs) - 2)
        return float(costs[before] * (costs[before + 1] / costs[before]) ** (place - before))

    def first(lead: Callable[[float], float]) -> float:
        return 0.0 if lead(0) <= 0 else flops_at(_first_root(lead, places), math.inf)

    def deficit(place: float) -> float:
        return -bounds(place)[1]

    high = math.inf if deficit(places[-1]) <= 0 else flops_at(_first_root(deficit, places[::-1]), 0.0)
    estimate, low = first(lambda at: _gap(arm, samples, at).difference), first(lambda at: bounds(at)[0])
    return FlopsToMatch(estimate, low, high, (costs[0], costs[-1]))


def matches(manifest: Manifest, results: Sequence[ArmResult]) -> dict[str, FlopsToMatch]:
    """By name, for each arm with an interval whose reference is whole at several sizes, all else being equal."""
    if not (key := size_key(manifest)):
        return {}
    by_name, found = {result.arm.name: result for result in results}, {}
    for line in (line for arms in variants(manifest).values() for line in lines_along(key, arms)):
        own = [by_name[arm.name] for arm in line]
        sizes = {r.reference.flops: by_name[r.reference.name].sample for r in own if r.reference}
        if len(sizes) < 2 or any(s.n < 2 or s.diverged or s.unfinished for s in sizes.values()):
            continue
        for result in (r for r in own if r.comparison.covers and not r.sample.diverged):
            found[result.arm.name] = flops_to_match(result.sample, sorted(sizes.items()), 1 - result.comparison.level)
    return found
