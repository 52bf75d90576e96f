import json
import random

import numpy as np
import pytest
from PIL import Image

from ablate.commands.check import show_check
from ablate.data import loading
from ablate.data.loading import open_dataset, open_test
from ablate.data.other_tests import open_other_tests
from ablate.errors import InputError
from ablate.plan.loading import load_study
from ablate.store.predictions import labels_of_split
from tests.data.made_up import folder, noise, save, sheet, spec

SHIFTS = """
import random
import numpy as np, torch
from PIL import ImageOps

own = np.random.default_rng(0)
pillow = ImageOps.invert
def array(image): return 255 - np.array(image)
def tensor(image): return 1 - torch.tensor(np.array(image)).permute(2, 0, 1) / 255
def noisy(image):
    shift = random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ())) + int(own.integers(9))
    return np.array(image) + np.uint8(shift)
def unseeded(image): return np.random.default_rng().permutation(np.array(image))
def batch(images): return images + 0.1 * torch.randn_like(images)
def nothing(image): image.rotate(3)
def floats(image): return np.array(image) * 0.5
"""


@pytest.fixture
def others(tmp_path):
    root = folder(tmp_path / "data", {"train/a": 6, "train/b": 6, "train/c": 6, "test/a": 3, "test/c": 3})
    (tmp_path / "shifts.py").write_text(SHIFTS)

    def opened(tests, **settings):
        asked = spec(root, tests=tests, **settings)
        test = open_test(asked, data := open_dataset(asked))
        return test, open_other_tests(asked, data, test, folder=tmp_path)

    return opened


@pytest.mark.parametrize("cache_bytes", [10**9, 1])
def test_a_function_may_return_any_kind_of_image(others, cache_bytes):
    clean = others({})[0]
    found = others({name: f"shifts.py:{name}" for name in ("pillow", "array", "tensor")}, cache_bytes=cache_bytes)[1]
    for split in found.values():
        assert np.array_equal(split.images, 255 - clean.images)
        assert split.fingerprint == found["pillow"].fingerprint != clean.fingerprint
        assert labels_of_split(split).digests.tolist() == clean.digests.tolist()


def test_a_random_function_repeats_and_leaves_the_generators_alone(others):
    state = random.getstate()
    first, again, other = (others({"noisy": "shifts.py:noisy"}, seed=seed)[1]["noisy"] for seed in (0, 0, 1))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unseeded", "other images each time"),
        ("batch", r"(?s)shifts.py, line 14.*one Pillow image"),
        ("nothing", "returned None"),
        ("floats", "returned float64"),
        ("absent", "absent"),
    ],
)
def test_a_wrong_function_is_explained(others, name, message):
    with pytest.raises(InputError, match=message) as raised:
        others({"shift": f"shifts.py:{name}"})
    assert str(raised.value).startswith("data.tests.shift: ")


def test_a_source_is_matched_by_class_name_and_loses_what_training_saw(others, tmp_path):
    save(tmp_path / "new/c/fresh.png", noise(77))
    save(tmp_path / "new/c/seen.png", Image.open(tmp_path / "data/train/c/0.png"))
    test, found = others({"new": str(tmp_path / "new"), "same": str(tmp_path / "data")})
    assert (found["new"].labels.tolist(), labels_of_split(found["new"]).names.tolist()) == ([2], ["c/fresh.png"])
    assert found["same"].fingerprint == test.fingerprint
    save(tmp_path / "new/d/0.png", noise(78))
    with pytest.raises(InputError, match=r"data.tests.new: .* no training images: 'd'"):
        others({"new": str(tmp_path / "new")})


@pytest.mark.parametrize("name", ["val", "Test", "auc", "score", "test_difference", "a b", "1st", "x" * 31])
def test_a_name_that_would_confuse_a_table_is_refused(name):
    with pytest.raises(ValueError, match=name):
        spec("x", tests={name: "noisy"})


def test_paths_start_from_the_study_file(tmp_path):
    (tmp_path / "noisy").mkdir()
    (study := tmp_path / "study.yaml").write_text("data: {tests: {a: noisy/, b: 'shifts.py:blur', c: mnist, d: 'm:f'}}")
    expected = {"a": str(tmp_path / "noisy"), "b": f"{tmp_path}/shifts.py:blur", "c": "mnist", "d": "m:f"}
    assert load_study(study).spec.data.tests == expected
    with pytest.raises(InputError, match=r"data.tests.a.*does not exist"):
        load_study(study, ["data.tests.a=absent"])


def test_another_source_loses_the_groups_of_training_and_need_not_have_any(tmp_path):
    folder(tmp_path, {"all": 24, "plain/a": 2})
    rows = [f"all/{at}.png,{'ab'[at % 2]},H{at // 3}" for at in range(24)]
    tests = {
        "grouped": str(sheet(tmp_path / "new.csv", "path,label,household", rows[16:])),
        "ungrouped": str(sheet(tmp_path / "bare.csv", "path,label", [row.rpartition(",")[0] for row in rows[16:]])),
        "plain": str(tmp_path / "plain"),
    }
    asked = spec(
        sheet(tmp_path / "own.csv", "path,label,household", rows[:16]), group="household", folds=2, tests=tests
    )
    found = open_other_tests(asked, open_dataset(asked), None)
    assert {name: len(split) for name, split in found.items()} == {"grouped": 6, "ungrouped": 8, "plain": 2}


def test_another_fit_makes_another_test_set_only_of_images_that_it_changes(images, tmp_path):
    for name, width in (("square", 16), ("wide", 32)):
        pixels = np.random.default_rng(0).integers(256, size=(6, 16, width), dtype=np.uint8)
        np.savez(tmp_path / f"{name}.npz", train_images=pixels, train_labels=np.arange(6) % 2)
    tests = {name: str(tmp_path / f"{name}.npz") for name in ("square", "wide")}
    pad, crop = (
        open_other_tests(asked, open_dataset(asked), None)
        for asked in (spec(images, tests=tests, fit=fit) for fit in ("pad", "crop"))
    )
    assert [pad[name].fingerprint == crop[name].fingerprint for name in tests] == [True, False]


@pytest.mark.parametrize("name", ["pooled", "noisy_pooled", "trend_fraction", "noisy_drop", "flops_to_match", "Arm"])
def test_a_name_that_would_overwrite_a_column_is_refused(name):
    with pytest.raises(InputError, match="already names"):
        load_study({"data": {"tests": {"noisy": "mnist", name: "mnist"}}})


def test_a_check_opens_the_test_split_once(others, tmp_path, monkeypatch, capsys):
    chosen, choose = [], loading.choose_test
    monkeypatch.setattr(loading, "choose_test", lambda *arguments: chosen.append(1) or choose(*arguments))
    (study := tmp_path / "study.yaml").write_text(
        "data: {source: data, tests: {inverted: 'shifts.py:pillow'}}\nablation: {arms: {slow: {train.lr: 0.001}}}"
    )
    show_check(load_study(study), as_json=True, timed=False)
    assert (json.loads(capsys.readouterr().out)["data"]["other_tests"], len(chosen)) == ({"inverted": 6}, 1)
