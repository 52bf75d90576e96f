import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ablate
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import holm
from ablate.analysis.stats.verdicts import verdicts as judge
from ablate.errors import InputError

BASE = [0.800, 0.802, 0.798, 0.801, 0.799]


def runs(**arms):
    return [{"arm": arm, "seed": seed, "accuracy": x} for arm, xs in arms.items() for seed, x in enumerate(xs)]


def compared(base, other, **options):
    return ablate.compare(runs(other=other, base=base), "base", **options).iloc[1]


def shifted(gap):
    return [x + gap for x in BASE]


def verdicts(base, *others):
    """What `compare` calls, without a DataFrame's cost, for the simulations."""
    reference = Sample(tuple(base))
    return [f.verdict for f in judge([Contrast([(1, Sample(tuple(x))), (-1, reference)]) for x in others], Rules())]


seeds = st.lists(st.integers(1400, 1800), min_size=2, max_size=8, unique=True).map(lambda xs: np.array(xs) / 2000)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(seeds, seeds, st.sampled_from([0.01, 0.05, 0.2]))
def test_agrees_with_scipys_welch_test(base, other, alpha):
    row = compared(base, other, alpha=alpha)
    oracle = stats.ttest_ind(other, base, equal_var=False)
    assert (row.low, row.high) == pytest.approx(np.clip(oracle.confidence_interval(1 - alpha), -1, 1))
    assert (row.p, row["mean"], row["std"]) == pytest.approx((oracle.pvalue, other.mean(), other.std(ddof=1)))
    above = stats.ttest_ind(other + 0.005, base, equal_var=False, alternative="greater").pvalue
    below = stats.ttest_ind(other - 0.005, base, equal_var=False, alternative="less").pvalue
    assert row.p_equivalent == pytest.approx(max(above, below))


def test_holm_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([math.nan, 0.6, 0.01])[1:] == pytest.approx([1, 0.03])


def test_a_gap_that_passes_alone_can_fail_in_a_family():
    assert compared(BASE, shifted(0.0027), margin=0).verdict == "better"
    family = ablate.compare(runs(base=BASE, a=shifted(0.0027), b=BASE, c=BASE), "base", margin=0)
    assert family.verdict[1] == "inconclusive"


@pytest.mark.parametrize("deviations", [(0.3, 0.1, 0.6, 1.8), (1.8, 0.1, 0.3, 0.3), (0.1, 1.8)])
def test_equal_arms_of_unequal_variance_are_rarely_told_apart(deviations):
    studies = np.random.default_rng(0).normal(0.8, np.array(deviations)[:, None] / 100, (1500, len(deviations), 5))
    false = np.mean([bool({"better", "worse"} & set(verdicts(*study))) for study in studies])
    print(f"false verdicts in {false:.1%} of studies")
    assert false <= 0.06  # 5% and two standard errors of the simulation


def test_a_one_point_gap_is_found_with_five_seeds():
    studies = np.random.default_rng(0).normal([[0.80], [0.81]], 0.003, (1500, 2, 5))
    found = np.mean([verdicts(*study) == ["better"] for study in studies])
    print(f"found in {found:.1%} of studies")
    assert found >= 0.9


@pytest.mark.parametrize("unit", [1, 100])
def test_one_run_each_is_inconclusive(unit):
    row = compared([0.7801 * unit], [0.7834 * unit])
    assert row.verdict == "inconclusive"
    assert row.difference == pytest.approx(0.0033 * unit)
    assert math.isnan(row.low)
    assert row.needs == "more seeds" and pd.isna(row.seeds_needed)


@pytest.mark.parametrize(
    ("gap", "verdict"), [(0.02, "better"), (-0.02, "worse"), (0, "equivalent"), (0.0028, "equivalent")]
)
def test_verdicts_are_the_same_for_fractions_and_percentages(gap, verdict):
    assert compared(BASE, shifted(gap)).verdict == verdict
    assert compared(100 * np.array(BASE), 100 * np.array(shifted(gap))).verdict == verdict


def test_the_seeds_asked_for_settle_it_about_four_times_in_five():
    base, other = 0.8 + 5 * (np.array(BASE) - 0.8), 0.807 + 5 * (np.array(BASE) - 0.8)
    row = compared(base, other)
    assert row.verdict == "inconclusive"
    studies = np.random.default_rng(0).normal([[0.8], [0.807]], row["std"], (500, 2, row.seeds_needed))
    assert 0.74 < np.mean([verdicts(*study) != ["inconclusive"] for study in studies]) < 0.88


@pytest.mark.parametrize(
    ("gap", "base_diverges", "other_diverges", "verdict"),
    [
        (0.02, False, True, "inconclusive"),
        (0, False, True, "inconclusive"),
        (-0.02, False, True, "worse"),
        (0.02, True, False, "better"),
        (-0.02, True, False, "inconclusive"),
        (-0.02, True, True, "inconclusive"),
    ],
)
def test_survivors_cannot_win_a_verdict(gap, base_diverges, other_diverges, verdict):
    row = compared(BASE + [math.nan] * base_diverges, shifted(gap) + [None] * other_diverges)
    assert (row.verdict, row.n, row.diverged) == (verdict, 5, other_diverges)
    assert "diverged" in row.note


def test_a_status_column_overrules_a_leftover_accuracy():
    frame = pd.DataFrame(runs(base=BASE, other=shifted(0.02))).assign(status="complete")
    frame.loc[8:9, "status"] = ["diverged", "failed"]
    row = ablate.compare(frame, "base").iloc[1]
    assert (row.n, row.diverged, row.unfinished, row.verdict) == (3, 1, 1, "no verdict")


def test_an_arm_that_always_diverged_keeps_its_row():
    row = compared(BASE, [math.nan] * 5)
    assert (row.n, row.diverged, row.verdict) == (0, 5, "no verdict")


def test_zero_variance():
    assert compared([0.8] * 3, [0.8005] * 3).verdict == "inconclusive"
    assert compared(BASE, [0.1] * 5).verdict == "worse"


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (runs(bass=BASE), {}, "did you mean bass"),
        ([{"arm": "base", "accuracy": 0.8}], {}, "lack seed"),
        ([], {}, "need the columns"),
        ("results.csv", {}, "must be a table"),
        (runs(base=BASE) * 2, {}, "more than once"),
        (runs(base=["80,1"]), {}, "must hold numbers"),
        (runs(base=[0.8], other=[81]), {}, "others like percentages"),
        (runs(base=[-1]), {}, "from 0 to 1"),
        (runs(base=BASE), {"margin": 0.5}, "half a point is 0.005"),
        (runs(base=BASE), {"alpha": 5}, "between 0 and 1"),
        ([{"arm": "base", "seed": 0, "accuracy": 0.8, "status": "ok"}], {}, "unknown status"),
    ],
)
def test_bad_input_is_named(results, options, message):
    with pytest.raises(InputError, match=message):
        ablate.compare(results, "base", **options)
