"""What a search space holds: its distinct models, what is left out and why, and factors that change nothing."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product

import numpy as np

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner, Rejection
from ablate.study.model import WINDOWED
from ablate.study.space import Factor, Point, Space
from ablate.study.study import Study
from ablate.training.dry_run import unusual_parts

COUNTABLE = 20_000  # points
SURVEYED = 64  # models of a space too large to count, before a search starts
SAMPLED = 1000
DESCENT_STEPS = 30
MOST_BUILT = 200  # timm's models and users' own, which must each be built whole to be counted
FEW_BUILT = 24  # where MOST_BUILT would not cover the space either, and so would only be a larger sample
FEW_FOUND = 16  # within the budget
DRY_RUNS, RECIPE_DRY_RUNS = 8, 32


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
    models = {c.architecture: c for c in result.candidates if _is_built(c)}
    recipes = {parts: c for c in result.candidates if (parts := unusual_parts(c.train))}
    try:
        for candidate in dict.fromkeys(
            [*islice(models.values(), DRY_RUNS), *islice(recipes.values(), RECIPE_DRY_RUNS)]
        ):
            planner.dry_run(candidate)
    except InvalidSettings as error:
        raise planner.study.document.error(error.problems) from None
    return result


def _is_built(candidate: Candidate) -> bool:
    return candidate.model.family != WINDOWED


def _look(planner: Planner, enough: float) -> Survey:
    space, search, result = planner.study.space, planner.study.spec.search, Survey()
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

    can_cover = None  # whether MOST_BUILT networks are all that there are. An invalid point builds none.
    for point in scattered(space, random.Random(0)):
        known, result.drawn = len(result.found), result.drawn + 1
        if isinstance(outcome := visit(point), Rejection):
            result.left_out[outcome.key, outcome.reason] += 1
        elif len(result.found) == known:
            result.repeats += 1
        if can_cover is None and len(built) >= FEW_BUILT:
            can_cover = _has_at_most(planner.study, MOST_BUILT * result.drawn / len(valid))
        has_built_enough = len(result.found) >= FEW_FOUND and can_cover is False
        if len(result.found) > enough or has_built_enough or (result.found and len(built) > MOST_BUILT):
            if math.isinf(enough):  # `check` tells the range of the costs
                for end in _ends(space, valid):
                    visit(end)
            elif search and search.max_latency:  # which perhaps only the cheapest models meet
                visit(_ends(space, valid)[0])
            return result
    result.whole = space.size <= COUNTABLE
    if valid and not result.whole:  # random draws rarely reach the ends of a large space
        for measure in (lambda c: c.flops, lambda c: -c.flops, lambda c: c.params):
            _descend(space, valid, measure, visit)
    if not result.found:
        raise planner.study.document.error(_why_empty(planner, result, [candidate for _, candidate in valid]))
    return result


def _has_at_most(study: Study, most: float) -> bool:
    """Whether the points of a survey give no more than so many `model` sections."""
    sections = set()
    for point in scattered(study.space, random.Random(0)):
        changes = study.applicable(study.space.values(point))
        sections.add(repr([change for change in changes.items() if change[0].startswith("model.")]))
        if len(sections) > most:
            return False
    return True


def _ends(space: Space, valid: list[tuple[Point, Candidate]]) -> list[Point]:
    """The sample's cheapest and costliest points, with each of the model's numbers taken further the same way."""
    flops = [math.log1p(candidate.flops) for _, candidate in valid]
    cheapest, costliest = (dict(valid[flops.index(end(flops))][0]) for end in (min, max))
    of_model = {each.name: each.levels for each in space.dimensions if each.name.startswith("model.")}
    numbers = {name: levels for name, levels in of_model.items() if all(isinstance(x, int | float) for x in levels)}
    # All slopes at once, since in a small sample one strong factor hides the others' signs.
    rows = np.array([[1, *(point[name] for name in numbers)] for point, _ in valid], float)
    slopes = np.linalg.lstsq(rows, flops, rcond=None)[0][1:]
    for (name, levels), slope in zip(numbers.items(), slopes, strict=True):
        cheapest[name], costliest[name] = (min(levels), max(levels)) if slope >= 0 else (max(levels), min(levels))
    return [cheapest, costliest]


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
        own = planner.at(point).key  # a rejection's key is the setting at fault
        if any(planner.at(point | dict(zip(names, levels, strict=True))).key != own for levels in settings):
            return False
    return True
