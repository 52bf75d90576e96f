from hypothesis import given
from hypothesis import strategies as st

from ablate.plan.loading import load_study

SPACE = {
    "model.depths": [{"low": 1, "high": 3}, 6],
    "model.heads": {"choice": [2, [2, 4]]},
    "model.window_size": [{"choice": [2, 4]}, {"choice": [4, "global"]}],
    "train.lr": {"low": 1e-4, "high": 1e-2, "log": True},
}


def test_ranges_hold_the_values_that_were_meant():
    space = {"model.drop_path": {"low": 0, "high": 0.35, "step": 0.1}, "model.depths": [{"low": 1, "high": 2}, 6]}
    space = load_study({"space": space}).space
    expected = [(rate, [depth, 6]) for rate in (0, 0.1, 0.2, 0.3) for depth in (1, 2)]
    assert [tuple(space.values(point).values()) for point in space.points()] == expected


@given(st.randoms(use_true_random=True))
def test_a_points_values_lead_back_to_it(rng):
    space = load_study({"space": SPACE}).space
    point = space.draw(rng)
    parts = [factor.locate(space.values(point)[factor.key]) for factor in space.factors]
    assert {name: level for part in parts for name, level in part.items()} == point


def test_a_value_is_located_stage_by_stage():
    depths, heads, windows, _ = load_study({"space": SPACE}).space.factors
    assert windows.locate(4) == {"model.window_size[0]": 4, "model.window_size[1]": 4}
    assert [depths.locate([2, 5]), depths.locate([4, 6]), depths.locate([2]), heads.locate([2, 2])] == [None] * 4
