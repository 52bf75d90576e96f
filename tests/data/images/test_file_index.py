import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ablate.data.description import describe
from ablate.data.images import file_index
from ablate.errors import InputError
from tests.data.made_up import folder, noise, opened, save, spec, watch_reading

PETS = {f"{split}/{name}": 3 for split in ("train", "val", "test") for name in ("cat", "dog")}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ABLATE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(file_index, "CLOCK_TICK", -1)  # so that files need not age
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return folder(tmp_path / "pets", PETS, (10, 12))


@pytest.fixture
def decoded(monkeypatch):
    return watch_reading(monkeypatch)


def facts(root, **settings):
    data, found = describe(spec(root, **settings))
    return data.fingerprint, data.mean, data.std, data.train.images.tolist(), data.val.images.tolist(), found


def afresh(root, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABLATE_CACHE_DIR", os.devnull)
        return facts(root, **settings)


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_a_second_check_decodes_only_a_replaced_file(root, decoded, cache_bytes):
    before = sorted(root.rglob("*"))
    first = facts(root, cache_bytes=cache_bytes)
    decoded.clear()
    assert (facts(root, cache_bytes=cache_bytes), decoded) == (first, [])
    assert sorted(root.rglob("*")) == before

    was = (path := root / "train/cat/1.png").stat()
    save(root / "new.png", noise(99, (10, 12))).replace(path)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))  # as cp -p and rsync do
    second = facts(root, cache_bytes=cache_bytes)
    assert decoded == [str(path)]
    assert first != second == afresh(root, cache_bytes=cache_bytes)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_the_index_gives_what_decoding_gives(root, seed):
    rng = np.random.default_rng(seed)
    choices = {"fit": ["pad", "crop"], "channels": [None, 1, 3], "cache_bytes": [1, 1500, 10**6], "fraction": [0.6, 1]}
    choices["pixel_range"] = ["auto", "full", [0, 4000]]
    settings = {}
    for step in range(20):
        path = root / rng.choice(list(PETS)) / f"{rng.integers(1, 5)}.png"
        grey = noise([seed, step, 1], (9, 12))
        image = [None, grey, noise([seed, step, 2]), grey.astype(np.uint16) * (step + 2)][rng.integers(4)]
        path.unlink(missing_ok=True) if image is None else save(path, image, compress_level=step % 9)
        key = rng.choice(list(choices))
        settings[str(key)] = choices[key][rng.integers(len(choices[key]))]
        assert facts(root, **settings) == afresh(root, **settings)


def test_a_file_that_could_still_change_within_its_timestamp_is_not_trusted(root, decoded, monkeypatch):
    monkeypatch.setattr(file_index, "CLOCK_TICK", 10**15)
    opened(root), opened(root)
    assert len(decoded) == 24


def test_a_broken_file_is_named_each_time_and_the_rest_are_remembered(root, decoded):
    (root / "train/cat/0.png").write_bytes(b"cut")
    for _ in range(2):
        decoded.clear()
        with pytest.raises(InputError, match=r"cat/0\.png"):
            opened(root)
    assert len(decoded) == 1


def test_a_damaged_index_counts_as_none(root, cache):
    expected, rng = facts(root), np.random.default_rng(0)
    for attempt in range(30):
        for file in (cache / "index").iterdir():
            content = bytearray(file.read_bytes())
            content[at := rng.integers(len(content))] ^= 1 << rng.integers(8)
            file.write_bytes(content if attempt % 5 else content[: at + 1])
        assert facts(root) == expected


def test_launches_side_by_side_agree_and_leave_no_litter(root, cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(facts, [root] * 8)) == [afresh(root)] * 8
    assert [file.suffix for file in (cache / "index").iterdir()] == [".npz"] * 5  # and two of near copies


def test_a_cache_folder_that_cannot_be_written_is_mentioned(root, cache):
    cache.touch()
    opened(root, (notices := []).append)
    assert "ABLATE_CACHE_DIR" in notices[0]


def test_the_indexes_unused_for_longest_make_room(root, cache, decoded, monkeypatch):
    def decodes(fit):
        decoded.clear()
        opened(root, fit=fit, duplicates="exact")
        return bool(decoded)

    assert decodes("stretch") and decodes("pad")
    indexes = sorted((cache / "index").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    for seconds, file in enumerate(indexes):
        os.utime(file, (seconds, seconds))
    monkeypatch.setattr(file_index, "MAX_BYTES", sum(file.stat().st_size for file in indexes))
    assert not decodes("stretch")  # the older of the two, and now the later used
    assert decodes("crop")
    assert not decodes("stretch") and not decodes("crop") and decodes("pad")
