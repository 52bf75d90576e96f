"""Small, seeded versions of `python -m benchmarks.verdicts`. Their bounds allow for so few studies."""

import pytest

from benchmarks.statistics import conditions, folds


@pytest.mark.parametrize("case", ["Shared images", "Shared luck of seeds"])
def test_conditions_that_share_luck_give_few_false_verdicts(case):
    rates = conditions.rates(lambda seed: conditions.made_up(seed, *conditions.CASES[case]), 3, 120)
    any_false, _, with_every_baseline, misses, if_independent = rates
    assert any_false <= with_every_baseline <= 0.07
    assert misses <= 0.05 + 3 * (0.05 * 0.95 / 240) ** 0.5  # of 240 intervals
    assert if_independent > 0.15


@pytest.mark.slow
def test_real_predictions_give_few_false_verdicts_with_automatic_seeds():
    any_false, _, _, misses, _ = conditions.rates(conditions.recorded(20, 500), None, 100)
    assert any_false <= 0.05 and misses <= 0.05


@pytest.mark.slow
def test_intervals_from_folds_of_real_grouped_images_seldom_miss():
    shares = folds.misses(folds.POPULATIONS["T-shirt or shirt"](), 120)
    assert shares[:, :3].max() <= 0.07
    assert shares[:, 3:].mean() > 2 * shares[:, :3].mean()  # without the correction
