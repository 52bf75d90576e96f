import shutil

import pytest
from PIL import Image

from ablate.data.loading import open_test
from ablate.errors import InputError
from tests.data.made_up import folder, opened, save, spec

PETS = {f"{split}/{name}": 3 for split in ("train", "val", "test") for name in ("cat", "dog")}


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_an_image_in_two_splits_leaves_the_evaluation_split(tmp_path, cache_bytes):
    root = folder(tmp_path, PETS)
    (root / "val/cat/link.png").symlink_to(root / "train/cat/0.png")
    save(root / "val/dog/resaved.bmp", Image.open(root / "train/dog/1.png"))
    shutil.copy(root / "train/cat/1.png", root / "test/cat/trained.png")
    shutil.copy(root / "val/cat/1.png", root / "test/cat/validated.png")
    (root / "val/cat/reserved.png").symlink_to(root / "test/cat/2.png")
    notices = []
    data = opened(root, notices.append, cache_bytes=cache_bytes)
    test = open_test(spec(root, cache_bytes=cache_bytes), data, notices.append)
    for split in (data.train, data.val, test):
        assert split.labels.tolist() == [0, 0, 0, 1, 1, 1]
        assert len(split.images) == 6
    for name in ("link.png", "resaved.bmp", "trained.png", "validated.png", "reserved.png"):
        assert name in " ".join(notices)


@pytest.mark.parametrize(("other", "cause"), [("train", "training"), ("test", "test")])
def test_val_cannot_be_another_split(tmp_path, other, cause):
    root = folder(tmp_path, {name: count for name, count in PETS.items() if "val" not in name})
    (root / "val").symlink_to(root / other)
    with pytest.raises(InputError, match=f"every validation image is also in the {cause} split"):
        opened(root)
