"""Conditional factors, families in one study, cumulative arms, and matching by any key."""

import pytest

import ablate
from ablate.plan.arms import idle_arm_factors, plan_arms
from ablate.plan.loading import load_study
from ablate.plan.survey import survey
from ablate.study.sections import SAMPLERS
from tests.execution.made_up import pretend_run
from tests.studies import TINY, planner_for, study

NET = """\
from torch import nn

def net(num_classes, in_chans, width=4, conv=False, kernel=3, dilation=1, heads=1, head_dim=1, scale=1.0):
    mixing = [nn.Conv2d(width, width, kernel, dilation=dilation, padding="same")] * conv
    hidden = nn.Linear(width, int(100 * scale))
    layers = [nn.Conv2d(in_chans, width, 4, 4), *mixing, nn.AdaptiveAvgPool2d(1), nn.Flatten(), hidden]
    return nn.Sequential(*layers, nn.Linear(hidden.out_features, num_classes))
"""
MINE = {"factory": "nets.py:net"}
SPACE = {
    "model.args.dilation": {"choice": [1, 2], "when": {"model.args.kernel": [3, 5]}},
    "model.args.conv": {"choice": [False, True]},
    "model.args.kernel": {"choice": [1, 3, 5], "when": {"model.args.conv": True}},
}
POINTS = {(None, False, None), (None, True, 1), *((dilation, True, k) for dilation in (1, 2) for k in (3, 5))}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NET)
    monkeypatch.chdir(tmp_path)


def arms_of(model, ablation, **sections):
    content = {"data": {"image_size": 16}, "model": model, "ablation": ablation, **sections}
    return {arm.name: arm for arm in plan_arms(planner_for(content))}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_search_trains_each_network_once_and_resumes(sampler, images, tmp_path):
    content = study(images, space=SPACE, search={"sampler": sampler, "trials": 20}) | {"model": MINE}
    first = pretend_run(content, tmp_path / "run", overrides=["search.trials=3"]).records
    snapshot = pretend_run(content, tmp_path / "run")
    assert [r.finished for r in snapshot.records[:3]] == [r.finished for r in first]
    assert not snapshot.manifest.outside and not snapshot.manifest.moved
    assert sorted(map(repr, (tuple(r.factors.values()) for r in snapshot.records))) == sorted(map(repr, POINTS))
    assert ablate.load_run(tmp_path / "run").trials["model.args.kernel"].isna().sum() == 1


def test_a_grid_has_an_arm_for_each_network():
    arms = arms_of(MINE, {"design": "grid"}, space=SPACE)
    assert {tuple(arm.candidate.factors.values()) for arm in arms.values()} == POINTS and len(arms) == 6
    assert arms["args.conv=false"].baseline and "args.conv=true, args.kernel=1" in arms


def test_a_grid_with_conditions_is_reported(images, tmp_path):
    pretend_run(study(images, space=SPACE, ablation={"design": "grid", "seeds": 2}) | {"model": MINE}, tmp_path / "run")
    run = ablate.load_run(tmp_path / "run")
    assert len(run.table) == 6 and run.figures


def test_one_at_a_time_varies_what_applies_to_the_baseline(capsys):
    with_conv = arms_of(MINE | {"args": {"conv": True}}, {}, space=SPACE)
    assert list(with_conv) == ["baseline", "args.dilation=2", "args.conv=false", "args.kernel=1", "args.kernel=5"]
    planner = planner_for({"model": MINE, "space": SPACE, "ablation": {}})
    assert [arm.name for arm in plan_arms(planner)] == ["baseline", "args.conv=true"]
    assert "No arm varies model.args.kernel" in capsys.readouterr().err
    assert idle_arm_factors(planner.study, plan_arms(planner)) == ["model.args.dilation", "model.args.kernel"]


def test_a_condition_on_a_stage_holds_where_any_stage_meets_it():
    space = {"model.block": {"choice": ["conv", ["conv", "attention"]]}}
    space["train.lr"] = {"choice": [0.1, 0.2], "when": {"model.block": "Attention"}}
    assert len(survey(planner_for({"space": space})).found) == 3


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ({"model.args.cnov": True}, "did you mean model.args.conv"),
        ({"model.blok": "conv"}, "did you mean model.block"),
        ({"train.optimizer": "sdg"}, "unknown value 'sdg'"),
        ({"model.args.kernel": 3}, "depends on itself"),
        ("conv", "takes keys and their values"),
    ],
)
def test_a_bad_condition_is_refused(when, message):
    with pytest.raises(ablate.InputError, match=message):
        load_study({"model": MINE, "space": {"model.args.kernel": {"choice": [3, 5], "when": when}}})


def test_a_key_is_suggested_only_when_it_is_close():
    for key, hint in (("model.dropout", "expected one of"), ("model.activation", r"did you mean model.act\?")):
        with pytest.raises(ablate.InputError, match=f"unknown key; {hint}"):
            load_study({"space": {key: {"choice": [1, 2]}}})


def test_a_factor_applies_only_to_its_own_family():
    space = {"model.factory": {"choice": [None, MINE["factory"]]}, "model.args.width": {"choice": [2, 3, 5]}}
    found = survey(
        planner_for({"model": TINY | {"input_size": 8}, "space": space | {"model.heads": {"choice": [1, 2]}}})
    )
    assert sorted((c.model.family, c.model.input_size) for c in found.candidates) == [
        *[("factory", 8)] * 3,
        *[("windowed", 8)] * 2,
    ]


def test_an_arm_that_names_a_model_takes_none_of_the_baselines_keys():
    arms = {"timm": {"model.timm": "test_resnet"}, "ours": {"model.block": "conv"}, "wide": {"model.args.width": 6}}
    arms = arms_of(MINE | {"args": {"heads": 2, "head_dim": 3}, "input_size": 8}, {"arms": arms})
    models = {name: arm.candidate.model for name, arm in arms.items()}
    assert (models["timm"].args, models["timm"].input_size, models["ours"].family) == ({}, None, "windowed")
    assert (models["wide"].args, models["wide"].input_size) == ({"heads": 2, "head_dim": 3, "width": 6}, 8)


def test_each_cumulative_arm_adds_to_the_one_before():
    steps = {"swin": {}, "rms": {"model.norm": "rms", "train.flip": True}, "wide": {"model.widths": [12]}}
    steps |= {
        "back": {"model.embed_dim": 8},
        "mine": {"model.factory": MINE["factory"]},
        "conv": {"model.args.conv": True},
    }
    arms = arms_of(TINY, {"design": "cumulative", "arms": steps})
    assert [arm.stored().against for arm in arms.values()] == [None, *list(steps)[:-1]]
    assert (arms["wide"].candidate.model.norm, arms["back"].candidate.key) == ("rms", arms["rms"].candidate.key)
    assert arms["conv"].changes == {"train.flip": True, "model.factory": MINE["factory"], "model.args.conv": True}
    by_factor = arms_of(MINE, {"design": "cumulative"}, space={key: SPACE[key] for key in list(SPACE)[1:]})
    assert list(by_factor) == ["baseline", "args.conv=true", "args.kernel=1", "args.kernel=3", "args.kernel=5"]


@pytest.mark.parametrize(("key", "sizes"), [("width", range(1, 60)), ("scale", [n / 100 for n in range(1, 900)])])
def test_matching_finds_the_closest_value_of_the_key_that_the_study_names(key, sizes):
    arms = {"plain": {"model.args.conv": False}, "published": {"model.timm": "test_resnet"}}
    arms = arms_of(MINE | {"args": {"conv": True}}, {"arms": arms, "match": "flops", "resize": key})

    def flops(size):
        width, hidden = (size, 100) if key == "width" else (4, int(100 * size))
        return 256 * width + hidden * (width + 10)

    best = min(sizes, key=lambda size: abs(flops(size) - arms["baseline"].candidate.flops))
    assert (arms["plain"].resized, arms["published"].resized) == ({f"model.args.{key}": best}, {})


def test_matching_scales_widths_and_asks_for_a_key_where_it_has_none():
    model = {"widths": [8, 24], "heads": 2}
    arm = arms_of(model, {"arms": {"none": {"model.mlp": "none"}}, "match": "params"})["none"]
    first, second = arm.resized["model.widths"]
    assert second == 3 * first > 24 and abs(arm.mismatch) < 0.15
    with pytest.raises(ablate.InputError, match=r"resize: model\.args\.width"):
        arms_of(model, {"arms": {"mine": {"model.factory": MINE["factory"]}}, "match": "params"})


LENGTHS = {"train.epochs": {"choice": [1, 2]}}


def test_named_arms_are_compared_at_each_length(images, tmp_path):
    arms = {"mlp": {}, "pooling": {"model.block": "pooling"}}
    run = ablate.run_study(study(images, space=LENGTHS, ablation={"arms": arms, "seeds": 1}), "run", in_process=True)
    table = run.table.set_index("arm")
    assert table.reference.to_dict() == {f"{arm}, epochs={n}": f"mlp, epochs={n}" for n in (1, 2) for arm in arms}
    assert [len(record.curve) for record in run.snapshot.records] == [1, 1, 2, 2]
    gap = table["mean"]["pooling, epochs=2"] - table["mean"]["mlp, epochs=2"]
    assert table.difference["pooling, epochs=2"] == pytest.approx(gap)


def test_an_arms_warm_up_need_only_fit_the_lengths_in_the_space():
    arms = arms_of(TINY, {"arms": {"slow": {"train.warmup_epochs": 5}}}, space={"train.epochs": {"choice": [10, 20]}})
    assert [arm.candidate.train.epochs for arm in arms.values()] == [10, 10, 20, 20]


SOMETIMES = {"train.epochs": {"choice": [1, 2], "when": {"train.flip": True}}}


@pytest.mark.parametrize(
    ("ablation", "space", "words"),
    [
        ({"arms": {"a": {"train.flip": True}}}, SOMETIMES, "remove `when`"),
        ({"arms": {"a": {"train.epochs": 3}}}, LENGTHS, "gives every arm its train.epochs"),
        ({"arms": {"a": {"train.warmup_epochs": 1}}}, LENGTHS, r"fewer than epochs.*arm a, epochs=1"),
        ({"arms": {"a": {"train.flip": True}}, "design": "grid"}, LENGTHS, "take the place of `design: grid`"),
        ({"arms": {f"a{n}": {"train.lr": n + 1} for n in range(1500)}}, {}, "1,501 arms; the limit is 1,000"),
        (
            {"arms": {f"a{n}": {"train.lr": n + 1} for n in range(501)}},
            LENGTHS,
            "1,004 arms over all conditions; the limit is 1,000",
        ),
    ],
)
def test_named_arms_that_cannot_be_run_are_rejected(ablation, space, words):
    with pytest.raises(ablate.InputError, match=words):
        arms_of(TINY, ablation, space=space)
