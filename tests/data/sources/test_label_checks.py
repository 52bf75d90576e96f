from itertools import combinations

import numpy as np
import pytest

from ablate.data.loading import open_dataset
from ablate.errors import InputError
from ablate.study.data import DataSpec
from tests.data.made_up import noise, npz, opened, save, sheet

TAGS = [["bars"], ["checks"], ["rings"], ["bars", "checks"], ["checks", "bars"], ["bars", "checks", "rings"]]
LAND = [" ".join(["clear", *more]) for count in range(3) for more in combinations(["road", "water", "farm"], count)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("labels")
    for at in range(172):
        save(root / f"{at}.png", noise(at))
    return root


def table(root, header, values, groups=False):
    values = list(values)
    rows = [f'{at}.png,"{values[at % len(values)]}"' + (f",{at // 2}" if groups else "") for at in range(172)]
    return sheet(root / "a.csv", f"path,{header}" + (",patient_id" if groups else ""), rows)


def refusal(source, **settings):
    with pytest.raises(InputError) as raised:
        opened(source, **settings)
    return str(raised.value)


@pytest.mark.parametrize(
    "labels",
    [
        *([joint.join(tags) for tags in TAGS] for joint in (" ", "+", " / ", " and ", "_", "-", ":")),
        LAND,
        list(map(str, TAGS)),
        ["0", "5", "0 5"],
        ["Cat", "Dog", "cat dog"],
        ["red fox", "grey wolf", "red fox grey wolf"],
    ],
)
def test_lists_of_tags_are_refused_in_one_line_that_has_the_way_out(root, labels):
    message = refusal(path := table(root, "labels", labels))
    assert "multi-label" in message and "`labels: classes`" in message and "\n" not in message
    assert opened(path, labels="classes").classes == sorted(labels)


@pytest.mark.parametrize("joint", ["|", ", ", ";"])
def test_rows_that_name_several_classes_are_counted_and_not_listed(root, joint):
    lines = refusal(table(root, "label", map(joint.join, TAGS))).splitlines()
    assert len(lines) == 2 and "line 5" in lines[1] and "as do 84 more rows" in lines[1]


@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("age", range(18, 61)),
        ("Age (years)", range(43)),
        ("age", [f"{age:03}Y" for age in range(18, 61)]),
        ("age", [*range(18, 61), "90+"]),
        ("label", range(18, 61)),
        ("label", [f"{age} years" for age in range(18, 61)]),
        ("target", range(1000, 9000, 37)),
        ("age", np.arange(172) / 4 + 18),
        ("label", np.arange(172) / 4 + 18),
        ("label", [f"{age / 4:.2f}".replace(".", ",") for age in range(4, 176)]),
    ],
)
def test_measurements_are_refused_in_one_line_that_does_not_blame_the_groups(root, header, values, groups):
    message = refusal(table(root, header, values, groups))
    assert "Regression is not supported" in message and "`labels: classes`" in message
    assert "\n" not in message and "group" not in message


def test_ages_are_refused_also_when_named_or_in_an_array_and_can_be_classes(root, tmp_path):
    assert "43 different numbers from 18 to 60" in refusal(table(root, "age", range(18, 61)), columns={"label": "age"})
    assert len(opened(root / "a.csv", labels="classes").classes) == 43
    path = npz(tmp_path / "a.npz", 86, train_labels=np.arange(86) % 43 + 18, val_labels=np.arange(7) + 18)
    assert "Regression" in refusal(path) and len(opened(path, labels="classes").classes) == 43
    with pytest.raises(InputError, match="Regression"):
        open_dataset(DataSpec(), datasets={"train": [(noise(at), 18 + at % 43) for at in range(86)]})


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("label", ["golden retriever", "labrador retriever", "retriever", "pug"]),
        ("label", [f"{rank} of {suit}" for rank in ("ace", "two", "ten") for suit in ("clubs", "hearts", "spades")]),
        ("label", ["tiger", "shark", "tiger shark", *(f"kind{at}" for at in range(20))]),
        ("label", ["mask", "no mask", "helmet", "no helmet"]),
        ("label", [f"{colour} {kind}".strip() for colour in ("", "red", "blue") for kind in ("car", "truck")]),
        ("label", ["north", "east", "north-east"]),
        ("label", ["A", "B", "AB", "A+", "B+"]),
        ("label", ["3+3", "3+4", "4+3", "4+4", "4+5", "5+4"]),
        ("label", range(43)),
        ("sign", range(1, 44)),
        ("label", range(1001, 1044)),
        ("label", range(3, 900, 37)),
        ("class", range(18, 61)),
        ("age_group", range(12)),
        ("age", [f"{at}0-{at}9" for at in range(12)]),
        ("label", [0.5, 1.5, 2.5]),
    ],
)
def test_names_with_spaces_and_class_numbers_are_classes(root, header, values):
    assert set(opened(table(root, header, values)).classes) == set(map(str, values))


def test_a_full_width_digit_is_another_spelling(root):
    assert "is spelt '1'" in refusal(path := table(root, "label", ["1", "2", "\N{FULLWIDTH DIGIT ONE}"]))
    assert len(opened(path, labels="classes").classes) == 3
