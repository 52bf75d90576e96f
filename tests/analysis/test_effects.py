import dataclasses

import numpy as np
import pytest
from scipy import stats

from ablate.analysis.effects import grid_effects
from tests import fake_runs as fake

BLOCKS = {"model.block": ["spatial_mlp", "attention"]}


def effects_of(snapshot):
    return {effect.name: effect.comparison for effect in grid_effects(snapshot)}


def test_twins_that_are_not_the_baseline_share_one_effect():
    snapshot = fake.grid(BLOCKS | {"model.shift": ["none", "mask", "pad"]}, lambda _, s: 0.8 + 0.02 * (s != "none"))
    found = effects_of(snapshot)
    assert (found["shift: none → mask"].verdict, found["shift: none → pad"].verdict) == ("better", "cost only")


def test_effects_agree_with_least_squares():
    space = BLOCKS | {"model.depths": [[2, 2], [4, 2]]}
    snapshot = fake.grid(space, lambda b, d: 0.8 - 0.02 * (b == "attention") + 0.03 * (b == "attention") * (d[0] == 4))
    coded = [[space[key].index(r.factors[key]) - 0.5 for key in space] for r in snapshot.records]
    columns = np.array([[1, a, b, a * b] for a, b in coded])
    coefficients, (squares,), *_ = np.linalg.lstsq(columns, [r.accuracy for r in snapshot.records])
    errors = np.sqrt(np.diag(np.linalg.inv(columns.T @ columns)) * squares / 16)
    found = list(effects_of(snapshot).values())
    assert [f.difference for f in found] == pytest.approx(coefficients[1:])
    # With equal seeds the standard errors are the same, and Welch has from 4 to 16 degrees of freedom.
    for effect, error in zip(found, errors[1:], strict=True):
        assert stats.t.ppf(0.975, 16) <= (effect.high - effect.difference) / error <= stats.t.ppf(0.975, 4)
    assert found[2].verdict == "positive"


def test_a_hole_in_the_grid_does_not_bias_an_effect():
    snapshot = fake.grid(BLOCKS | {"model.embed_dim": [16, 24, 48]}, lambda _, width: 0.7 + width / 300)
    holed = snapshot.manifest.model_copy(update={"arms": snapshot.manifest.arms[:-1]})
    found = effects_of(dataclasses.replace(snapshot, manifest=holed))
    assert found["block: spatial_mlp → attention"].difference == pytest.approx(0, abs=0.004)
    assert len(found) == 4  # the interaction that needs the missing arm is gone


def test_an_effect_waits_for_all_its_arms():
    snapshot = fake.grid(BLOCKS | {"model.embed_dim": [16, 24]}, lambda _, width: 0.7 + width / 300)
    del snapshot.records[-5:]
    assert {effect.verdict for effect in effects_of(snapshot).values()} == {"no verdict"}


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
    main = {effect.name: effect.comparison.difference for effect in effects if not effect.is_interaction}
    assert main == pytest.approx({"embed_dim: 8 → 16": 0.01, "conv: false → true": 0.04, "kernel: 3 → 7": 0.04})
    assert [effect.comparison.difference for effect in effects if effect.is_interaction] == pytest.approx([0, 0])
