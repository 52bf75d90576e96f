import re
import unicodedata

import pytest

from ablate.data.loading import open_test
from ablate.data.sources.tables.image_finder import ImageFinder
from ablate.errors import InputError
from tests.data.made_up import files, folder, opened, outcome, sheet, spec

CLEAN = "path,label,split\n" + "".join(
    f"{split}/{name}/{index}.png,{name},{split}\n"
    for split in ("train", "val", "test")
    for name in ("café", "big dog")
    for index in range(2)
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    counts = {f"{split}/{name}": 2 for split in ("train", "val", "test") for name in ("café", "big dog")}
    return folder(tmp_path_factory.mktemp("images"), counts)


def written(root, text, encoding="utf-8"):
    (path := root / "labels.csv").write_bytes(text.encode(encoding))
    return path


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "quoted": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Our images,,\n\n" + CLEAN,
    "headers": CLEAN.replace("path,label,split", "File Name,CLASS,Split").replace(",val\n", ",Validation\n"),
    "split under another name": CLEAN.replace(",split", ",usage"),
    "more columns": each_line(lambda line: ",".join(["", *reversed(line.split(",")), "note", ""])),
    "sorted another way": "\n".join([CLEAN.splitlines()[0], *reversed(CLEAN.splitlines()[1:])]),
    "joined to itself": CLEAN + CLEAN,
    "spaces in a label": CLEAN.replace(",big dog", ",big \tdog", 1),
    "no header": CLEAN.split("\n", 1)[1],
    "other headers": "Our images, 2024\n" + CLEAN.replace("path,label,split", "Bild,Tier,Teil"),
    "no extensions": CLEAN.replace(".png", ""),
    "bare names": re.sub(r"\w+/[\w ]+/", "", CLEAN),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_sheet_saved_any_way_equals_the_folder(root, form):
    data = opened(path := written(root, SAVED[form]))
    assert data.classes == ["big dog", "café"]
    assert data.fingerprint == opened(root).fingerprint
    assert open_test(spec(path), data).labels.tolist() == [0, 0, 1, 1]


def test_without_a_split_column_validation_is_held_out(root):
    text = each_line(lambda line: line.rsplit(",", 1)[0]).replace("train/", f"{root}/train/")
    data = opened(written(root, text.replace(",café", ",10.0", 1).replace(",café", ",10").replace(",big dog", ",2")))
    assert data.classes == ["2", "10"]
    assert (len(data.train), len(data.val)) == (10, 2)


def test_a_class_of_one_image_is_pointed_out(root):
    notices = []
    opened(written(root, CLEAN.replace(",café,test", ",cafe,train", 1)), notices.append)
    assert "may be misspelt: 'cafe'" in notices[0]


def test_a_search_needs_no_test_label_or_file(root):
    data = opened(path := written(root, CLEAN + "gone.png,,test\n"))
    with pytest.raises(InputError, match="line 14: no label"):
        open_test(spec(path), data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("".join(line.split(",")[0] + "\n" for line in CLEAN.splitlines()), "no column of labels"),
        ("path,label\n", "no training rows"),
        ("path,label,label\n", "two columns are named label"),
        (CLEAN + "a.png,café,train\nb.png,café,train\n", "line 14: no file 'a.png'.*\n.*line 15: no file 'b.png'"),
        (CLEAN + "x" * 5000 + ",café,train\n", "line 14: no file"),
        (CLEAN + "test/café/0.png,café,trian\n", "line 14: unknown split 'trian'; did you mean train"),
        (CLEAN + "test/café/0.png,café\n", "line 14: unknown split ''"),
        (CLEAN + "test/café/0.png,#N/A,train\n", "line 14: no label"),
        (CLEAN + "test/café/0.png,Café,train\n", "line 14: 'Café' is spelt 'café' on line 2"),
        (CLEAN + "train/café/0.png,big dog,train\n", "line 14: .* on line 2; multi-label"),
        (CLEAN + "test/café/0.png,café|big dog,train\n", "line 14: .*multi-label"),
        (CLEAN + "test/café/0.png,big_dog,train\n", "line 14: 'big_dog' is spelt 'big dog'"),
        (CLEAN + "test/café/0.png,café\0,train\n", "line 14: .*control character"),
        (CLEAN + "a,b.png,café,train\n", "line 14: more cells"),
        (CLEAN.replace(",café,train", ',"café,train', 1), "line 2: .*quotation mark"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_faulty_sheet_is_refused_with_the_line(root, text, cause):
    with pytest.raises(InputError, match=cause):
        opened(written(root, text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_fix(root, encoding):
    with pytest.raises(InputError, match="save it as 'CSV UTF-8'"):
        opened(written(root, CLEAN, encoding))


def test_a_csv_equals_the_folder(photos, folder_outcome, tmp_path):
    rows = [f"{path},{path.parent.name},{split}" for split in ("test", "train") for path in files(photos, split)]
    assert outcome(spec(sheet(tmp_path / "a.csv", "path,label,split", rows))) == folder_outcome


@pytest.mark.parametrize("cell", ["{file}", "/home/me/{name}/{inner}{file}"])
@pytest.mark.parametrize("inner", ["", "images/"])
def test_a_row_is_not_compared_with_its_namesake_in_every_class(tmp_path, monkeypatch, cell, inner):
    root, tried, fits = folder(tmp_path, {f"c{at}/{inner}": 2 for at in range(30)}), [], ImageFinder._fits
    monkeypatch.setattr(ImageFinder, "_fits", lambda *arguments: tried.append(1) or fits(*arguments))
    rows = [f"{cell},{{name}}".format(name=f"c{at // 2}", inner=inner, file=f"{at % 2}.png") for at in range(60)]
    path = sheet(root / "a.csv", "path,label", rows)
    if inner and cell == "{file}":
        with pytest.raises(InputError, match=r"(?s)line 51: '1.png' could be c0/images/1.png.*10 more"):
            opened(path)
    else:
        assert opened(path).fingerprint == opened(root, exclude="a.csv").fingerprint
    assert len(tried) == 60
