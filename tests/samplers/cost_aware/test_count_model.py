import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from ablate.samplers.cost_aware.count_model import CountModel
from ablate.samplers.cost_aware.encoding import Encoding, vectors

ENCODING = Encoding(
    {
        "width": IntDistribution(8, 64, step=8),
        "heads": CategoricalDistribution([1, 2, 3]),
        "first": CategoricalDistribution(["skip", "conv", "mlp"]),
        "second": CategoricalDistribution(["skip", "conv", "mlp"]),
        "lr": FloatDistribution(1e-4, 1e-1, log=True),
    }
)
PRICES = {"skip": 0, "conv": 30, "mlp": 4}


def counts(point):
    """One is a product, and one a sum."""
    params = ENCODING.params(point)
    return [params["width"] ** 2 * params["heads"], 5 + PRICES[params["first"]] + PRICES[params["second"]]]


@pytest.mark.parametrize("seed", range(2))
def test_predicts_products_and_sums(seed):
    model, points = CountModel(ENCODING, 2), ENCODING.random(140, np.random.default_rng(seed))
    for point in vectors(points[:40]):
        model.add(point, counts(point))
    assert model.refresh() and not model.refresh()
    assert np.allclose(np.exp(model.log_counts(points[40:])), list(map(counts, vectors(points[40:]))), rtol=0.02)


def test_learns_which_pairs_of_levels_are_infeasible():
    model, points = CountModel(ENCODING, 2), ENCODING.random(300, np.random.default_rng(0))
    divides = np.array([p["width"] % p["heads"] == 0 for p in map(ENCODING.params, vectors(points))])
    for point, is_feasible in zip(vectors(points[:200]), divides, strict=False):
        model.add(point, counts(point) if is_feasible else None)
    assert ((model.chance_feasible(points[200:]) > 0.05) == divides[200:]).mean() > 0.9
