"""The same real images as a folder, a CSV, Parquet, a data set on the hub and a PyTorch `Dataset`."""

import json
import pickle
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ablate.data.dataset import describe, open_dataset, open_test
from ablate.data.images.preparation import prepare
from ablate.data.sources import torch_datasets as given_module
from ablate.errors import InputError
from ablate.study.data import DataSpec
from tests.data.hub import serving
from tests.data.made_up import NAMES, accuracy, clothes, files, noise, opened, save, sheet, spec, write_parquet
from tests.studies import command, study, write_study


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return clothes(tmp_path_factory.mktemp("clothes"))


def as_parquet(root, out, name="data/{}-0000{}-of-00002.parquet"):
    for split in ("train", "test"):
        for shard in (0, 1):
            write_parquet(out / name.format(split, shard), files(root, split)[shard::2])
    return out


def outcome(data_spec, **options):
    data = pickle.loads(pickle.dumps(open_dataset(data_spec, **options)))
    return data.classes, data.fingerprint, accuracy(data), open_test(data_spec, data, **options).digests.tolist()


@pytest.fixture(scope="module")
def expected(root):
    found = outcome(spec(root))
    assert found[2][0] > 0.75
    return found


def test_a_csv_equals_the_folder(root, expected, tmp_path):
    rows = [f"{path},{path.parent.name},{split}" for split in ("test", "train") for path in files(root, split)]
    assert outcome(spec(sheet(tmp_path / "a.csv", "path,label,split", rows))) == expected


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet_equals_the_folder(root, expected, tmp_path, name, cache_bytes):
    save(tmp_path / "assets/logo.png", Image.new("L", (4, 4)))
    assert outcome(spec(as_parquet(root, tmp_path, name), cache_bytes=cache_bytes)) == expected


def test_one_parquet_file_with_its_own_columns_equals_the_folder(root, expected, tmp_path):
    paths = sorted(root.glob("*/*/*.png"))
    columns = {"jpg": [path.read_bytes() for path in paths], "kind": [path.parent.name for path in paths]}
    pq.write_table(
        pa.table(columns | {"is_test": [path.parts[-3] == "test" for path in paths]}), tmp_path / "a.parquet"
    )
    assert outcome(spec(tmp_path / "a.parquet")) == expected


def test_parquet_has_groups_and_an_unlabelled_test_split(root, tmp_path):
    write_parquet(tmp_path / "train.parquet", files(root, "train"), patient_id=[at // 3 for at in range(90)])
    write_parquet(tmp_path / "test.parquet", files(root, "test"), label=[-1] * 12)
    found = describe(spec(tmp_path))[1]
    assert (found["group"], list(found["splits"]), found["test_problems"]) == ("patient_id", ["train", "val"], [])


@pytest.mark.parametrize("labels", [(-1, 1), (-1.0, 1.0), (-1, 0, 1)])
def test_minus_one_means_the_same_however_the_rows_are_sharded(root, tmp_path, labels):
    def described(folder, shards):
        for number, shard in enumerate(shards):
            (tmp_path / folder).mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(shard), tmp_path / folder / f"train-{number}.parquet")
        try:
            data = opened(tmp_path / folder)
        except InputError as error:
            return "no label" in str(error)
        return data.classes, data.fingerprint

    paths = files(root, "train")[: 10 * len(labels)]
    rows = [{"image": path.read_bytes(), "label": labels[at // 10]} for at, path in enumerate(paths)]
    whole = described("whole", [rows])
    assert whole is True if len(labels) == 3 else len(whole[0]) == 2
    assert described("sharded", [rows[:-10], rows[-10:]]) == whole


def test_a_blank_among_minus_one_and_one_is_the_only_row_without_a_label(root, tmp_path):
    pixels = [path.read_bytes() for path in files(root, "test")]
    pq.write_table(pa.table({"image": pixels, "label": [-1, 1] * 5 + [None, 1]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 10: no label") as raised:
        opened(tmp_path / "a.parquet")
    assert str(raised.value).count("no label") == 1


def test_a_search_reads_no_test_parquet(root, tmp_path):
    next(as_parquet(root, tmp_path).glob("data/test-*")).write_bytes(b"cut")
    with pytest.raises(InputError, match=r"cannot read .*test-.* as Parquet"):
        open_test(spec(tmp_path), opened(tmp_path))


def test_unpacked_images_follow_their_file_and_survive_damage(root, tmp_path, monkeypatch):
    monkeypatch.setenv("ABLATE_CACHE_DIR", str(cache := tmp_path / "cache"))
    first = opened(path := write_parquet(tmp_path / "a.parquet", files(root, "train"))).fingerprint
    next(cache.rglob("row-3")).write_bytes(b"")
    assert opened(path).fingerprint == first
    assert opened(write_parquet(path, files(root, "train")[:60])).fingerprint != first
    assert len(list(cache.rglob("row-*"))) == 60


@pytest.mark.parametrize(
    ("names", "changes", "cause"),
    [
        (["a/train.parquet", "b/train.parquet"], {}, "several data sets: a, b.*source: .*/a`"),
        (["fit.parquet", "holdout.parquet"], {}, "which of fit.parquet, holdout.parquet"),
        (["val.parquet", "test.parquet"], {}, "no Parquet file with train"),
        (["train.parquet"], {"label": [0, 1, 2] * 3 + [0, 1, -1]}, "row 11: no label"),
        (["train.parquet"], {"label": [7] * 12}, "names only 3 classes"),
        (["train.parquet"], {"label": [[0, 1]] * 12}, "label holds list.*multi-label"),
        (["train.parquet"], {"image": [b"?"] * 12}, r"train\.parquet/row-0: empty, or not an image"),
    ],
)
def test_faulty_parquet_is_refused_with_the_cause(root, tmp_path, names, changes, cause):
    for name in names:
        write_parquet(tmp_path / name, files(root, "test"), **changes)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    @contextmanager
    def start(folder):
        with serving(folder) as (address, asked), monkeypatch.context() as patch:
            patch.setenv("no_proxy", "127.0.0.1")
            patch.setattr(constants, "ENDPOINT", address)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
            )
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            yield asked

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return start


def test_the_hub_equals_the_folder_also_offline_and_sends_no_script(root, expected, tmp_path, hub):
    (as_parquet(root, tmp_path / "repo") / "pets.py").write_text("raise SystemExit")
    with hub(tmp_path / "repo") as asked:
        assert outcome(spec("hf://owner/pets")) == expected
    assert all("owner/pets" in path and not path.endswith(".py") for path in asked)
    assert outcome(spec("hf://datasets/owner/pets")) == expected


def test_a_study_file_takes_the_hubs_address_for_no_path(root, tmp_path, hub, capsys):
    file = write_study(tmp_path / "a.yaml", study("hf://owner/pets"))
    with hub(as_parquet(root, tmp_path / "repo")):
        splits = json.loads(command(capsys, "check", file, "--json"))["data"]["splits"]
    assert [split["images"] for split in splits.values()] == [81, 9, 12]


def test_a_wrong_address_is_refused_before_any_download(root, expected, tmp_path, hub):
    as_parquet(root, tmp_path / "repo/large"), as_parquet(root, tmp_path / "repo/small")
    causes = {
        "owner/pets": "several data sets",
        "owner/pets/x": "no Parquet",
        "owner/x": "cannot download",
        "x": "expected",
    }
    with hub(tmp_path / "repo") as asked:
        for address, cause in causes.items():
            with pytest.raises(InputError, match=cause):
                opened(f"hf://{address}")
        assert not any("/resolve/" in path for path in asked)
        assert opened("hf://owner/pets@v2/small").fingerprint == expected[1]
        assert not any("large" in path for path in asked)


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
def test_a_dataset_equals_the_folder_and_pickles_without_its_code(root, expected, kind, cache_bytes):
    given = {split: DATASETS[kind](root / split) for split in ("train", "test")}
    assert outcome(DataSpec(image_size=8, cache_bytes=cache_bytes), given=given) == expected


def test_a_transformed_tensor_keeps_the_levels_that_an_export_gives_its_file(tmp_path):
    paths = [save(tmp_path / str(at % 2) / f"{at}.png", noise(at) // 3) for at in (0, 2, 1, 3)]
    grey = transforms.Compose([transforms.ToTensor(), transforms.Grayscale()])
    data = open_dataset(DataSpec(image_size=8), given={"train": ImageFolder(tmp_path, grey)})
    from_files = np.array([prepare(path, data.preparation) for path in paths], int)
    assert all(np.abs(from_files - image).max(axis=(1, 2, 3)).min() <= 1 for image in data.train.images)


def test_pixels_as_lists_in_parquet_are_named(root, tmp_path):
    with pytest.raises(InputError, match=r"column image holds list.*as an \.npz"):
        opened(write_parquet(tmp_path / "a.parquet", files(root, "test"), image=[[0, 1]] * 12))


def test_a_dataset_has_groups_and_a_search_leaves_its_test_split_alone(root):
    rows = [
        {"image": image, "label": label, "video_id": at // 5}
        for at, (image, label) in enumerate(ImageFolder(root / "train"))
    ]
    data = open_dataset(DataSpec(), given={"train": rows, "test": [None]})
    assert (data.group, len(data.val), len(set(data.val.groups))) == ("video_id", 15, 3)


def test_a_split_that_lacks_a_class_shifts_no_label(root, tmp_path):
    save(tmp_path / "trouser/0.png", Image.open(files(root, "test")[0]))
    data = open_dataset(DataSpec(), given={"train": ImageFolder(root / "train"), "val": ImageFolder(tmp_path)})
    assert data.classes[data.val.labels[0]] == "trouser"


def test_unnamed_whole_number_classes_keep_their_numbers():
    val = [(noise([1, label]), label) for label in (2, 10, 11)]
    data = open_dataset(DataSpec(), given={"train": [(noise([0, label]), label) for label in range(12)], "val": val})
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
def test_a_faulty_dataset_is_refused_with_the_cause(root, make, cause):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=cause):
        open_dataset(DataSpec(factory="mine.py:make"), given=make(Path(root, "train")))


def test_a_dataset_too_large_to_hold_is_refused(root, monkeypatch):
    monkeypatch.setattr(given_module, "array_limit", lambda spec: 10_000)
    with pytest.raises(InputError, match="give paths in place of images"):
        open_dataset(DataSpec(cache_bytes=1), given={"train": ImageFolder(root / "train")})


def test_a_source_and_a_factory_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        DataSpec(source="photos", factory="mine.py:make")
