"""From a user's `Dataset` to `predict`, and what an export shows of its author's machine."""

import csv
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import FakeData, ImageFolder

import ablate
from ablate.data.sources.transforms import gives_plain_images
from ablate.formatting import to_csv
from ablate.study.data import DataSpec
from tests.studies import ROOT, command, write_study

MINE = """\
import numpy as np
from torch import nn
from torchvision.datasets import ImageFolder

def blue_first(image):
    return np.asarray(image)[..., ::-1].copy()

def make(transform=blue_first):
    return {split: ImageFolder(f"photos/{split}", transform) for split in ("train", "val")}

def plain():
    return make(None)

class Net(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3, num_classes)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))
"""


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in [("train", 30), ("val", 5)]:
        for name, colour in [("-1", (170, 100, 80)), ("+1", (80, 100, 170))]:
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for at in range(count):
                Image.fromarray(rng.normal(colour, 30, (16, 16, 3)).clip(0, 255).astype("uint8")).save(
                    folder / f"{at}.png"
                )
    return tmp_path / "photos"


def exported(folder, factory, capsys, *options):
    (folder / "mine.py").write_text(MINE)
    content = {
        "data": {"factory": f"mine.py:{factory}", "image_size": 16},
        "model": {"factory": f"{folder}/mine.py:Net"},
    }
    content["train"] = {"epochs": 8, "batch_size": 8, "optimizer": "adamw", "lr": 0.1}
    run = ablate.run_study(write_study(folder / "s.yaml", content), folder / "run", in_process=True)
    assert run.trials["accuracy"].tolist() == [1]
    command(capsys, "export", run.path, "--out", folder / "model", *options)
    return ["predict", folder / "model", folder / "photos" / "val", "--out", folder / "a.csv", "--trust-code"]


def share_right(file):
    return np.mean(
        [row["path"].split("/")[-2] == row["label"] for row in csv.DictReader(file.read_text().splitlines())]
    )


def test_a_dataset_with_steps_of_its_own_must_give_them_to_predict(photos, tmp_path, capsys):
    predict = exported(tmp_path, "make", capsys)
    assert "--transform file.py:name" in command(capsys, *predict, status=2)
    for transform, expected in [(f"{tmp_path}/mine.py:blue_first", 1), ("none", 0)]:
        command(capsys, *predict, "--transform", transform)
        assert share_right(tmp_path / "a.csv") == expected
    file = photos / "val" / "-1" / "0.png"
    with pytest.raises(ablate.InputError, match="transform="):
        ablate.load_model(tmp_path / "model", trust_code=True).preprocess(file)
    net = ablate.load_model(tmp_path / "model", trust_code=True, transform=lambda x: transforms.ToTensor()(x).flip(0))
    assert net.classes[net(net.preprocess(file)[None]).argmax()] == "-1"


def test_a_plain_dataset_needs_nothing_and_its_export_holds_no_path(photos, tmp_path, capsys):
    command(capsys, *exported(tmp_path, "plain", capsys, "--onnx"))
    assert share_right(tmp_path / "a.csv") == 1
    for file in (tmp_path / "model").iterdir():
        assert not any(str(path).encode() in file.read_bytes() for path in (tmp_path, ROOT, sys.prefix)), file


@pytest.mark.parametrize(
    ("transform", "is_plain"),
    [
        (transforms.ToTensor(), True),
        (transforms.Grayscale(), True),
        (transforms.Resize(16), True),  # which they are already
        (transforms.CenterCrop(8), False),
        (transforms.Resize((8, 16)), False),
        (transforms.functional.invert, False),
    ],
)
def test_steps_are_told_by_comparing_items_with_their_files(photos, transform, is_plain):
    subset = torch.utils.data.Subset(ImageFolder(photos / "train", transform), range(5, 50))
    assert gives_plain_images({"train": subset}, DataSpec()) == is_plain


def test_pixels_in_memory_may_have_been_through_anything():
    tensors = torch.utils.data.TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4))
    assert not gives_plain_images({"train": tensors}, DataSpec())
    assert gives_plain_images({"train": FakeData(4, (3, 8, 8), transform=transforms.ToTensor())}, DataSpec())
    assert not gives_plain_images({"train": FakeData(4, (3, 8, 8), transform=transforms.CenterCrop(4))}, DataSpec())


def test_a_number_is_no_formula():
    numbers, formulas = ["-1", "+2", "-0.5", "-1e-3", "-.5"], ["-1+1", "=1", "-", "+A1", "@1", "-1\n=2"]
    rows = list(csv.reader(to_csv(numbers, [formulas]).splitlines(keepends=True)))
    assert rows == [numbers, [f"'{text}" for text in formulas]]


@pytest.mark.parametrize("channels", [None, 1, 3])
def test_turning_images_grey_is_a_step_of_its_own_for_a_model_that_takes_colour(photos, channels):
    given = {"train": ImageFolder(photos / "train", transforms.Grayscale())}
    assert gives_plain_images(given, DataSpec(channels=channels)) == (channels != 3)
