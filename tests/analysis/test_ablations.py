import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ablate.analysis.effects import grid_effects
from ablate.report.tables.result import result_table
from tests import fake_runs as fake

BLOCKS = {"model.block": ["spatial_mlp", "attention"]}


def table_of(snapshot):
    return pd.DataFrame(result_table(snapshot).values)


def findings(snapshot):
    return {effect.name: effect.finding for effect in grid_effects(snapshot)}


def test_twins_get_no_verdict_even_when_their_numbers_differ():
    space = BLOCKS | {"model.shift": ["mask", "pad"]}
    snapshot = fake.grid(space, lambda block, shift: 0.8 + 0.05 * (shift == "pad") - 0.02 * (block == "attention"))
    frame = table_of(snapshot)
    assert frame.verdict.tolist() == ["baseline", "cost only", "worse", "cost only"]
    assert frame.difference[[1, 3]].isna().all()
    assert frame.note[1] == "computes the same function as spatial_mlp, mask, at +12.5% FLOPs"
    assert [finding.verdict for finding in findings(snapshot).values()] == ["worse", "cost only", "cost only"]


def test_twins_that_are_not_the_baseline_share_one_effect():
    snapshot = fake.grid(BLOCKS | {"model.shift": ["none", "mask", "pad"]}, lambda _, s: 0.8 + 0.02 * (s != "none"))
    found = findings(snapshot)
    assert (found["shift: none → mask"].verdict, found["shift: none → pad"].verdict) == ("better", "cost only")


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


def test_effects_agree_with_least_squares():
    space = BLOCKS | {"model.depths": [[2, 2], [4, 2]]}
    snapshot = fake.grid(space, lambda b, d: 0.8 - 0.02 * (b == "attention") + 0.03 * (b == "attention") * (d[0] == 4))
    coded = [[space[key].index(r.factors[key]) - 0.5 for key in space] for r in snapshot.records]
    columns = np.array([[1, a, b, a * b] for a, b in coded])
    coefficients, (squares,), *_ = np.linalg.lstsq(columns, [r.accuracy for r in snapshot.records])
    errors = np.sqrt(np.diag(np.linalg.inv(columns.T @ columns)) * squares / 16)
    found = list(findings(snapshot).values())
    assert [f.difference for f in found] == pytest.approx(coefficients[1:])
    # With equal seeds the standard errors are the same, and Welch has from 4 to 16 degrees of freedom.
    for finding, error in zip(found, errors[1:], strict=True):
        assert stats.t.ppf(0.975, 16) <= (finding.high - finding.difference) / error <= stats.t.ppf(0.975, 4)
    assert found[2].verdict == "positive"


def test_a_hole_in_the_grid_does_not_bias_an_effect():
    snapshot = fake.grid(BLOCKS | {"model.embed_dim": [16, 24, 48]}, lambda _, width: 0.7 + width / 300)
    holed = snapshot.manifest.model_copy(update={"arms": snapshot.manifest.arms[:-1]})
    found = findings(dataclasses.replace(snapshot, manifest=holed))
    assert found["block: spatial_mlp → attention"].difference == pytest.approx(0, abs=0.004)
    assert len(found) == 4  # the interaction that needs the missing arm is gone


def test_an_effect_waits_for_all_its_arms():
    snapshot = fake.grid(BLOCKS | {"model.embed_dim": [16, 24]}, lambda _, width: 0.7 + width / 300)
    del snapshot.records[-5:]
    assert {finding.verdict for finding in findings(snapshot).values()} == {"no verdict"}


def test_a_factor_that_applies_only_sometimes_and_the_one_it_depends_on_have_effects():
    gains = {(False, None): 0, (True, 3): 0.02, (True, 7): 0.06}
    arms = {
        f"{width} {conv} {kernel}": (
            {"model.embed_dim": width, "model.conv": conv, "model.kernel": kernel},
            [0.7 + gain + width / 800 + noise for noise in (0, 0.001)],
        )
        for width in (8, 16)
        for (conv, kernel), gain in gains.items()
    }
    effects = grid_effects(fake.ablation(arms, design="grid"))
    main = {effect.name: effect.finding.difference for effect in effects if not effect.is_interaction}
    assert main == pytest.approx({"embed_dim: 8 → 16": 0.01, "conv: false → true": 0.04, "kernel: 3 → 7": 0.04})
    assert [effect.finding.difference for effect in effects if effect.is_interaction] == pytest.approx([0, 0])
