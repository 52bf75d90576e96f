import re
import shutil

import pytest
from ruamel.yaml import YAML

from ablate.data.loading import open_test
from ablate.errors import InputError
from tests.data.made_up import folder, noise, opened, save, sheet, spec

PETS = {"cat": 6, "dog": 6}


def advised(source):
    """The refusal, and the data under the first line that it says to add."""
    with pytest.raises(InputError) as caught:
        opened(source)
    return str(caught.value), opened(source, **YAML(typ="safe").load(re.search(r"`(\w+: .*?)`", str(caught.value))[1]))


@pytest.mark.parametrize(
    ("counts", "named"),
    [
        (PETS | {"pets/cat": 6, "pets/dog": 6}, ["pets/"]),
        (PETS | {"old/2019/train/cat": 2, "old/2019/train/dog": 2}, ["old/"]),
        ({f"{name}/{kind}": 6 for name in PETS for kind in ("images", "masks")}, ["cat/images/", "cat/masks/"]),
        ({f"{name}/{kind}": 6 for name in PETS for kind in ("photo", "outline")}, ["cat/photo/", "cat/outline/"]),
        (PETS | {"dog/Ground Truth": 3}, ["dog/Ground Truth/"]),
        (PETS | {"cat_masks": 6}, ["cat_masks/", "cat/"]),
    ],
)
def test_an_ambiguous_layout_is_refused_with_a_line_that_mends_it(tmp_path, counts, named):
    message, data = advised(folder(tmp_path, counts))
    assert all(name in message for name in named)
    assert (data.classes, len(data.train) + len(data.val)) == (["cat", "dog"], 12)
    assert opened(tmp_path, layout="literal")


@pytest.mark.parametrize("name", ["{}_mask.png", "{}_mask_1.png", "mask_{}.png", "{}-seg.bmp"])
def test_masks_among_the_images_are_refused(tmp_path, name):
    for index in range(6):
        save(folder(tmp_path, PETS) / "dog" / name.format(index), noise([9, index]))
    message, data = advised(tmp_path)
    assert name.format(0) in message
    assert len(data.train) + len(data.val) == 12


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        (PETS | {"cat/cat": 6}, "cat/cat/ looks like a nested copy"),
        ({f"train/{name}": 2 for name in ("cat", "dog", "train/cat", "train/dog")}, "nested copy"),
        ({f"{name}/{split}": 2 for name in PETS for split in ("train", "test")}, "splits of its own"),
        ({"train/images": 4, "train/masks": 4}, "masks of images/"),
        ({"train_images": 4, "test_images": 4}, "look like splits"),
        ({"skin_images_part_1": 4, "skin_images_part_2": 4}, "parts of one set"),
    ],
)
def test_folders_that_are_not_classes_are_refused(tmp_path, counts, cause):
    with pytest.raises(InputError, match=cause):
        opened(folder(tmp_path, counts))


@pytest.mark.parametrize(
    "counts",
    [
        {"mask": 3, "no_mask": 3, "with_mask": 3},
        {"mask_worn_wrongly": 3, "with_mask": 3, "without_mask": 3},
        {"part_1": 3, "part_2": 3},
        {"cat/cat": 3, "dog/dog": 3},
        {"cat/images": 3, "dog/images": 3},
        {f"{name}/batch{at}": 3 for name in PETS for at in (1, 2)},
        {"bullet train": 3, "bus": 3, "test tube": 3, "car": 3, "van": 3},
    ],
)
def test_look_alikes_are_read(tmp_path, counts):
    data = opened(folder(tmp_path, counts))
    assert len(data.train) + len(data.val) == sum(counts.values())


@pytest.mark.parametrize("seed", range(4))
def test_a_picture_with_two_labels_is_named_and_never_scored(tmp_path, seed):
    root, notices = folder(tmp_path, {"train/a": 20, "train/b": 20, "test/a": 2, "test/b": 2}), []
    twins = [*(f"train/a/{index}.png" for index in range(5)), "test/a/0.png"]
    for twin in twins:
        shutil.copy(root / twin, root / twin.replace("/a/", "/b/again"))
    data = opened(root, notices.append, seed=seed, val_fraction=0.7)
    assert all(twin in notices[0] for twin in twins[:5])
    assert not {noise([0, index]).transpose(2, 0, 1).tobytes() for index in range(5)} & set(map(bytes, data.val.images))
    assert len(open_test(spec(root), data)) == 3


def test_two_labels_in_bulk_are_refused(tmp_path):
    shutil.copytree(folder(tmp_path, {"a": 12, "b": 200}) / "a", tmp_path / "backup")
    with pytest.raises(InputError, match=r"12 pictures have two labels.*'a', 'backup'.*exclude"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("label", lambda name, at: at % 2, "labels the images differently"),
        ("label,split", lambda name, at: f"{name},{['train', 'test'][at % 2]}", "holds images out"),
        ("label,patient", lambda name, at: f"{name},{name}{at // 2}", "groups the images by patient"),
        ("patient_id", lambda name, at: f"{name}{at // 2}", "groups the images by patient_id"),
        ("is_test", lambda name, at: at > 3, "holds images out"),
        ("width,height", lambda name, at: f"{at},8", None),
        ("label", lambda name, at: len(set(name) & {"c"}), None),
    ],
)
def test_a_label_file_that_says_more_than_the_class_folders_is_not_passed_over(tmp_path, header, cells, cause):
    rows = [f"{name}/{at}.png,{cells(name, at)}" for name in PETS for at in range(6)]
    sheet(folder(tmp_path, PETS) / "meta.csv", f"path,{header}", rows)
    message, data = advised(tmp_path) if cause else (None, opened(tmp_path))
    assert cause is None or cause in message
    assert data.classes == ["cat", "dog"]
