import gzip
import hashlib
import pickle
import shutil
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from torchvision import datasets

from ablate.data.description import describe
from ablate.data.fashion_mnist_sample import CLASSES, SAMPLE
from ablate.data.fashion_mnist_sample.make import sample
from ablate.data.loading import open_test
from ablate.data.sources.named import TorchvisionSource
from ablate.errors import InputError
from tests.data.made_up import noise, opened, spec

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
needs_debian = pytest.mark.skipif(not DEBIAN.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*args, **options):
        raise URLError("no network")

    for module in (datasets.mnist, datasets.cifar):
        monkeypatch.setattr(module, "download_and_extract_archive", refuse)


def write_idx(root):
    root.mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", 100), ("t10k", 20)):
        arrays = {"images-idx3": noise(count, (count, 28, 28)), "labels-idx1": np.arange(count, dtype=np.uint8) % 10}
        for kind, array in arrays.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (root / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return root


def test_the_sample_is_balanced_and_its_splits_share_no_image():
    notices = []
    data, found = describe(spec("fashion_mnist_sample", image_size=32), notices.append)
    assert data.train.images.shape == (10_000, 1, 32, 32)
    assert data.classes == CLASSES == datasets.FashionMNIST.classes
    for split, count in (("train", 1000), ("val", 200), ("test", 200)):
        assert set(found["splits"][split]["per_class"].values()) == {count}
    assert notices == []


@needs_debian
def test_the_script_makes_the_shipped_sample():
    with np.load(SAMPLE) as shipped:
        np.testing.assert_equal(dict(shipped), sample(DEBIAN))


@needs_debian
def test_debians_files_are_fashion_mnist_and_never_mnist(tmp_path):
    data = opened("fashion_mnist", root=str(DEBIAN), fraction=0.01, val_fraction=0.01)
    assert (len(data.train), len(data.val), data.classes) == (590, 600, CLASSES)
    assert len(TorchvisionSource("fashion_mnist", DEBIAN, print).read("test")) == 10_000
    shutil.copytree(DEBIAN, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match="could not be downloaded"):
        opened("mnist", root=str(tmp_path))


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_gz_files_are_read_in_place_as_torchvision_reads_them(tmp_path, name):
    packed = write_idx(tmp_path / "packed")
    raw = tmp_path / "unpacked" / {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}[name] / "raw"
    raw.mkdir(parents=True)
    for file in packed.iterdir():
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    data = opened(name, root=str(packed))
    assert data.fingerprint == opened(name, root=str(tmp_path / "unpacked")).fingerprint
    assert (len(data.train), len(data.val), len(open_test(spec(name, root=str(packed)), data))) == (90, 10, 20)
    assert len(list(packed.iterdir())) == 4

    (packed / "t10k-images-idx3-ubyte.gz").write_bytes(b"cut")
    assert opened(name, root=str(packed)).fingerprint == data.fingerprint  # a search never reads it
    with pytest.raises(InputError, match="damaged"):
        open_test(spec(name, root=str(packed)), data)


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_holds_out_validation_and_keeps_its_test_set_apart(tmp_path, monkeypatch, name, key):
    kind = getattr(datasets, name.upper())
    (tmp_path / kind.base_folder).mkdir()

    def write(file, content):
        (tmp_path / kind.base_folder / file).write_bytes(pickle.dumps(content))
        return file, hashlib.md5(pickle.dumps(content)).hexdigest()

    test = noise(1, (4, 3072))
    monkeypatch.setattr(kind, "train_list", [write("a", {"data": noise(0, (20, 3072)), key: [0, 1] * 10})])
    monkeypatch.setattr(kind, "test_list", [write("b", {"data": test, key: [0, 1] * 2})])
    monkeypatch.setitem(kind.meta, "md5", write(kind.meta["filename"], {kind.meta["key"]: ["ship", "cat"]})[1])
    data = opened(name, root=str(tmp_path), image_size=32)
    assert (len(data.train), len(data.val), data.classes) == (18, 2, ["ship", "cat"])
    assert np.array_equal(open_test(spec(name, root=str(tmp_path), image_size=32), data).images.reshape(4, -1), test)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100"])
def test_offline_the_message_says_what_to_do(tmp_path, name):
    with pytest.raises(InputError, match=r"(?s)no network.*offline, set data\.root"):
        opened(name, root=str(tmp_path))
