"""`train.augment`: what `auto` learns from the images, and that a study's arms share it."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_sample_image

import ablate
from ablate.data.loading import open_dataset
from ablate.plan.augmenting import automatic_augmentation
from ablate.study.data import DataSpec
from tests.execution.made_up import pretend_run
from tests.studies import planner_for, study

CROP, FLIP, MIXING = {"crop": "pad"}, {"flip": True}, {"mixup": 0.8, "cutmix": 1}
ARROW = np.array([[row == 3 or abs(row - 3) == column for column in range(9)] for row in range(7)])


def made_up(kind, path, count=400, noise=15, classes=2):
    rng = np.random.default_rng(0)
    labels, images = rng.integers(classes, size=count), rng.normal(100, noise, (count, 32, 32))
    photos = [load_sample_image(name)[::3, ::3].mean(2) for name in ("china.jpg", "flower.jpg") if kind == "photos"]
    for image, label in zip(images, labels, strict=True):
        top, left = rng.integers(23, size=2)
        if kind == "ramps":
            image += np.linspace(-30, 30, 32) * (2 * label - 1) + rng.normal(0, 20)
        elif kind == "arrows":  # any further classes are their own mirror images
            sign = [ARROW, ARROW[:, ::-1], ARROW | ARROW[:, ::-1]][min(label, 2)]
            image[top : top + 7, left : left + 9] += 120 * sign
        elif kind == "edges":
            image[29 * label : 29 * label + 3, left + 3 : left + 6] += 120
        elif kind == "places":
            image[12 + 3 * label : 16 + 3 * label, 14:18] += 120
        elif kind == "photos":  # seen from either side
            top, left = (rng.integers(side - 32) for side in photos[label].shape)
            image[:] = photos[label][top : top + 32, left : left + 32][:, :: rng.choice([-1, 1])]
    if kind == "digits":
        images, labels = load_digits().images[:count] * 15, load_digits().target[:count]
    np.savez(path := path / f"{kind}.npz", train_images=images.clip(0, 255).astype(np.uint8), train_labels=labels)
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return made_up("photos", tmp_path_factory.mktemp("photos"))


@pytest.mark.parametrize(
    ("kind", "epochs", "expected"),
    [
        ("photos", 3, {}),
        ("photos", 4, FLIP),
        ("photos", 40, FLIP | CROP),
        ("photos", 100, FLIP | CROP | MIXING),
        ("ramps", 40, CROP),
        ("arrows", 40, CROP),
        ("places", 100, FLIP),
        ("edges", 40, FLIP),
        ("digits", 12, {}),
        ("digits", 100, CROP),
    ],
)
def test_auto_keeps_what_decides_the_class(tmp_path, kind, epochs, expected):
    dataset = open_dataset(DataSpec(source=str(made_up(kind, tmp_path)), duplicates="exact"))
    assert automatic_augmentation(dataset, epochs)[0] == expected


@pytest.mark.parametrize(
    ("kind", "data", "left_out"),
    [
        ("ramps", {"count": 12}, "flip"),
        ("arrows", {"count": 30}, "flip"),
        ("arrows", {"count": 80, "noise": 40}, "flip"),
        ("arrows", {"count": 4000, "classes": 100}, "flip"),
        ("places", {"count": 16}, "crop"),
    ],
)
def test_auto_does_no_harm_where_the_evidence_is_thin(tmp_path, kind, data, left_out):
    dataset = open_dataset(DataSpec(source=str(made_up(kind, tmp_path, **data)), duplicates="exact"))
    assert left_out not in automatic_augmentation(dataset, 40 if left_out == "crop" else 4)[0]


@pytest.mark.parametrize("epochs", [4, 8])
def test_the_default_learns_which_way_a_ramp_points(tmp_path, capsys, epochs):
    content = {"data": {"source": str(made_up("ramps", tmp_path)), "image_size": 16, "val_fraction": 0.3}}
    run = ablate.run_study(content | {"train": {"epochs": epochs}}, tmp_path / "run", in_process=True)
    assert run.trials.accuracy[0] >= 0.95 and "Left and right differ" in capsys.readouterr().err


def augmentations(images, out, arms, **train):
    snapshot = pretend_run(study(images, train=train, ablation={"arms": arms, "seeds": 2}), out)
    return {
        r.arm: [key for key in ("flip", "crop", "mixup") if r.train[key] not in (0, "none")] for r in snapshot.records
    }


@pytest.mark.parametrize(
    ("arm", "epochs", "baseline", "other"),
    [
        ({"train.epochs": 10}, 1, ["flip", "crop"], ["flip", "crop"]),
        ({"train.augment": "none"}, 4, ["flip"], []),
        ({"train.augment": "Medium"}, 4, ["flip"], ["flip", "crop", "mixup"]),
        ({"train.mixup": 0.2}, 10, [], ["mixup"]),
        ({"train.flip": False, "train.augment": "light"}, 10, [], ["crop"]),
        ({"train.loss": "torch.nn:MultiMarginLoss"}, 50, ["flip", "crop"], ["flip", "crop"]),
    ],
)
def test_the_arms_share_one_auto_unless_a_key_is_set(photos, tmp_path, arm, epochs, baseline, other):
    assert augmentations(photos, tmp_path, {"other": arm}, epochs=epochs) == {"baseline": baseline, "other": other}


def test_an_arm_that_turns_auto_off_for_all_is_announced(photos, tmp_path, capsys):
    augmentations(photos, tmp_path, {"mixed": {"train.mixup": 0.2}}, epochs=4)
    assert "adds nothing, as the study sets train.mixup" in capsys.readouterr().err


def test_a_length_that_no_condition_has_does_not_count(photos, tmp_path):
    ablation = {"arms": {"wide": {"model.embed_dim": 16}}, "seeds": 2}
    content = study(photos, train={"epochs": 50}, space={"train.epochs": {"choice": [1, 2]}}, ablation=ablation)
    assert not any(record.train["flip"] for record in pretend_run(content, tmp_path).records)


def test_a_run_keeps_its_choice_when_a_longer_arm_is_added(photos, tmp_path, capsys):
    arms = {"wide": {"model.embed_dim": 16}}
    augmentations(photos, tmp_path, arms, epochs=4)
    assert "For 4 epochs of 360 images, `train.augment: auto` chose flip: true." in capsys.readouterr().err
    found = augmentations(photos, tmp_path, arms | {"long": {"train.epochs": 10}}, epochs=4)
    assert found == {name: ["flip"] for name in ("baseline", "wide", "long")}


def test_a_level_is_the_same_trial_as_its_keys():
    light, keys, none = (
        planner_for({"train": train}).candidate({}) for train in ({"augment": "light"}, CROP | FLIP, {})
    )
    assert light.key == keys.key != none.key
