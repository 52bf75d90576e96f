import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ablate.schedulers.stopping import LEAST_CHANCE, Curve, chance_of_front

QUICK = [Curve("mlp", 10 + n, [0.70 + 0.01 * n, 0.78, 0.80 + 0.005 * n]) for n in range(5)]
SLOW = [Curve("attention", 100 + n, [0.40 + 0.01 * n, 0.70, 0.86 + 0.005 * n]) for n in range(5)]


def stops(trial, finished):
    return chance_of_front(trial, finished)[0] < LEAST_CHANCE


def test_a_slow_starter_is_judged_by_its_own_kind():
    assert stops(Curve("mlp", 50, [0.41]), QUICK + SLOW)
    assert not stops(Curve("attention", 50, [0.41]), QUICK + SLOW)
    assert not stops(Curve("attention", 50, [0.41]), QUICK), "nothing is known yet of how attention ends"


@given(st.floats(0, 1), st.floats(1, 9))
def test_a_trial_cheaper_than_all_finished_ones_is_never_stopped(accuracy, flops):
    assert not stops(Curve("mlp", flops, [accuracy]), QUICK + SLOW)


def test_the_chance_is_that_of_a_regressions_prediction_interval():
    rng = np.random.default_rng(0)
    early = rng.uniform(0.5, 0.7, 12)
    final = 0.5 + 0.5 * early + rng.normal(0, 0.01, 12)
    design, new = np.column_stack([np.ones(12), early]), np.array([1, 0.66])
    fit, squares = np.linalg.lstsq(design, final)[:2]
    error = np.sqrt(squares[0] / 10 * (1 + new @ np.linalg.inv(design.T @ design) @ new))
    finished = [Curve("a", 1, pair) for pair in zip(early, final, strict=True)]
    chance, bar = chance_of_front(Curve("a", 1, [0.66]), finished)
    np.testing.assert_allclose([chance, bar], [stats.t.sf(final.max(), 10, new @ fit, error), final.max()])
