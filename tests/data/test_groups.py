import re

import numpy as np
import pytest

from ablate.data.description import describe
from ablate.data.loading import open_dataset, open_test
from ablate.errors import InputError
from tests.data.made_up import accuracy, folder, noise, npz, opened, save, sheet, spec


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Four noisy shots of each of 40 scenes, whose labels say nothing of them."""
    root = tmp_path_factory.mktemp("lesions")
    for at in range(160):
        save(root / f"{at:03}.png", noise(at // 4) // 2 + noise([1, at]) // 6)
    return root


def table(root, header, cells=lambda at: f"L{at // 4}"):
    return sheet(
        root / "a.csv", f"path,label,{header}", [f"{at:03}.png,{at // 4 % 2},{cells(at)}" for at in range(160)]
    )


def scenes(split):
    return {int(path[-7:-4]) // 4 for path in split.images.tolist()}


def test_a_header_in_the_plural_groups_too(root):
    assert opened(table(root, "patient_ids")).group == "patient_ids"


def test_a_named_column_goes_before_a_name_in_the_paths(tmp_path):
    for at in range(40):
        save(tmp_path / f"patient_{at // 2}-{at}.png", noise(at))
    rows = [f"patient_{at // 2}-{at}.png,{at // 4 % 2},P{at // 4}" for at in range(40)]
    data = opened(sheet(tmp_path / "a.csv", "path,label,PatientID", rows), group="PatientID")
    assert (data.group, set(np.unique(data.val.groups, return_counts=True)[1])) == ("PatientID", {4})


def test_shots_of_one_scene_do_not_pass_for_skill(root):
    notices = []
    data = opened(path := table(root, "lesion_id"), notices.append, val_fraction=0.4)
    assert data.group == "lesion_id"
    assert "lesion_id" in notices[0]
    leaky = opened(path, group="none", val_fraction=0.4)
    assert accuracy(data)[0] < 0.7 < 0.8 < accuracy(leaky)[0]
    assert leaky.group is leaky.val.groups is None


@pytest.mark.parametrize("header", ["PatientID", "patient", "Subject No.", "video_name", "StudyInstanceUID", "cow_id"])
def test_an_identifier_is_used_unasked(root, header):
    data = opened(table(root, header), cache_bytes=1, fraction=0.5)
    assert data.group == header
    assert not scenes(data.train) & scenes(data.val)
    assert np.bincount(data.val.labels).tolist() == [8, 8]
    pairs = {
        (int(path[-7:-4]) // 4, n) for s in (data.train, data.val) for path, n in zip(s.images, s.groups, strict=True)
    }
    assert len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})
    assert data.val.groups.dtype == np.int64


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("image_id", str),
        ("class_id", lambda at: at // 4 % 2),
        ("camera_id", lambda at: at % 3),
        ("annotator_id", lambda at: at % 13),
        ("person", lambda at: at % 2),
        ("group", lambda at: ["treated", "control"][at % 2]),
        ("patient_age", lambda at: at // 4),
        ("patient_id", lambda at: ""),
    ],
)
def test_other_columns_are_no_groups(root, header, cells):
    assert opened(table(root, header, cells)).group is None


def test_a_column_that_only_may_be_a_group_is_mentioned_and_takes_nothing_from_the_users_splits(root):
    notices = []
    data = opened(table(root, "camera_id,is_val", lambda at: f"{at % 11},{at >= 120}"), notices.append)
    assert (data.group, len(data.val)) == (None, 40) and "`group: camera_id`" in notices[-1]


@pytest.mark.parametrize("header", ["scan_id", "case"])
def test_a_scan_is_a_group_although_its_slices_differ_in_class(root, header):
    assert opened(table(root, header, lambda at: at // 8)).group == header


def test_any_column_can_be_named_and_a_wrong_name_is_refused(root):
    assert opened(table(root, "Farm"), group="farm").group == "Farm"
    with pytest.raises(InputError, match="no column 'frm'"):
        opened(table(root, "Farm"), group="frm")


def test_of_two_identifiers_the_wider_is_used_and_crossing_ones_are_asked_about(root):
    assert opened(table(root, "lesion_id,case_id", lambda at: f"{at // 4},{at // 8}")).group == "case_id"
    with pytest.raises(InputError, match="`group: "):
        opened(table(root, "lesion_id,case_id", lambda at: f"{at // 4},{at % 7}"))


def test_spellings_of_one_group_are_one_and_blanks_are_none(root):
    def cells(at):
        return ["", "N/A"][at % 2] if at < 8 else [f"{at // 4}", f"{at // 4}.0", f" {at // 4} "][at % 3]

    data = opened(table(root, "patient_id", cells))
    assert len({*data.train.groups, *data.val.groups}) == 8 + 38


def test_too_few_groups_are_refused_with_the_way_out(root):
    with pytest.raises(InputError, match=r"too few values of video.*group: none"):
        opened(table(root, "video", lambda at: "ab"[at // 4 % 2]))


def test_a_group_that_spans_the_users_splits_is_reported_and_not_scored(root):
    def cells(at):
        return f"L{at // 4},{'train' if at < 102 else 'val' if at < 131 else 'test'}"

    notices, path = [], table(root, "patient_id,split", cells)
    data, found = describe(spec(path), notices.append)
    test = open_test(spec(path), data)
    assert (len(data.train), len(data.val), len(test)) == (102, 27, 28)
    assert [found["splits"][split]["groups"] for split in ("train", "val", "test")] == [26, 7, 7]
    assert not set(test.groups) & {*data.train.groups, *data.val.groups}
    assert [notice.rpartition(" ")[2] for notice in notices[1:]] == ["L25.", "L32."]
    with pytest.raises(InputError, match="every patient_id of the validation split"):
        opened(table(root, "patient_id,split", lambda at: f"L{at // 4},{'train' if at % 4 else 'val'}"))


@pytest.mark.parametrize(("name", "group"), [("Patient_{}", "auto"), ("visit {}", "folder")])
def test_folders_can_be_groups(tmp_path, name, group):
    data = opened(folder(tmp_path, {f"{at % 2}/{name.format(at)}": 3 for at in range(8)}), group=group, cache_bytes=1)
    train, val = ({path.rpartition(b"/")[0] for path in split.images.tolist()} for split in (data.train, data.val))
    assert (len(train), len(val), train & val) == (6, 2, set())
    rows = [f"{path.relative_to(tmp_path)},{path.parts[-3]}" for path in tmp_path.glob("*/*/*")]
    assert opened(sheet(tmp_path / "a.csv", "path,label", rows), group=group).fingerprint == data.fingerprint


@pytest.mark.parametrize("name", ["person{0}/person{0}_{1}.png", "{0}/video_{1}.png"])
def test_a_class_or_a_files_number_is_no_group(tmp_path, name):
    for at in range(8):
        save(tmp_path / name.format(at % 2, at // 2), noise(at))
    assert opened(tmp_path).group is None


def test_an_array_can_hold_the_groups(tmp_path):
    data = opened(npz(tmp_path / "a.npz", 24, val_images=None, val_labels=None, train_patient_id=np.arange(24) // 3))
    assert (data.group, len(data.val), len(set(data.val.groups))) == ("patient_id", 3, 1)


def patients(root, odd, name="patient_{}_{}.png", split=""):
    for at in range(200):
        save(root / split / "ab"[at // 10 % 2] / name.format(at // 10, at % 10), noise(at))
    for at, path in enumerate(odd):
        save(root / path, noise([at, 1]))
    return root


def patients_in(split):
    return {int(match[1]) for path in split.images.tolist() if (match := re.search(rb"/patient_(\d+)[_/]", path))}


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    "odd",
    [
        ["b/scan.png"],
        ["a/0.png"],  # the first of all
        ["a/lesion_1.png", "a/subject_1_a.png", "a/subject_1_b.png", "a/subject_2.png"],
        [f"{'ab'[at % 2]}/IM-{at}.png" for at in range(300)],
    ],
)
def test_odd_file_names_leave_the_others_grouped(tmp_path, odd, as_table):
    source = patients(tmp_path, odd, "patient_{0}_lesion_{0}{1}.png")
    if as_table:
        rows = [f"{path.relative_to(source)},{path.parent.name}" for path in source.glob("*/*")]
        source = sheet(source / "a.csv", "path,label", rows)
    data = opened(source, cache_bytes=1, val_fraction=0.3)
    assert data.group == "patient_id"
    assert patients_in(data.val) and not patients_in(data.train) & patients_in(data.val)
    assert len(data.train) + len(data.val) == 200 + len(odd)


def test_an_odd_name_hides_no_patient_that_spans_the_users_splits(tmp_path):
    names = "0.png", "patient_2_x.png", "patient_77_x.png"
    patients(tmp_path, [f"{split}/a/{name}" for split in ("val", "test") for name in names], split="train")
    data = opened(tmp_path, cache_bytes=1)
    assert (len(data.val), patients_in(data.val), len(open_test(spec(tmp_path), data))) == (2, {77}, 1)


def test_a_few_names_in_paths_do_not_displace_a_column(tmp_path):
    names = ["person_1_a.png", "person_1_b.png", "person_2.png", *(f"{at}.png" for at in range(37))]
    rows = [f"{save(tmp_path / name, noise(at)).name},{at // 4 % 2},{at // 4}" for at, name in enumerate(names)]
    assert opened(sheet(tmp_path / "a.csv", "path,label,lesion_id", rows)).group == "lesion_id"


def test_a_run_that_needed_every_path_named_keeps_its_split(tmp_path):
    root = patients(tmp_path, ["b/scan.png"])
    assert opened(root, group_paths="all").fingerprint == opened(root, group="none").fingerprint


@pytest.mark.parametrize("split", ["val", "test"])
def test_one_file_for_each_patient_hides_none_that_spans_the_users_splits(tmp_path, split):
    for at in range(20):
        save(tmp_path / "train" / "ab"[at % 2] / f"patient_{at}.png", noise(at))
    for at in range(17, 22):
        save(tmp_path / split / "ab"[at % 2] / f"patient_{at}_later.png", noise([at, 1]))
    notices = []
    assert describe(spec(tmp_path), notices.append)[1]["splits"][split]["images"] == 5
    (notice,) = notices
    assert "3 of 5" in notice and "`group: patient_in_path`" in notice
    assert describe(spec(tmp_path, group="patient_in_path"))[1]["splits"][split]["images"] == 2
    describe(spec(tmp_path, group="none"), notices.append)
    assert notices == [notice]


@pytest.mark.parametrize("as_dataset", [False, True])
def test_patients_in_paths_that_are_not_grouped_unasked_are_mentioned(tmp_path, as_dataset):
    """In folders each has a file in either class, as if the files were numbered. A `Dataset` gives two in one."""
    names = [f"{'ab'[at // 2 % 2 if as_dataset else at % 2]}/patient_{at // 2}_{at % 2}.png" for at in range(40)]
    rows = [(save(tmp_path / name, noise(at)), name[0]) for at, name in enumerate(names)]
    notices, datasets = [], {"train": rows} if as_dataset else None
    assert open_dataset(spec(tmp_path), notices.append, datasets=datasets).group is None
    assert "`group: patient_in_path`" in notices[0]
    data = open_dataset(spec(tmp_path, group="patient_in_path", cache_bytes=1), datasets=datasets)
    assert patients_in(data.val) and not patients_in(data.train) & patients_in(data.val)


def test_an_array_that_is_not_taken_for_the_groups_is_mentioned(tmp_path):
    notices, path = [], npz(tmp_path / "a.npz", 24, val_images=None, val_labels=None, train_pid=np.arange(24) // 3)
    assert opened(path, notices.append).group is None and "`group: pid`" in notices[0]
    assert opened(path, group="pid").group == "pid"
    opened(npz(tmp_path / "short.npz", train_patient_id=np.arange(5)), notices.append)
    assert "short.npz: train_patient_id" in notices[1]
