"""The sampler that a study asks for, and the space as Optuna sees it."""

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler

from ablate.analysis.costs import STUDY_COST
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.study.sections import SearchSpec
from ablate.study.space import Choice, Dimension, Point, Space

# After so many repeats or invalid points in a row, any unseen model is taken. The GP would only repeat itself.
ATTEMPTS = {"cost_aware": 3, "tpe": 20, "nsga2": 50, "gp": 2, "random": 200}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.levels)
    kind = IntDistribution if isinstance(dimension.low, int) else FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log, step=dimension.step)


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {dimension.name: _distribution(dimension) for dimension in space.dimensions}


def make_sampler(search: SearchSpec, planner: Planner, taken: int) -> BaseSampler:
    """`taken` counts the trials so far: with the same seed, a reopened sampler would replay its draws."""
    seed = (search.seed + 7919 * taken) % 2**32
    startup = min(10, max(4, search.trials // 4))
    match search.sampler:
        case "tpe":
            return TPESampler(seed=seed, n_startup_trials=startup)
        case "gp":
            return GPSampler(seed=seed, n_startup_trials=startup)
        case "nsga2":
            return NSGAIISampler(seed=seed, population_size=min(20, max(4, search.trials // 4)))
        case "random":
            return RandomSampler(seed=seed)
    from ablate.samplers.cost_aware import CostAwareSampler

    def cost(point: Point) -> float | None:
        return STUDY_COST.of(found) if isinstance(found := planner.at(point), Candidate) else None

    space = distributions(planner.study.space)
    return CostAwareSampler(space, cost, search.seed, identity=lambda point: planner.at(point).key)
