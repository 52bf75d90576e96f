import pytest

from ablate.errors import InputError
from tests.data.made_up import folder, opened

PETS = {"train/cat": 3, "train/dog": 3, "val/cat": 1, "val/dog": 1}


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_a_class_missing_from_val_shifts_no_label(tmp_path, val):
    notices = []
    data = opened(folder(tmp_path, {"train/a": 2, "train/b": 2, "train/c": 2, f"{val}/c": 2}), notices.append)
    assert data.classes == ["a", "b", "c"]
    assert data.val.labels.tolist() == [2, 2]
    assert notices == ["No validation images of: a, b."]


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        (PETS | {"val/eel": 1}, "no training images: 'eel'"),
        (PETS | {"valid/cat": 1}, "both val/ and valid/"),
        ({"val/cat": 2, "test/cat": 2}, "but no train/"),
        ({"train": 4, "test": 2}, "a folder of images for each class"),
        ({".": 4}, "give a CSV"),
        ({"train/cat": 2, "train/dog": 2, "val": 2}, "no images in class folders"),
        ({"seg_train/cat": 2, "seg_train/dog": 2, "seg_test/cat": 2}, "look like splits"),
        ({"pets/cat": 2, "pets/dog": 2}, "holds only the folder pets"),
        ({"cat": 4}, "two classes or more"),
        ({"cat": 1, "dog": 1}, "leaves none for validation"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_cause(tmp_path, counts, cause):
    with pytest.raises(InputError, match=cause):
        opened(folder(tmp_path, counts))


def test_train_can_be_a_class_and_numbered_classes_keep_their_order(tmp_path):
    assert opened(folder(tmp_path / "a", {"bus": 2, "train": 2})).classes == ["bus", "train"]
    assert opened(folder(tmp_path / "b", {"10": 2, "2": 2})).classes == ["2", "10"]


def test_links_are_followed_without_looping_and_other_files_are_named(tmp_path):
    root = folder(tmp_path / "pets", PETS)
    (root / "train/cat/more").symlink_to(folder(tmp_path / "more", {".": 2}, shape=(9, 9, 3)))
    (root / "train/cat/loop").symlink_to(root / "train/cat")
    (root / "train/cat/phone.heic").write_bytes(b"?")
    notices = []
    assert opened(root, notices.append).train.labels.tolist() == [0] * 5 + [1] * 3
    assert "phone.heic" in notices[0]
