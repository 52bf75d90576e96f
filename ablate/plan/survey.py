"""What a search space holds: its distinct models, what is left out and why, and factors that change nothing."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner, Rejection
from ablate.study.model import WINDOWED
from ablate.study.space import Factor, Point, Space

COUNTABLE = 20_000  # points
SAMPLED = 1000
DESCENT_STEPS = 30
MOST_BUILT = 200  # timm's models and users' own, which must each be built whole to be counted
REHEARSED = 8


@dataclass
class Survey:
    found: dict[str, tuple[Point, Candidate]] = field(default_factory=dict)  # by key
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)
    repeats: int = 0
    drawn: int = 0  # the points that `left_out` and `repeats` are of
    whole: bool = False  # every point was looked at

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for _, candidate in self.found.values()]


def scattered(space: Space, rng: random.Random, draws: int = SAMPLED) -> Iterator[Point]:
    """Every point in a random order where they can be counted, and random draws otherwise."""
    if space.size > COUNTABLE:
        return (space.draw(rng) for _ in range(draws))
    return map(space.point, rng.sample(range(int(space.size)), int(space.size)))


def survey(planner: Planner, enough: float = math.inf) -> Survey:
    """Look until `enough` distinct models are found. Raises if the space holds none, or one that would not train."""
    result = _look(planner, enough)
    try:
        for architecture in islice(dict.fromkeys(c.architecture for c in result.candidates if _is_built(c)), REHEARSED):
            planner.rehearse(architecture)
    except InvalidSettings as error:
        raise planner.study.document.error(error.problems) from None
    return result


def _is_built(candidate: Candidate) -> bool:
    return candidate.model.family != WINDOWED


def _look(planner: Planner, enough: float) -> Survey:
    space, result = planner.study.space, Survey()
    valid: list[tuple[Point, Candidate]] = []
    built = set()

    def visit(point: Point) -> Candidate | Rejection:
        outcome = planner.at(point)
        if candidate := outcome.candidate if isinstance(outcome, Rejection) else outcome:
            valid.append((point, candidate))
            if _is_built(candidate):
                built.add(candidate.architecture)
        if isinstance(outcome, Candidate):
            result.found.setdefault(outcome.key, (point, outcome))
        return outcome

    for point in scattered(space, random.Random(0)):
        known, result.drawn = len(result.found), result.drawn + 1
        if isinstance(outcome := visit(point), Rejection):
            result.left_out[outcome.key, outcome.reason] += 1
        elif len(result.found) == known:
            result.repeats += 1
        if len(result.found) > enough or (result.found and len(built) > MOST_BUILT):
            return result
    result.whole = space.size <= COUNTABLE
    if valid and not result.whole:  # random draws rarely reach the ends of a large space
        for measure in (lambda c: c.flops, lambda c: -c.flops, lambda c: c.params):
            _descend(space, valid, measure, visit)
    if not result.found:
        raise planner.study.document.error(_why_empty(planner, result, [candidate for _, candidate in valid]))
    return result


def _descend(
    space: Space,
    valid: list[tuple[Point, Candidate]],
    measure: Callable[[Candidate], int],
    visit: Callable[[Point], object],
) -> None:
    best = None
    for _ in range(DESCENT_STEPS):
        point, _ = min(valid, key=lambda pair: measure(pair[1]))
        if point == best:
            return
        best = point
        for neighbour in space.neighbours(point):
            visit(neighbour)


def _why_empty(planner: Planner, result: Survey, valid: list[Candidate]) -> list[tuple[str, str]]:
    if not valid:
        varied = planner.study.factors
        return [(f"space.{key}" if key in varied else key, why) for (key, why), _ in result.left_out.most_common(5)]
    flops, params = [c.flops for c in valid], min(c.params for c in valid)
    found = "" if result.whole else " found"
    facts = {
        "search.max_flops": f"the cheapest model{found} has {min(flops):,} FLOPs (multiply-accumulates per image)",
        "search.min_flops": f"the costliest model{found} has {max(flops):,} FLOPs (multiply-accumulates per image)",
        "search.max_params": f"the smallest model{found} has {params:,} parameters",
    }
    return [(key, f"no model fits the budget; {facts[key]}") for key, _ in result.left_out if key in facts]


def idle_factors(planner: Planner, result: Survey) -> list[str]:
    """Factors whose every value gave the same trial, at each of the points probed."""
    points = [point for point, _ in islice(result.found.values(), 200)]
    return [factor.key for factor in planner.study.space.factors if _idle(planner, factor, points)]


def _idle(planner: Planner, factor: Factor, points: list[Point]) -> bool:
    names = [dimension.name for dimension in factor.dimensions]
    settings = list(islice(product(*(dimension.levels for dimension in factor.dimensions)), 64))
    for point in points:
        outcomes = [planner.at(point | dict(zip(names, levels, strict=True))) for levels in settings]
        if len({outcome.key for outcome in outcomes}) > 1:  # a rejection's key is the setting at fault
            return False
    return True
