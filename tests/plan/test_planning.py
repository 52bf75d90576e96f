import pytest

import ablate
from ablate.errors import InputError
from ablate.plan.arms import idle_arm_factors, plan_arms
from ablate.plan.loading import load_study
from ablate.plan.planner import Planner
from ablate.plan.survey import idle_factors, survey
from ablate.registry import REFERENCES
from tests.studies import ROOT, planner_for

SURVEYED = """\
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    built = []

    def __init__(self, width=4, stride=1, drop=0.0):
        super().__init__()
        self.conv, self.fc, self.drop = nn.Conv2d(1, width, 1, stride), nn.Linear(width, 10), drop
        self.built.append(width)

    def forward(self, x):
        return self.fc(F.dropout(self.conv(x).mean((2, 3)), self.drop))
"""


def choices(**values):
    return {f"model.{key}": {"choice": options} for key, options in values.items()}


@pytest.mark.parametrize(
    ("space", "distinct"),
    [
        (choices(window_size=[4, 8, 16, "global"]), 2),
        (choices(heads=[[2, 4], [5, 4], [3, 6]]), 2),
        (choices(block=["identity", "pooling"], heads=[1, 2], shift=["mask", "none"]), 3),
        (choices(depths=[[1, 1], [2, 1]], shift=["pad", "mask"]), 3),
        (choices(block=["spatial_mlp"], position=["relative", "none", "both", "absolute"]), 2),
        (choices(head_dim=[6, 12]) | {"train.lr": {"choice": [0.1, 0.2]}}, 4),
    ],
)
def test_models_that_resolve_alike_count_once(space, distinct):
    found = survey(planner_for({"space": space}))
    assert (found.whole, len(found.found)) == (True, distinct)


def test_budgets_leave_models_out_and_say_why():
    flops = {width: ablate.measure({"embed_dim": width}, 32, 1, 10).flops for width in (8, 16, 24, 32)}
    content = {"space": choices(embed_dim=list(flops)), "search": {"min_flops": flops[16], "max_flops": flops[24]}}
    found = survey(planner_for(content))
    assert sorted(candidate.model.embed_dim for candidate in found.candidates) == [16, 24]
    assert {key for key, _ in found.left_out} == {"search.min_flops", "search.max_flops"}
    with pytest.raises(InputError, match=f"search.max_flops: .*cheapest model has {flops[8]:,} FLOPs"):
        survey(planner_for(content | {"search": {"max_flops": "1k"}}))


def test_a_tight_budget_is_found_in_a_space_too_large_to_count():
    space = {"model.depths": [{"low": 1, "high": 60}] * 3}
    cheapest = ablate.measure({"depths": [1, 1, 1]}, 32, 1, 10).flops
    found = survey(planner_for({"space": space, "search": {"max_flops": cheapest}}))
    assert (found.whole, [c.model.depths for c in found.candidates]) == (False, [(1, 1, 1)])


def test_a_factor_that_changes_nothing_is_named():
    content = {"model": {"window_size": 8}, "space": choices(shift=["pad", "none"], mlp_ratio=[1, 2])}
    planner = planner_for(content)
    assert idle_factors(planner, survey(planner)) == ["model.shift"]
    planner = planner_for(content | {"ablation": {"design": "grid"}})
    assert idle_arm_factors(planner.study, plan_arms(planner)) == ["model.shift"]


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    """Plans a space over a user's network of `16 * width / stride² + 10 * width` FLOPs, and lists what is built."""
    (tmp_path / "surveyed.py").write_text(SURVEYED)
    monkeypatch.chdir(tmp_path)

    def plan(space, **sections):
        model = {"data": {"image_size": 4}, "model": {"factory": "surveyed.py:Net"}}
        planner = planner_for(model | {"space": space} | sections)
        return planner, REFERENCES["surveyed.py:Net"].factory.built

    return plan


def test_factors_of_the_recipe_build_nothing_more(own_model):
    planner, built = own_model({"train.lr": {"low": 0.001, "high": 0.1}})
    assert len({planner.at({"train.lr": step / 1000}).key for step in range(1, 20)}) == 19
    assert len(built) == 1


def test_a_large_space_of_a_users_models_is_sampled_and_its_ends_are_found(own_model):
    planner, built = own_model(
        {"model.args.width": {"low": 1, "high": 300}, "model.args.stride": {"choice": [1, 2, 4]}}
    )
    found = survey(planner)
    assert idle_factors(planner, found) == [] and not found.whole and len(built) < 50
    flops = [candidate.flops for candidate in found.candidates]
    assert (min(flops), max(flops)) == (11, 26 * 300)


def test_a_space_of_few_networks_is_counted_whole_however_many_recipes_it_has(own_model):
    planner, _ = own_model({"model.args.width": {"low": 1, "high": 30}, "train.epochs": {"low": 1, "high": 8}})
    found = survey(planner)
    assert (found.whole, len(found.found)) == (True, 240)


def test_few_networks_are_all_looked_at_beside_a_rate_that_cannot_be_counted(own_model):
    planner, _ = own_model({"model.args.width": {"low": 1, "high": 30}, "train.lr": {"low": 0.001, "high": 0.1}})
    assert {candidate.factors["model.args.width"] for candidate in survey(planner).candidates} == set(range(1, 31))


def test_only_the_points_that_are_random_in_eval_mode_are_left_out(own_model):
    found = survey(own_model({"model.args.drop": {"choice": [0, 0.5]}})[0])
    assert [candidate.factors for candidate in found.candidates] == [{"model.args.drop": 0}]
    assert ["differ in eval mode" in reason for _, reason in found.left_out] == [True]


def test_pad_and_mask_are_two_models_of_one_function():
    pad, mask, cyclic = (planner_for({}).candidate({"model.shift": shift}) for shift in ("pad", "mask", "cyclic"))
    assert pad.key != mask.key
    assert pad.function_key == mask.function_key != cyclic.function_key


def test_varying_the_pool_changes_nothing_else():
    planner = planner_for({"model": {"depths": [2], "window_size": "global"}, "space": choices(pool=["avg", "token"])})
    assert {(c.model.embed_norm, c.model.norm_eps) for c in survey(planner).candidates} == {(True, 1e-5)}


def arms_of(ablation, **space):
    return plan_arms(planner_for({"ablation": ablation, "space": choices(**space)}))


def test_the_three_designs():
    space = {"block": ["pooling", "attention"], "mlp_ratio": [2, 4]}
    assert [arm.name for arm in arms_of({}, **space)] == ["baseline", "block=pooling", "mlp_ratio=2"]
    grid = arms_of({"design": "grid"}, **space)
    assert (len(grid), [arm.name for arm in grid if arm.baseline]) == (4, ["block=attention, mlp_ratio=4"])
    named = arms_of({"arms": {"thin": {"model": {"embed_dim": 8}, "train.lr": 0.1}, "swin": None}})
    assert [(arm.name, arm.candidate.factors) for arm in named] == [
        ("swin", {"model.embed_dim": 24, "train.lr": 0.005}),
        ("thin", {"model.embed_dim": 8, "train.lr": 0.1}),
    ]


def test_an_invalid_arm_is_refused():
    with pytest.raises(InputError, match=r"space\.model\.heads: 5 heads .*arm heads=5"):
        arms_of({}, heads=[2, 5])


@pytest.mark.parametrize("measure", ["flops", "params"])
def test_matching_finds_the_closest_width(measure):
    baseline, pooling, padded = arms_of({"match": measure}, block=["pooling"], shift=["pad"])
    target = getattr(baseline.candidate, measure)
    costs = {
        w: getattr(ablate.measure({"block": "pooling", "embed_dim": w}, 32, 1, 10), measure) for w in range(20, 40)
    }
    best = min(costs, key=lambda width: abs(costs[width] - target))
    assert (pooling.resized, pooling.mismatch) == ({"model.embed_dim": best}, costs[best] / target - 1)
    assert not padded.resized


def test_matching_keeps_pad_and_mask_twins_at_every_length():
    space = choices(block=["attention", "spatial_mlp"], shift=["mask", "pad"]) | {"train.epochs": {"choice": [4, 8]}}
    arms = plan_arms(planner_for({"ablation": {"design": "grid", "match": "flops"}, "space": space}))
    assert (len(arms), len({arm.candidate.function_key for arm in arms})) == (8, 4)


@pytest.mark.parametrize("path", sorted((ROOT / "search_spaces").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_study_plans(path, tmp_path):
    planner = Planner(load_study(path, [f"data.source={tmp_path}"]), 3, 10)
    assert len(survey(planner, enough=3).found if planner.study.spec.search else plan_arms(planner)) >= 2
    assert f"search_spaces/{path.name}" in path.read_text(), "its header gives its command"
