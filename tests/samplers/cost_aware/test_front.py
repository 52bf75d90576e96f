import numpy as np
import pytest
from scipy.stats import norm

from ablate.samplers.cost_aware.front import CostSpan, Front


@pytest.mark.parametrize("seed", range(3))
def test_expected_gain_is_the_mean_area_added_above_the_front(seed):
    rng = np.random.default_rng(seed)
    log_costs = rng.uniform(0.2, 0.95, 12)
    accuracies = log_costs + rng.normal(0, 0.2, 12)
    front = Front(log_costs, accuracies, floor=-1)
    budgets = np.linspace(0, 1, 2000)
    best = np.array([max(accuracies[log_costs <= budget], default=-1) for budget in budgets])
    assert np.array_equal(front.at(budgets), best)

    costs, means, stds = rng.uniform(0, 0.9, 5), rng.uniform(0.3, 1, 5), rng.uniform(0.1, 0.5, 5)
    quantiles = norm.ppf((np.arange(1000) + 0.5) / 1000)[:, None]
    areas = [
        np.mean(np.maximum(mean + std * quantiles - best, 0) * (budgets >= cost))
        for cost, mean, std in zip(costs, means, stds, strict=True)
    ]
    gains = front.expected_gain(costs, means, stds, CostSpan(0, 1), np.ones_like(front.levels))
    assert gains == pytest.approx(areas, abs=1e-3)
