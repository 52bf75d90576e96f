import pandas as pd
import pytest

from ablate.analysis.effects import grid_effects
from ablate.report.tables.result import result_table
from tests import fake_runs as fake

BLOCKS = {"model.block": ["spatial_mlp", "attention"]}


def table_of(snapshot):
    return pd.DataFrame(result_table(snapshot).values)


def test_twins_get_no_verdict_even_when_their_numbers_differ():
    space = BLOCKS | {"model.shift": ["mask", "pad"]}
    snapshot = fake.grid(space, lambda block, shift: 0.8 + 0.05 * (shift == "pad") - 0.02 * (block == "attention"))
    frame = table_of(snapshot)
    assert frame.verdict.tolist() == ["baseline", "cost only", "worse", "cost only"]
    assert frame.difference[[1, 3]].isna().all()
    assert frame.note[1] == "computes the same function as spatial_mlp, mask, at +12.5% FLOPs"
    assert [effect.comparison.verdict for effect in grid_effects(snapshot)] == ["worse", "cost only", "cost only"]


def test_arms_are_compared_at_the_same_length():
    space = BLOCKS | {"train.epochs": [2, 8]}
    snapshot = fake.grid(space, lambda block, epochs: 0.7 + epochs / 50 - 0.16 / epochs * (block == "attention"))
    frame = table_of(snapshot).set_index("arm")
    assert frame.verdict.tolist() == ["baseline", "baseline", "worse", "worse"]
    assert frame.reference["attention, 8"] == "spatial_mlp, 8"
    assert frame.difference.tolist() == pytest.approx([0, 0, -0.08, -0.02], abs=0.005)


def test_a_named_arm_that_repeats_the_baseline_does_not_take_its_place():
    arms = {"base": {"model.embed_dim": 24}, "again": {"model.embed_dim": 24}, "wide": {"model.embed_dim": 48}}
    frame = table_of(fake.at_lengths(arms, lambda name, _: 0.8 + 0.02 * (name == "wide")))
    assert frame.verdict.tolist() == ["baseline", "cost only", "better"] * 2
    assert frame.reference.tolist() == ["base, epochs=3"] * 3 + ["base, epochs=12"] * 3


def test_length_alone_is_an_ordinary_factor():
    snapshot = fake.grid({"train.epochs": [2, 8]}, lambda epochs: 0.7 + epochs / 50)
    assert table_of(snapshot).verdict.tolist() == ["baseline", "better"]


def test_other_phases_are_not_compared_and_arms_can_share_trials():
    factors = {"model.embed_dim": 24}
    snapshot = fake.ablation(
        {"base": (factors, [0.8, 0.81]), "same": (factors, []), "new": ({"model.embed_dim": 8}, [])}
    )
    snapshot.records.append(fake.record(2, 0.1, factors, phase="tune"))
    fake.confirmed(snapshot, snapshot.records[0], [0.1], [0.1])
    frame = table_of(snapshot)
    assert frame.n.tolist() == [2, 2, 0]
    assert frame["mean"][0] == pytest.approx(0.805)
    assert frame.verdict.tolist() == ["baseline", "cost only", "no verdict"]


def test_the_studys_margin_is_used():
    arms = {"base": ({"train.lr": 1}, [0.800, 0.801, 0.802]), "other": ({"train.lr": 2}, [0.810, 0.811, 0.812])}
    assert table_of(fake.ablation(arms)).verdict[1] == "better"
    assert table_of(fake.ablation(arms, margin=0.02)).verdict[1] == "equivalent"
