"""The sampler that a study asks for, and the space as Optuna sees it."""

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler

from ablate.study.sections import SearchSpec
from ablate.study.space import Choice, Dimension, Space

# After so many repeats or invalid points in a row, any unseen model is taken. The GP would only repeat itself.
ATTEMPTS = {"tpe": 20, "nsga2": 50, "gp": 2, "random": 200}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.levels)
    kind = IntDistribution if isinstance(dimension.low, int) else FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log, step=dimension.step)


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {dimension.name: _distribution(dimension) for dimension in space.dimensions}


def make_sampler(search: SearchSpec, taken: int, results: int) -> BaseSampler:
    """For the next model, after `taken` ones: with the same seed, a reopened sampler would replay its draws."""
    seed, few = (search.seed + 7919 * taken) % 2**32, max(4, search.most_trials // 4)
    if search.sampler == "nsga2":
        return NSGAIISampler(seed=seed, population_size=min(20, few))
    # Their own random start would also count the points that were rejected.
    if search.sampler == "random" or results < min(10, few):
        return RandomSampler(seed=seed)
    if search.sampler == "tpe":
        return TPESampler(seed=seed, n_startup_trials=0, multivariate=True)
    return GPSampler(seed=seed, n_startup_trials=0)
