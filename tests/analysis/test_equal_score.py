import math

import numpy as np
import pytest
from scipy import stats

from ablate.analysis.equal_score import flops_to_match
from ablate.analysis.stats.samples import Sample
from ablate.report.tables.result import result_table
from tests import fake_runs as fake

COSTS = [1_000_000, 4_000_000, 16_000_000]


def drawn(rng, arm, deviation=0.01):
    """The baseline gains 0.05 with each size."""
    values = rng.normal([[arm], [0.60], [0.65], [0.70]], deviation, (4, 5))
    return values, flops_to_match(
        Sample(tuple(values[0])), list(zip(COSTS, (Sample(tuple(v)) for v in values[1:]), strict=True)), 0.05
    )


@pytest.mark.parametrize("arm", [0.605, 0.63, 0.65, 0.68])
def test_the_interval_holds_the_costs_at_which_welchs_test_sees_no_gap(arm):
    values, match = drawn(np.random.default_rng(1), arm)
    costs = np.geomspace(COSTS[0], COSTS[-1], 400)
    curves = np.array([np.interp(np.log(costs), np.log(COSTS), seed) for seed in values[1:].T])
    kept = costs[stats.ttest_ind(values[0][:, None], curves, equal_var=False).pvalue > 0.05]
    assert (max(match.low, COSTS[0]), min(match.high, COSTS[-1])) == pytest.approx((kept.min(), kept.max()), rel=0.01)
    assert (match.low == 0) == (kept.min() == COSTS[0])
    assert match.flops == pytest.approx(
        math.exp(np.interp(values[0].mean(), values[1:].mean(1), np.log(COSTS))), rel=0.001
    )


def test_the_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    found = [drawn(rng, 0.675)[1] for _ in range(300)]
    assert 0.92 <= np.mean([match.low <= 8_000_000 <= match.high for match in found]) <= 0.99


def test_nothing_is_extrapolated():
    texts = [drawn(np.random.default_rng(0), arm, 0.003)[1].text for arm in (0.5, 0.8, 0.7025)]
    assert texts[:2] == ["under 1.00 M", "over 16.0 M"]
    assert texts[2].startswith("over 16.0 M [1") and texts[2].endswith(", over 16.0 M]")


def test_each_arm_is_matched_within_its_other_conditions_and_only_by_a_whole_baseline():
    def truth(name, width, epochs):
        return 0.5 + epochs / 50 + 0.05 * math.log2(width / 16) + 0.025 * (name == "new")

    space = {"model.embed_dim": [16, 32], "train.epochs": [2, 8]}
    snapshot = fake.crossed({"base": {}, "new": {"model.shift": "none"}}, space, fake.around(truth))
    rows = result_table(snapshot).values
    assert [row["flops_to_match"] for row in rows[1::2]] == pytest.approx(
        [2 * rows[0]["flops"]] * 2 + [math.inf] * 2, rel=0.001
    )
    snapshot.records[0] = snapshot.records[0].model_copy(update={"status": "diverged", "scores": {}})
    assert [math.isnan(row["flops_to_match"]) for row in result_table(snapshot).values[1::2]] == [True, False] * 2
