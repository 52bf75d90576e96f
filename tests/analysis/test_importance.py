import dataclasses

import pytest
from scipy import stats

from ablate.analysis.importance import factor_importance
from ablate.store.folder import Snapshot
from tests import fake_runs as fake


def verdicts(snapshot):
    return {item.factor: item.verdict for item in factor_importance(snapshot)}


def test_finds_the_block_and_not_the_factors_that_only_buy_flops():
    found = [[item for item in factor_importance(fake.search(40, seed)) if item.best] for seed in range(20)]
    assert all((items[0].factor, items[0].best) == ("model.block", "spatial_mlp") for items in found)
    assert sum(len(items) > 1 for items in found) <= 3


@pytest.mark.parametrize("trials", [0, 1, 7])
def test_too_few_trials(trials):
    assert set(verdicts(fake.search(trials)).values()) == {"too few trials"}


def test_at_one_cost_it_is_an_analysis_of_variance_on_ranks():
    records = [r.model_copy(update={"flops": 1000}) for r in fake.search(30, mixed=False).records]
    (found,) = factor_importance(Snapshot(fake.manifest(factors=["model.mlp_ratio"]), records))
    ranks = stats.rankdata([r.accuracy for r in records])
    groups = [ranks[[r.model["mlp_ratio"] == value for r in records]] for value in (1, 2, 4)]
    assert found.p == pytest.approx(stats.f_oneway(*groups).pvalue)


def test_a_best_value_in_the_middle_of_a_range_is_found():
    snapshot = fake.search(60, mixed=False)
    records = [
        r.model_copy(update={"scores": {"accuracy": 0.8 - 10 * abs(r.train["lr"] - 0.003)}}) for r in snapshot.records
    ]
    first = factor_importance(dataclasses.replace(snapshot, records=records))[0]
    low, high = map(float, first.best.split(" to "))
    assert (first.factor, first.verdict) == ("train.lr", "matters")
    assert low < 0.003 < high


@pytest.mark.parametrize("per_stage", [False, True])
def test_pad_against_mask_is_never_a_finding(per_stage):
    records = []
    for i in range(40):
        shift = ["pad", "mask"][i % 2]
        factors = {"model.shift": [shift, "mask"] if per_stage else shift}
        records.append(fake.record(i, 0.7 + i % 2 / 10, seed=i).model_copy(update={"factors": factors}))
    assert verdicts(Snapshot(fake.manifest(factors=["model.shift"]), records)) == {"model.shift": "cost only"}


def test_two_names_of_one_activation_are_never_a_finding():
    records = [fake.record(i, 0.7 + i % 2 / 10, {"model.act": ["silu", "swish"][i % 2]}, seed=i) for i in range(40)]
    assert verdicts(Snapshot(fake.manifest(factors=["model.act"]), records)) == {"model.act": "cost only"}


def test_a_large_search_names_no_factor_that_has_no_effect():
    for seed in range(3):
        assert [item.factor for item in factor_importance(fake.search(2000, seed)) if item.best] == ["model.block"]
