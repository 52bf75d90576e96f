from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ablate.data.images.preparation import prepare
from ablate.data.loading import open_dataset
from ablate.data.sources import torch_datasets as given_module
from ablate.errors import InputError
from ablate.study.data import DataSpec
from tests.data.made_up import NAMES, files, noise, outcome, save


def tensors(folder):
    images, labels = zip(*ImageFolder(folder, transforms.PILToTensor()), strict=True)
    dataset = TensorDataset(torch.stack(images)[:, :1], torch.tensor(labels))
    dataset.classes = sorted(NAMES)
    return dataset


DATASETS = {
    "images": ImageFolder,
    "floats": lambda folder: ImageFolder(folder, transforms.Compose([lambda image: image, transforms.ToTensor()])),
    "arrays": lambda folder: Subset(whole := ImageFolder(folder, np.array), range(len(whole))),
    "tensors": tensors,
    "paths": lambda folder: [(path, path.parent.name) for path in sorted(folder.glob("*/*"))],
    "dicts": lambda folder: [{"img": image, "label": sorted(NAMES)[label]} for image, label in ImageFolder(folder)],
}


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
@pytest.mark.parametrize("kind", DATASETS)
def test_a_dataset_equals_the_folder_and_pickles_without_its_code(photos, folder_outcome, kind, cache_bytes):
    given = {split: DATASETS[kind](photos / split) for split in ("train", "test")}
    assert outcome(DataSpec(image_size=8, cache_bytes=cache_bytes), datasets=given) == folder_outcome


def test_a_transformed_tensor_keeps_the_levels_that_an_export_gives_its_file(tmp_path):
    paths = [save(tmp_path / str(at % 2) / f"{at}.png", noise(at) // 3) for at in (0, 2, 1, 3)]
    grey = transforms.Compose([transforms.ToTensor(), transforms.Grayscale()])
    data = open_dataset(DataSpec(image_size=8), datasets={"train": ImageFolder(tmp_path, grey)})
    from_files = np.array([prepare(path, data.preparation) for path in paths], int)
    assert all(np.abs(from_files - image).max(axis=(1, 2, 3)).min() <= 1 for image in data.train.images)


def test_a_dataset_has_groups_and_a_search_leaves_its_test_split_alone(photos):
    rows = [
        {"image": image, "label": label, "video_id": at // 5}
        for at, (image, label) in enumerate(ImageFolder(photos / "train"))
    ]
    data = open_dataset(DataSpec(), datasets={"train": rows, "test": [None]})
    assert (data.group, len(data.val), len(set(data.val.groups))) == ("video_id", 15, 3)


def test_a_split_that_lacks_a_class_shifts_no_label(photos, tmp_path):
    save(tmp_path / "trouser/0.png", Image.open(files(photos, "test")[0]))
    data = open_dataset(DataSpec(), datasets={"train": ImageFolder(photos / "train"), "val": ImageFolder(tmp_path)})
    assert data.classes[data.val.labels[0]] == "trouser"


def test_unnamed_whole_number_classes_keep_their_numbers():
    val = [(noise([1, label]), label) for label in (2, 10, 11)]
    data = open_dataset(DataSpec(), datasets={"train": [(noise([0, label]), label) for label in range(12)], "val": val})
    assert data.classes == [str(label) for label in range(12)]
    assert sorted(data.val.labels) == [2, 10, 11]


NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: ImageFolder(folder), 'expected {"train"'),
        (lambda folder: {"val": ImageFolder(folder)}, 'no "train"'),
        (lambda folder: {"trian": ImageFolder(folder)}, "did you mean train"),
        (lambda folder: {"train": DataLoader(ImageFolder(folder))}, r"its \.dataset"),
        (lambda folder: {"train": ImageFolder(folder, transforms.RandomHorizontalFlip())}, "random transforms"),
        (lambda folder: {"train": ImageFolder(folder, NORMALISED)}, "not yet normalised"),
        (lambda folder: {"train": ImageFolder(folder, lambda image: 1 / 0)}, r"train\[0\]: ZeroDivisionError"),
        (
            lambda folder: {"train": ImageFolder(folder, None, lambda label: label / 4)},
            r"train\[30\]: the label is 0.25",
        ),
        (lambda folder: {"train": [(torch.zeros(784), 0)]}, r"shape \[784\]"),
        (lambda folder: {"train": [{"x": 0, "y": 0}]}, "columns: {path"),
    ],
)
def test_a_faulty_dataset_is_refused_with_the_cause(photos, make, cause):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=cause):
        open_dataset(DataSpec(factory="mine.py:make"), datasets=make(Path(photos, "train")))


def test_a_dataset_too_large_to_hold_is_refused(photos, monkeypatch):
    monkeypatch.setattr(given_module, "array_limit", lambda spec: 10_000)
    with pytest.raises(InputError, match="give paths in place of images"):
        open_dataset(DataSpec(cache_bytes=1), datasets={"train": ImageFolder(photos / "train")})


def test_a_source_and_a_factory_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        DataSpec(source="photos", factory="mine.py:make")
