"""Groups, such as a patient's images or a video's frames: which column holds them, and their numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from ablate.data.names import is_blank, name_key, plain_cell, words
from ablate.data.sources.source import LabelledImages, Notify
from ablate.errors import InputError, suggest
from ablate.formatting import listed
from ablate.study.data import DataSpec

PEOPLE = "patient|subject|participant|person"  # these contain every other kind of group
THINGS = "lesion|video|clip|case|study|series|exam|scan|eye|slide|specimen|sequence|group"
SUFFIX = "(?:id|uid|instanceuid|identifier|no|nr|num|number|name|code|key|index|idx)"
# Without a suffix, the other nouns are as often a category: a lesion's type, the treated group.
IDENTIFIER = re.compile(rf"(?:id)?(?:{PEOPLE}|video)s?(?:{SUFFIX}s?)?|(?:{THINGS}){SUFFIX}s?|id(?:{THINGS})")
NOUN = re.compile(f"(?:{THINGS})s?")
PATH_NOUNS = [*PEOPLE.split("|"), "video", "lesion"]
IN_A_PATH = re.compile(rf"(?<![a-z])({'|'.join(PATH_NOUNS)})[-_ ]?(?:id)?[-_ ]?(\d+)", re.IGNORECASE)
IF_ASKED = "_in_path"  # ends the name of a column from paths that `auto` only mentions
FEWEST_GROUPS = 10  # of a column that only may be an identifier
ONE_CLASS = 0.8  # of such a column's groups hold a single class
TURN_OFF = "to split by image, add `group: none` under `data`"


def may_group(header: str, setting: str) -> bool:
    """Whether a source should keep this column for `group_column` to look at."""
    if setting.lower() != "auto":
        return setting.lower() != "none" and name_key(header) == name_key(setting)
    key, parts = name_key(header), words(header)
    return bool(IDENTIFIER.fullmatch(key) or NOUN.fullmatch(key) or parts[-1:] == ["id"])


def names_a_group(header: str) -> bool:
    return bool(IDENTIFIER.fullmatch(name_key(header)))


def groups_in_paths(
    paths: Sequence[str], labels: Sequence[str], spec: DataSpec, split: str, has_columns: bool = False
) -> dict[str, list[str]]:
    """What paths say of groups: the `folder` that each file is in, and a name such as patient_12.

    Where the source `has_columns` of groups, a name in a few paths does not compete with them.
    """
    if spec.group.lower() == "folder":
        return {"folder": [path.rpartition("/")[0].rpartition("/")[2] for path in paths]}
    found = [IN_A_PATH.findall(path) for path in paths]
    counts = Counter(noun for pairs in found for noun in {name.lower() for name, _ in pairs})
    if spec.group_paths == "all":
        nouns = [noun for noun, count in counts.items() if count == len(paths)]
    elif split == "train":
        most = len(paths) if has_columns else max(counts.values(), default=0)
        nouns = [noun for noun, count in counts.items() if 2 * count > most]
    else:  # whichever training is grouped by
        nouns = PATH_NOUNS if counts else []
    columns = {}
    for noun in sorted(nouns):
        cells = [_name_in(pairs, noun) if pairs else "" for pairs in found]
        named = [(label, cell) for label, cell in zip(labels, cells, strict=True) if cell]
        if split != "train":
            columns[f"{noun}_id"] = cells
            if noun in counts:
                columns[noun + IF_ASKED] = cells
        elif len({label for label, _ in named}) < len(set(named)):  # it divides a class; else person_3 is the class
            may_number_files = len(set(named)) == len(named)
            columns[noun + (IF_ASKED if may_number_files else "_id")] = cells
    return columns


def _name_in(pairs: list[tuple[str, str]], noun: str) -> str:
    """The number after `noun`. A path without one goes by its widest other name, as subject_3 among patients does."""
    numbers = {name.lower(): number for name, number in pairs}
    return numbers.get(noun) or next((f"{name} {numbers[name]}" for name in PATH_NOUNS if name in numbers), "")


def group_column(train: LabelledImages, setting: str, notify: Notify) -> str | None:
    if setting.lower() == "none":
        return None
    if setting.lower() != "auto":
        # From the end, as the source's own columns follow those from its paths.
        if name := next((name for name in reversed([*train.columns]) if name_key(name) == name_key(setting)), None):
            return name
        raise InputError(f"data.group: the source has no column {setting!r}; {suggest(setting, ['auto', 'none'])}")
    groups = {name: number_groups(train, name, {}) for name in train.columns if _has_group_names(train, name)}
    by_header = [name for name in groups if names_a_group(name)]
    people = [name for name in by_header if re.search(PEOPLE, name_key(name))]
    unasked = [name for name in groups if not name.endswith(IF_ASKED)]
    by_content = [name for name in unasked if _like_individuals(name, groups[name], train.labels)]
    if not (candidates := people or by_header or by_content):
        for name, numbers in groups.items():
            if FEWEST_GROUPS <= numbers.max() + 1 < len(train) and not _within(train.labels, numbers):
                notify(f"Images share a {name}; to keep each in one split, add `group: {name}` under `data`.")
        return None
    name = min(candidates, key=lambda name: groups[name].max())
    if crossing := [other for other in candidates if not _within(groups[other], groups[name])]:
        raise InputError(
            f"{listed([name, *crossing])} look like identifiers, and group the images differently. Choose one with "
            f"`group: {name}` under `data`; {TURN_OFF}"
        )
    notify(f"Keeping each {name} in one split ({groups[name].max() + 1:,} groups); {TURN_OFF}.")
    return name


def columns_to_mention(part: LabelledImages, spec: DataSpec) -> list[str]:
    """Those from paths that `auto` leaves to the user."""
    return [name for name in part.columns if name.endswith(IF_ASKED) and spec.group.lower() == "auto"]


def mention_shared_names(
    train: LabelledImages, other: LabelledImages, split: str, spec: DataSpec, notify: Notify
) -> None:
    """Of splits without groups: patient_3 in both is one patient, or else each split numbers its own files."""
    for column in columns_to_mention(train, spec):
        known = set(group_names(train, column)) - {""}
        if shared := sum(name in known for name in group_names(other, column)):
            notify(
                f"The paths of {shared:,} of {len(other):,} {split} images name a {column.removesuffix(IF_ASKED)} "
                f"that is also in training. Unless that only numbers the files, add `group: {column}` under `data`."
            )


def _has_group_names(train: LabelledImages, column: str) -> bool:
    """A column named person or video may only say yes or no."""
    names = set(group_names(train, column)) - {""}
    flag = len(words(column)) == 1 and any(names <= pair for pair in ({"0", "1"}, {"true", "false"}, {"yes", "no"}))
    return bool(names) and not flag


def _like_individuals(column: str, groups: np.ndarray, labels: np.ndarray) -> bool:
    """Many small groups that give the class away. A camera or an annotator sees every class, and breeds are few."""
    sizes = np.bincount(groups)
    classes = np.bincount(np.unique(groups * (labels.max() + 1) + labels) // (labels.max() + 1))
    many = max(FEWEST_GROUPS, len(groups) ** 0.5 / 2) <= len(sizes) < len(groups)
    telling = many and (bool(NOUN.fullmatch(name_key(column))) or (classes[sizes > 1] == 1).mean() >= ONE_CLASS)
    return telling and not _within(labels, groups)


def group_names(part: LabelledImages, column: str) -> list[str]:
    """Each row's group, or "" where it has none."""
    if column not in part.columns:
        return [""] * len(part)
    return list(map(cache(_group_name), part.columns[column].tolist()))


def _group_name(cell: str) -> str:
    name = plain_cell(cell)
    return "" if is_blank(name) or name in ("-1", "None") else name.casefold()


def number_groups(part: LabelledImages, column: str, known: dict[str | int, int]) -> np.ndarray:
    """int64 [N]. `known` gains the new groups. A row without a name is a group of its own."""
    names = group_names(part, column)
    return np.array([known.setdefault(name or len(known), len(known)) for name in names], np.int64)


def _within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether the rows of each inner number share their outer one."""
    return len(np.unique(inner * (outer.max() + 1) + outer)) == len(np.unique(inner))
