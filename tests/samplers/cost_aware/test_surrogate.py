import numpy as np
from optuna.distributions import CategoricalDistribution

from ablate.samplers.cost_aware.encoding import Encoding
from ablate.samplers.cost_aware.front import CostSpan
from ablate.samplers.cost_aware.history import Batch, Trials, TrialState
from ablate.samplers.cost_aware.surrogate import Surrogate

FINAL = np.linspace(0.5, 0.8, 10)


def lead_of_the_running_choice_that_looks_better(early):
    """Ten trials of other choices are complete, with these `early` accuracies. Two are running."""
    surrogate, span = Surrogate(Encoding({"x": CategoricalDistribution(list("abcdefghijkl"))}), 1), CostSpan(0, 1)
    points, log_costs = np.arange(12.0)[:, None], np.zeros(12)
    curves = np.column_stack([np.r_[early, early.max(), early.min()], np.r_[FINAL, np.nan, np.nan]])
    states = np.array([TrialState.COMPLETE] * 10 + [TrialState.RUNNING] * 2)
    surrogate.fit(Trials(points, log_costs[:, None], log_costs, np.arange(12), states, curves), span, span)
    better, worse = surrogate.of_models(Batch(points, log_costs[:, None], log_costs)).mean[-2:]
    return better - worse


def test_part_of_a_curve_counts_as_far_as_it_has_foretold_the_end():
    assert lead_of_the_running_choice_that_looks_better(FINAL - 0.2) > 1
    assert abs(lead_of_the_running_choice_that_looks_better(np.abs(FINAL - 0.65))) < 0.5
    assert lead_of_the_running_choice_that_looks_better(1 - FINAL) < -0.5
