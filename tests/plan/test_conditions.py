"""Named arms, compared within each point of the space. Training is made up, but for the tests that say otherwise."""

import json
import shutil
from itertools import product

import numpy as np
import pytest

import ablate
from ablate.analysis.trials import in_study
from ablate.errors import InputError
from ablate.execution.workers.inline import InlineExecutor
from ablate.plan.loading import load_study
from ablate.store.folder import RunFolder
from tests.execution.made_up import MadeUp, confirm_on, pretend_run, run_on
from tests.studies import ROOT, command, records, study, write_study

ARMS = {"mlp": {}, "pooling": {"model.block": "pooling"}}


def conditions(images, seeds=2, arms=ARMS, ablation=(), **space):
    space = {key.replace("__", "."): {"choice": levels} for key, levels in space.items()}
    return study(images, space=space, ablation={"arms": arms, "seeds": seeds, **dict(ablation)})


@pytest.fixture
def other_images(images, tmp_path):
    """Three of the classes, mirrored, in colour."""
    data, arrays = np.load(images), {}
    for split in ("train", "val", "test"):
        kept = data[f"{split}_labels"] < 3
        grey = data[f"{split}_images"][kept][..., ::-1]
        arrays |= {f"{split}_images": np.stack([grey, grey // 2, 255 - grey], -1)}
        arrays |= {f"{split}_labels": data[f"{split}_labels"][kept]}
    np.savez(tmp_path / "other.npz", **arrays)
    return tmp_path / "other.npz"


def test_each_arm_is_matched_within_its_own_size(images, tmp_path):
    arms = ARMS | {"equal width": {"model.block": "pooling", "match": "none"}}
    content = conditions(images, 1, arms, {"match": "flops"}, model__embed_dim=[16, 32, 64])
    planned = {
        (arm.variant, arm.condition["model.embed_dim"]): arm for arm in pretend_run(content, tmp_path).manifest.arms
    }
    assert list(planned) == [(name, width) for width in (16, 32, 64) for name in arms]
    for width in (16, 32, 64):
        own = ablate.measure(content["model"] | {"embed_dim": width}, 16, 1, 10).flops
        assert planned["mlp", width].flops == own == pytest.approx(planned["pooling", width].flops, rel=0.1)
        assert planned["equal width", width].factors["model.embed_dim"] == width
        assert {planned[name, width].against for name in arms} == {f"mlp, embed_dim={width}"}


def test_one_arm_alone_can_be_matched(images, tmp_path):
    arms = {"attention": {"model.block": "attention"}, "matched": {"model.block": "attention", "match": "flops"}}
    content = conditions(images, 1, arms, model__embed_dim=[32])
    baseline, wide, matched = pretend_run(content, tmp_path).manifest.arms
    assert wide.flops > 1.2 * baseline.flops and matched.flops == pytest.approx(baseline.flops, rel=0.1)


def test_a_cumulative_arm_is_compared_with_the_one_before_in_its_own_condition(images, tmp_path):
    arms = {"pooling": {"model.block": "pooling"}, "flip": {"train.flip": True}}
    content = conditions(images, 1, arms, {"design": "cumulative"}, train__epochs=[1, 2])
    last = pretend_run(content, tmp_path).manifest.arms[-1]
    assert (last.name, last.against, last.factors["model.block"]) == ("flip, epochs=2", "pooling, epochs=2", "pooling")


def test_a_grid_says_that_matching_removes_its_sizes(images, tmp_path, capsys):
    space = {"model.block": {"choice": ["spatial_mlp", "pooling"]}, "model.depths": {"choice": [[2], [4]]}}
    pretend_run(study(images, space=space, ablation={"design": "grid", "match": "flops", "seeds": 1}), tmp_path)
    assert "To compare at several sizes, name the `arms`" in capsys.readouterr().err


def test_levels_come_and_go_and_only_what_is_new_is_trained(images, other_images, tmp_path):
    def launch(**space):
        before = {path: path.read_bytes() for path in out.glob("weights/*")}
        stored = pretend_run(conditions(images, **space), out).records
        assert len({(record.key, record.seed) for record in stored}) == len(stored)
        return len(stored) - len(before), len(ablate.load_run(out).trials)

    out, both = tmp_path / "run", [str(other_images), str(images)]
    assert launch() == (4, 4)
    assert launch(data__fraction=[0.5, 1]) == (4, 8)
    assert launch(data__source=both, data__fraction=[0.5, 1]) == (8, 16)
    assert launch(data__fraction=[0.5]) == (0, 4)
    assert launch() == (0, 4)
    assert launch(data__source=both, model__embed_dim=[8, 12]) == (8, 16)

    snapshot = ablate.load_run(out).snapshot
    for record in snapshot.records:
        data = snapshot.manifest.on(record.dataset).data
        assert record.params == ablate.measure(record.model, 16, data.channels, len(data.classes)).params
    assert {arm.name for arm in snapshot.manifest.arms} == {
        f"{arm}, source={source}, embed_dim={width}"
        for arm, source, width in product(ARMS, ("other.npz", "little.npz"), (8, 12))
    }


def test_a_plain_study_on_one_of_the_data_sets_never_takes_anothers_trials(images, other_images, tmp_path):
    pretend_run(conditions(images), tmp_path / "run")
    pretend_run(
        conditions(images, arms={"mlp": {}, "none": {"model.block": "identity"}}, data__fraction=[0.5]),
        tmp_path / "run",
    )
    snapshot = pretend_run(conditions(images), tmp_path / "run", overrides=["data.fraction=0.5"])
    shown = set(ablate.load_run(tmp_path / "run").trials["trial"])
    sizes = {snapshot.manifest.on(r.dataset).data.train_images for r in snapshot.records if r.trial in shown}
    assert (len(shown), len(snapshot.records), sizes) == (4, 10, {200})


@pytest.mark.parametrize("change", ["images", "setting"])
def test_other_images_at_a_known_level_are_refused(images, other_images, tmp_path, change):
    content = conditions(images, data__source=[str(images), str(other_images)])
    pretend_run(content, tmp_path / "run")
    if change == "images":
        np.savez(other_images, **{name: array[1:] for name, array in np.load(other_images).items()})
    overrides, named = (
        (["data.image_size=8"], "data.image_size: was 16") if change == "setting" else ([], "other.npz have")
    )
    with pytest.raises(InputError, match=named):
        pretend_run(content, tmp_path / "run", overrides=overrides)


def test_a_lost_manifest_of_several_data_sets_is_rebuilt(images, tmp_path):
    content = conditions(images, data__fraction=[0.5, 1])
    before = pretend_run(content, tmp_path).records
    for name in ("run.json", "run.copy.json"):
        (tmp_path / name).write_text("{")
    assert pretend_run(content, tmp_path).records == before


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"space": {"data.fraction": {"choice": [0.5, 1]}}}, "only in `space` beside named arms"),
        ({"ablation": {"arms": {"less": {"data.fraction": 0.5}}}}, "only in `space` beside named arms"),
        ({"space": {"data.root": {"choice": ["a"]}}, "ablation": {"arms": ARMS}}, "the same for the whole study"),
        ({"space": {"data.fracton": {"choice": [1]}}, "ablation": {"arms": ARMS}}, "did you mean fraction"),
        ({"space": {"data.source": {"choice": ["nowhere"]}}, "ablation": {"arms": ARMS}}, "nowhere does not exist"),
        (
            {"space": {"model.block": {"choice": ["conv"]}}, "ablation": {"arms": ARMS}},
            "gives every arm its model.block",
        ),
        ({"space": {"data.seed": {"low": 1, "high": 65}}, "ablation": {"arms": ARMS}}, "65 data sets; the limit"),
        ({"ablation": {"arms": {"a": {"model.block": "conv", "match": "flop"}}}}, "did you mean flops"),
        ({"space": {"train.epochs": {"low": 1, "high": 900}}, "ablation": {"seeds": 1000}}, "900,000 trials"),
        (
            {"space": {"train.epochs": {"low": 1, "high": 100}}}
            | {"ablation": {"arms": {"pooling": ARMS["pooling"]}, "seeds": 1000}},
            "200,000 trials",
        ),
        ({"data": {"folds": 10}, "search": {"trials": 10_001}}, "100,010 trials"),
        (
            {"data": {"folds": 5}, "space": {"train.epochs": {"low": 1, "high": 11}}}
            | {"ablation": {"arms": ARMS, "seeds": 1000}},
            "110,000 trials",
        ),
    ],
)
def test_a_design_is_refused_from_the_file_alone(images, sections, message):
    with pytest.raises(InputError, match=message):
        load_study(study(images, **sections))


def test_levels_that_give_the_same_images_are_refused(images, tmp_path):
    with pytest.raises(InputError, match=r"data\.fit: crop and data\.fit: pad give the same images"):
        pretend_run(conditions(images, data__fit=["crop", "pad"]), tmp_path)


def test_check_counts_every_condition_and_fold(images, other_images, tmp_path, capsys):
    content = conditions(images, 3, data__source=["little.npz", "other.npz"], data__folds=[None, 4])
    shutil.copy(images, tmp_path / "little.npz")
    facts = json.loads(command(capsys, "check", write_study(tmp_path / "s.yaml", content), "--json"))
    assert facts["trials"] == 2 * 3 * 2 * (1 + 4)
    assert [len(each["classes"]) for each in facts["datasets"]] == [10, 10, 3, 3]


def test_too_small_a_validation_split_names_folds(other_images, tmp_path, capsys):
    pretend_run(conditions(other_images), tmp_path / "split")
    assert "add `folds: 5` under `data`" in capsys.readouterr().err
    pretend_run(conditions(other_images), tmp_path / "folds", overrides=["data.folds=2"])
    assert "`folds: 5`" not in capsys.readouterr().err


def test_too_small_a_split_is_told_once_and_also_of_a_later_level(images, other_images, tmp_path, capsys):
    pretend_run(conditions(images), tmp_path / "run")
    content = conditions(images, data__source=[str(images), str(other_images)], data__fraction=[0.5, 1])
    for expected in ([f"Validation has only 26 images with data.source: {other_images}"], []):
        pretend_run(content, tmp_path / "run")
        lines = capsys.readouterr().err.splitlines()
        assert [line.partition(", which")[0] for line in lines if "Validation has" in line] == expected


def test_real_trials_in_conditions_equal_those_of_separate_runs(images, other_images, tmp_path, capsys):
    def scores(snapshot, phase, source):
        records = (r for r in snapshot.records if snapshot.manifest.on(r.dataset).data.source == source)
        return {(r.model["block"], r.seed): (r.scores, r.test_scores) for r in records if r.phase == phase}

    sources, out = [str(images), str(other_images)], tmp_path / "together"
    run_on(InlineExecutor(3), conditions(images, 1, data__source=sources), out)
    together = confirm_on(InlineExecutor(3), out, 1)
    for at, source in enumerate(sources):
        run_on(InlineExecutor(), conditions(source, 1), tmp_path / str(at))
        alone = confirm_on(InlineExecutor(), tmp_path / str(at), 1)
        for phase in ("main", "confirm"):
            assert len(scores(alone, phase, source)) == 2 and scores(together, phase, source) == scores(
                alone, phase, source
            )

    last = together.records[3]
    command(capsys, "export", out, "--trial", last.trial, "--out", tmp_path / "model")
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert (len(config["classes"]), config["preprocessing"]["channels"]) == (3, 3)


def test_a_new_level_is_confirmed_without_the_old_ones_again(images, tmp_path):
    pretend_run(conditions(images, data__fraction=[1]), tmp_path)
    first = confirm_on(MadeUp(), tmp_path, 2).records
    pretend_run(conditions(images, data__fraction=[0.5, 1]), tmp_path)
    second = confirm_on(MadeUp(), tmp_path, 2).records
    assert second[:8] == first and len(second) == 16
    assert RunFolder(tmp_path).manifest().confirm_seeds


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_ablation_takes_conditions_and_is_confirmed(images, tmp_path, version):
    out = shutil.copytree(ROOT / "tests" / "fixtures" / f"format-{version}" / "ablation", tmp_path / "run")
    old = [record for record in records(out) if record.phase != "confirm"]
    changes = ["space.model.block=null", "space.data.fraction={choice: [0.5, 1]}", f"data.source={images}"]
    changes.append("ablation.arms={mlp: {}, gated: {model.block: gated}}")
    snapshot = pretend_run(out / "study.yaml", out, overrides=changes)
    sizes = {
        r.trial: snapshot.manifest.on(r.dataset).data.train_images for r in snapshot.records if r.phase != "confirm"
    }
    assert {trial for trial in sizes if sizes[trial] == 400} == {r.trial for r in old} and len(sizes) == 2 * len(old)
    assert len({record.key for record in in_study(confirm_on(MadeUp(), out, 1), "confirm")}) == 4


def test_each_model_of_a_condition_keeps_the_files_settings(images, tmp_path):
    code = "def {}(num_classes, width=4): return nn.Sequential(nn.Flatten(), nn.Linear(256, width), {})\n"
    nets = code.format("a", "nn.Linear(width, num_classes)") + code.format("b", "nn.Linear(width, num_classes, False)")
    (tmp_path / "net.py").write_text("from torch import nn\n" + nets)
    content = conditions(images, 1, {"flip": {"train.flip": True}}, model__factory=["net.py:a", "net.py:b"])
    file = write_study(tmp_path / "s.yaml", content | {"model": {"args": {"width": 9}}})
    assert [record.model["args"] for record in pretend_run(file, tmp_path / "run").records] == [{"width": 9}] * 4


def test_pooling_as_a_condition_changes_nothing_else(images):
    content = conditions(images, arms={"flip": {"train.flip": True}}, model__pool=["avg", "token"])
    avg, token = (load_study(content).configure({"model.pool": pool})[0].model_dump() for pool in ("avg", "token"))
    assert token == avg | {"pool": "token"}


def test_a_condition_that_is_set_by_hand_has_that_level_alone(images, tmp_path):
    content = conditions(images, 1, data__fraction=[0.5, 1], model__embed_dim=[8, 12])
    snapshot = pretend_run(content, tmp_path, overrides=["data.fraction=0.25"])
    assert (len(snapshot.records), snapshot.manifest.data.train_images) == (4, 100)


def test_a_lost_manifest_leaves_the_trials_with_their_own_data_when_a_level_is_added(images, tmp_path):
    pretend_run(conditions(images, 1), tmp_path)
    for name in ("run.json", "run.copy.json"):
        (tmp_path / name).write_text("{")
    snapshot = pretend_run(conditions(images, 1, data__fraction=[0.5, 1]), tmp_path)
    assert [snapshot.manifest.on(r.dataset).data.train_images for r in snapshot.records] == [400, 400, 200, 200]


def test_several_sources_that_have_moved_are_confirmed_after_a_run(images, other_images, tmp_path):
    pretend_run(conditions(images, 1, data__source=[str(images), str(other_images)]), out := tmp_path / "run")
    moved = other_images.rename(tmp_path / "moved.npz")
    with pytest.raises(InputError, match="several sources"):
        confirm_on(MadeUp(), out, 1, [f"data.source={moved}"])
    assert len(pretend_run(conditions(images, 1, data__source=[str(images), str(moved)]), out).records) == 4
    assert len(confirm_on(MadeUp(), out, 1).records) == 8

    np.savez(moved, **{name: array[1:] for name, array in np.load(moved).items()})
    with pytest.raises(InputError, match=r"moved\.npz have changed"):
        confirm_on(MadeUp(), out, 1)
