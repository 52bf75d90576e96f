import json
import re
from pathlib import PurePath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.data.description import describe
from ablate.data.sources.parquet_shards import require_one_whole_split
from ablate.errors import InputError
from ablate.study.defaults import defaults_to_record, with_run_defaults
from tests.data.made_up import NAMES, noise, opened, save, spec, write_parquet

ONLY = "-00000-of-00001"


def written(root, names):
    """The files hold 12, 15, 18, ... images."""
    for number, name in enumerate(names):
        images = [save(root / "i" / NAMES[at % 3] / f"{at}.png", noise([number, at])) for at in range(12 + 3 * number)]
        write_parquet(root / "data" / f"{name}.parquet", images)
    return root / "data"


def sizes(root, **settings):
    return [split["images"] for split in describe(spec(root, **settings))[1]["splits"].values()]


@pytest.mark.parametrize(
    "name",
    ["{}/train" + ONLY, "data/{}/train", "{}/data/train-0", "test/{}" + ONLY, "{0}/{0}", "{}/part-00000-9f3a.snappy"],
)
def test_each_split_is_read_from_its_own_files(tmp_path, name):
    assert sizes(written(tmp_path, map(name.format, ["train", "validation", "test"]))) == [12, 15, 18]


@pytest.mark.parametrize("names", [["data/train", "test/train"], ["train/train", "train/test", "test/train"]])
def test_folders_and_files_that_both_name_splits_are_several_data_sets(tmp_path, names):
    with pytest.raises(InputError, match="several data sets"):
        opened(written(tmp_path, names))


@pytest.mark.parametrize("name", ["{}" + ONLY, "{}", "{}/0000", "{}/train" + ONLY])
@pytest.mark.parametrize(
    ("splits", "left"),
    [(["train", "val", "train_noisy"], [12, 15]), (["train", "id_val", "ood_val"], [12, 15])],
)
def test_look_alike_splits_are_refused_with_a_line_that_works(tmp_path, name, splits, left):
    root = written(tmp_path, map(name.format, splits))
    with pytest.raises(InputError, match=r"several (train|val) splits") as raised:
        opened(root)
    assert sizes(root, exclude=json.loads(re.search(r"`exclude: (.*?)`", str(raised.value))[1])) == left


@pytest.mark.parametrize("other", ["train_2", "train2", "train" + ONLY])
def test_a_file_without_a_number_is_no_shard(tmp_path, other):
    root = written(tmp_path, ["train", other, "val"])
    with pytest.raises(InputError, match=r'several train splits.*`exclude: \["train.parquet"\]`'):
        opened(root)
    assert sizes(root, exclude="train.parquet") == [15, 18]
    assert sizes(root, parquet_splits="pooled") == [12 + 15, 18]


def test_look_alike_test_splits_stop_no_search_and_are_not_scored(tmp_path):
    found = describe(spec(written(tmp_path, ["train", "val", "id_test", "ood_test"])))[1]
    assert list(found["splits"]) == ["train", "val"] and "several test splits" in found["test_problems"][0]


def test_the_settings_of_earlier_runs_pool_what_is_there(tmp_path):
    root = written(tmp_path, ["train/train-00000-of-00004", "train/train_noisy", "test/train", "val/val"])
    assert sizes(root, parquet_splits="pooled", shards="any") == [12 + 15 + 18, 21]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train-00000-of-00004", "train-00002-of-00004"], "lack 2 of their 4 shards, first number 1"),
        (["train-00000-of-00002-ab12"], "lack 1 of their 2"),
        (["train", "val-00001-of-00002"], "lack 1 of their 2 shards, first number 0"),
        (["train/0000", "train/0002"], "lack 1 of their 3"),
        (["train_1", "train_3"], "lack 1 of their 3 shards, first number 2"),
        (["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], "several versions"),
        (["train-00000-of-00001-ab12", "train-00000-of-00001-cd34"], "several versions"),
    ],
)
def test_a_split_needs_each_of_its_shards_once(tmp_path, names, cause):
    with pytest.raises(InputError, match=f"{cause}.*`shards: any`"):
        opened(root := written(tmp_path, names))
    assert sum(sizes(root, shards="any")) == sum(12 + 3 * at for at in range(len(names)))


@pytest.mark.parametrize(
    "names",
    [
        ["train-1-of-2", "train-2-of-2"],
        ["train_2019", "train_2021"],
        ["train_224", "val"],
        ["train/cats", "train/dogs"],
        ["train_part1", "train_part2"],
        ["train-00000-of-00002-ab12", "train-00001-of-00002-cd34"],
    ],
)
def test_the_parts_of_one_split_are_joined(tmp_path, names):
    assert sum(sizes(written(tmp_path, names))) == 27


def test_a_shard_that_is_given_by_name_is_read_alone(tmp_path):
    assert sum(sizes(written(tmp_path, ["train-00001-of-00004"]) / "train-00001-of-00004.parquet")) == 12


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.booleans(), min_size=1, max_size=12).filter(any), st.integers(0, 1))
def test_shards_pass_only_if_all_are_there(present, first):
    files = [PurePath(f"train-{at:05}-of-{len(present):05}.parquet") for at, on in enumerate(present, first) if on]
    if all(present):
        require_one_whole_split(files, "train", spec("data"))
    else:
        with pytest.raises(InputError, match=f"lack {present.count(False)} of"):
            require_one_whole_split(files, "train", spec("data"))


@pytest.mark.parametrize("name", ["data/{}" + ONLY, "default/{}/0000"])
@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["train", "dev", "eval"], [12, 15, 18]),
        (["train", "dev", "test"], [12, 15, 18]),
        (["train", "eval", "test"], [12, 15, 18]),
        (["train", "eval"], [9, 3, 15]),
        (["train", "dev", "eval", "validation", "test"], [12, 21, 24]),
    ],
)
def test_dev_and_eval_name_the_splits_that_have_no_other_name(tmp_path, name, splits, expected):
    assert sizes(written(tmp_path, map(name.format, splits))) == expected


def test_a_run_from_before_that_still_leaves_dev_out(tmp_path):
    recorded = {key: value for key, value in defaults_to_record().items() if key != "data.hub_splits"}
    kept = with_run_defaults({}, recorded)["data"]
    assert sizes(written(tmp_path, ["train", "dev"]), **kept) == [9, 3]


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["train", "dev_easy", "dev_hard"], "several val splits"), (["a/train", "b/dev"], "several data sets")],
)
def test_dev_is_checked_as_any_split_is(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        opened(written(tmp_path, names))
