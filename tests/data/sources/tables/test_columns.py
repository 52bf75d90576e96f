"""Label files as contests and labelling tools ship them."""

import re

import pytest

from ablate.data.description import describe
from ablate.errors import InputError
from tests.data.made_up import folder, noise, opened, save, sheet, spec

NAMES = ["bus", "car", "train"]


@pytest.fixture
def root(tmp_path):
    """Both folders number their images from 0."""
    return folder(tmp_path, {"train": 12, "test": 12})


def one_hot(at):
    return ",".join(str(int(at % 3 == each)) for each in range(3))


def table(root, header, row, name="a.csv"):
    return sheet(root / name, header, [row.format(at, NAMES[at % 3], one_hot(at), at % 3, at < 9) for at in range(12)])


def counts(source, **settings):
    found = describe(spec(source, **settings))[1]
    assert found["test_problems"] == []
    return [split["images"] for split in found["splits"].values()]


@pytest.mark.parametrize(
    ("header", "row", "settings"),
    [
        ("id,breed", "{0},{1}", {}),
        ("id;diagnosis", "{0}.0;{1}", {}),
        (",image_id,label", "{0},{0}.png,{1}", {}),
        ("class id,filepaths,labels,data set", "{3},train/{0}.png,{1},train", {}),
        ("filename, bus, car, train", "{0}.png,{2}", {}),
        ("image,bus,car,train,age", "{0},{2},4{0}", {}),
        (None, "{0},{1}", {}),
        (None, "{0}.png {1}", {}),
        ("a,b,c", "{0},{3},{1}", {"columns": {"label": "C"}}),
        ("path,name,label,kind", "x,{0},{3},{1}", {"columns": {"path": "name", "label": "kind"}}),
        (None, "{0}.png,{3},{1}", {"columns": {"path": 1, "label": 3}}),
        ("id,bus,car,train,blurred", "{0},{2},{4}", {"columns": {"label": NAMES}}),
        ("id,label,is_train", "{0},{1},{4}", {"columns": {"split": "none"}}),
        ("id,patient_id,kind", "{0},P{3},{1}", {"group": "none"}),
        ("id,label", "{0},{1}", {"images": "train/"}),
        ("path,label", "/kaggle/input/traffic/train/{0}.png,{1}", {}),
        ("image,label", "C:\\uploads\\{0}.png,{1}", {"images": "train"}),
    ],
)
def test_each_form_equals_the_plain_one(root, header, row, settings):
    expected = opened(table(root, "path,label", "train/{0}.png,{1}", "plain.csv"))
    assert opened(table(root, header, row), **settings).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("header", "cells", "settings", "expected"),
    [
        ("is_training_img", ("1", "0"), {}, [9, 3]),
        ("is_valid", ("FALSE", "TRUE"), {}, [9, 3]),
        ("Holdout", ("", "x"), {}, [9, 3]),
        ("isTest", ("no", "yes"), {}, [6, 3, 3]),
        ("train,test", ("1.0,0.0", "0.0,1.0"), {}, [6, 3, 3]),
        ("usage", ("train", "dev"), {}, [9, 3]),
        ("in_train", ("1", "0"), {"columns": {"split": "in_train"}}, [9, 3]),
        ("reserved", ("0", "1"), {"columns": {"val": "reserved"}}, [9, 3]),
    ],
)
def test_rows_that_a_column_holds_out_are_never_trained_on(root, header, cells, settings, expected):
    rows = [f"train/{at}.png,{NAMES[at % 3]},{cells[at >= 9]}" for at in range(12)]
    path = sheet(root / "a.csv", f"id,kind,{header}", rows)
    assert counts(path, **settings) == expected
    trained = {image.transpose(1, 2, 0).tobytes() for image in opened(path, **settings).train.images}
    assert trained <= {noise([0, at]).tobytes() for at in range(9)}


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("id,species,family", "{0},{1},{3}", r"which column holds the labels.*`columns: \{label: species\}`"),
        ("id,kind,young,adult,old", "{0},{1},{2}", r"label: kind\}`, or `columns: \{label: \[young, adult, old\]"),
        ("path,width,height,ClassId,label_id", "{0}.png,2{0},8,{3},{3}", r"`columns: \{label: ClassId\}`"),
        ("id,age", "{0},{0}.5", "age holds .* different numbers"),
        ("left,right,label", "{0}.png,{0}.png,{1}", r"`columns: \{path: left\}`"),
        ("id,label", "x{0},{1}", r"(?s)`images: FOLDER`.*line 2: no file 'x0'"),
        ("id,a,b,c,d", "{0},{2},{4}", "line 2: a, d are all marked; multi-label"),
        ("id,label,split", "{0},{1},{4}", r"`columns: \{train: split\}`"),
        ("id,label,not_for_training", "{0},{1},{4}", r"`columns: \{val: not_for_training\}`"),
        ("id,label,valid", "{0},{1},{4}", r"`columns: \{split: none\}`"),
    ],
)
def test_what_is_unclear_is_asked(root, header, row, cause):
    with pytest.raises(InputError, match=cause):
        opened(table(root, header, row))


@pytest.mark.parametrize(
    ("header", "row", "stray", "cause"),
    [
        ("id,label,is_train", "{0},{1},{4}", "3,bus,?", "line 14: is_train is '?'"),
        ("id,bus,car,train", "{0},{2}", "3,n/a,0,0", "line 14: bus is 'n/a'"),
        ("id,label", "{0},{1}", "3,bus.", "line 14: 'bus.' is spelt 'bus'"),
    ],
)
def test_a_stray_cell_is_named_and_does_not_hide_its_column(root, header, row, stray, cause):
    (path := table(root, header, row)).write_text(path.read_text() + stray)
    with pytest.raises(InputError, match=re.escape(cause)):
        opened(path)


def test_an_unknown_name_beside_train_is_not_trained_on(root):
    rows = [f"{at},{NAMES[at % 3]},{'train' if at < 9 else 'later'}" for at in range(12)]
    with pytest.raises(InputError, match="line 11: unknown split 'later'"):
        opened(sheet(root / "a.csv", "id,label,usage", rows))


def test_a_name_in_two_folders_is_asked_about_and_a_missing_one_takes_no_namesake(root):
    path = table(folder(root, {"thumbnails": 12}), "id,label", "{0},{1}")
    with pytest.raises(InputError, match=r"'0' could be thumbnails/0\.png, train/0\.png; choose with `images: "):
        opened(path)
    (root / "train/5.png").unlink()
    for settings in ({"images": str(root / "train")}, {"exclude": "thumb*"}):
        with pytest.raises(InputError, match="line 7: no file '5'"):
            opened(path, **settings)
    save(root / "train/5.bmp", noise(5)), save(root / "train/5.png", noise(6))
    with pytest.raises(InputError, match=r'exclude: "\*\.png"'):
        opened(path, images="train")


def test_a_path_in_another_splits_folder_takes_no_namesake(root):
    with pytest.raises(InputError, match=r"no file '/data/test/0\.png'"):
        opened(table(root, "path,label", "/data/test/{0}.png,{1}"), images="train")


def test_images_may_lie_in_several_folders(tmp_path):
    for at in range(12):
        save(tmp_path / f"part_{at % 2}/{at}.jpg", noise(at))
    assert counts(table(tmp_path, "image_id,dx", "{0},{1}")) == [9, 3]


def test_a_label_file_in_each_split_folder(root):
    for split in ("train", "valid", "test"):
        table(folder(root, {"train": 12, "test": 12, "valid": 12}) / split, "filename,bus,car,train", "{0}.png,{2}")
    assert counts(root) == [12, 12, 12]


@pytest.mark.parametrize(("header", "row", "expected"), [("id", "{0}", [9, 3]), ("id,label", "{0},{1}", [9, 3, 12])])
@pytest.mark.parametrize("suffix", ["", "_images"])
def test_label_files_beside_the_split_folders(tmp_path, suffix, header, row, expected):
    root = folder(tmp_path, {f"train{suffix}": 12, f"test{suffix}": 12})
    table(root, "id,label", "{0},{1}", "train.csv"), table(root, header, row, "test.csv")
    table(root, "id,label", "{0},bus", "sample_submission.csv")
    assert counts(root) == expected


def test_class_folders_for_training_and_a_label_file_for_validation(tmp_path):
    root = folder(tmp_path, {f"train/{name}/images": 2 for name in NAMES} | {"val/images": 12, "test/images": 2})
    table(root / "val", None, "{0}.png\t{1}\t0\t{3}\t63\t63", "val_annotations.txt")
    (root / "words.txt").write_text("bus\ta large vehicle\n")
    assert counts(root) == [6, 12]
    assert sorted(opened(root).val.labels) == [0] * 4 + [1] * 4 + [2] * 4


def test_of_several_label_files_the_user_chooses(root):
    table(root, "id,label", "{0},{1}"), table(root, "id,label", "{0},{3}", "b.csv")
    with pytest.raises(InputError, match=r"a\.csv, b\.csv. Give one"):
        opened(root)
    assert opened(root, exclude=["b.csv"]).classes == NAMES


def test_a_class_id_is_the_label_unless_a_column_names_the_classes(root):
    assert list(opened(table(root, "Width,Height,ClassId,Path", "2{0},3{0},{3},train/{0}.png")).classes) == list("012")
    assert list(opened(table(root, "ClassId,kind,Path", "{3},{1},train/{0}.png")).classes) == NAMES


@pytest.mark.parametrize(
    ("label", "url", "place"),
    [
        ("choice", "/data/upload/4/", "media/upload/4"),
        ("vehicle", "http://localhost:8080/data/upload/4/", "images"),
        ("choice", "/data/local-files/?d=my%20photos/", "my photos"),
    ],
)
def test_label_studios_export_needs_no_hint(tmp_path, label, url, place):
    folder(tmp_path, {place: 12})
    expected = opened(table(tmp_path, "path,label", place + "/{0}.png,{1}", "plain.csv"))
    header = f"annotation_id,annotator,{label},created_at,id,image,lead_time,updated_at"
    export = table(tmp_path, header, "{0},1,{1},2024-03-01T10:{0}Z,10{0}," + url + "{0}.png,2.{0},2024-03-01T10:{0}Z")
    assert opened(export).fingerprint == expected.fingerprint


@pytest.mark.parametrize(("place", "digits"), [(".", 5), ("train", 5), (".", 2)])
def test_ids_that_have_lost_their_zeros_find_their_files(tmp_path, place, digits):
    for at in range(12):
        save(tmp_path / place / f"{at:0{digits}}.png", noise(at))
    expected = opened(table(tmp_path, "id,label", f"{{0:0{digits}}},{{1}}", "plain.csv"))
    assert opened(table(tmp_path, "id,label", "{0},{1}")).fingerprint == expected.fingerprint
    save(tmp_path / place / "0001.png", noise(99))
    with pytest.raises(InputError, match="the id 1 has lost its leading zeros"):
        opened(tmp_path / "a.csv")


def test_a_missing_image_is_not_replaced_by_a_namesake_with_zeros(root):
    (root / "train/1.png").rename(root / "train/01.png")
    with pytest.raises(InputError, match="line 3: no file '1'"):
        opened(table(root, "id,label", "{0},{1}"), images="train")
