"""Which columns of a label file hold the paths, the labels and the split. What is unclear is asked, never guessed."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from ablate.data.groups import may_group
from ablate.data.images.decoding import is_image
from ablate.data.names import SPLIT_NAMES, is_blank, name_key, plain_cell, words
from ablate.data.sources.label_checks import IF_CLASSES, why_no_classes
from ablate.data.sources.tables.text_table import LABEL_HEADERS, PATH_HEADERS, TextTable
from ablate.errors import InputError, suggest
from ablate.formatting import listed
from ablate.study.data import DataSpec

SPLIT_HEADERS = ("split", "subset", "set", "partition")
SPLIT_CELLS = SPLIT_NAMES | {"dev": "val"}
FLAG_WORDS = SPLIT_CELLS | {"holdout": "val", "heldout": "val", "eval": "val"}
FLAG_FILLER = re.compile(r"^(is|in|for|use[ds]?|part|of)*|(img|image|set|row|sample|example|split|data|flag)*$")
BOOLEANS = dict.fromkeys(["1", "true", "t", "yes", "y", "x"], True) | dict.fromkeys(
    ["0", "false", "f", "no", "n"], False
)
ROWS_PROBED = 30
LAST_LABEL_HEADERS = ("classid", "labelid", "categoryid", "choice")  # they yield to a column of the classes' names
LABEL_STUDIO_HEADERS = {"annotationid", "annotator", "createdat", "updatedat", "leadtime"}  # in all of its exports


class NoLabelColumn(InputError):
    """No column is plainly the label, as is usual for a contest's test images."""


@lru_cache(maxsize=1000)
def as_bool(cell: str) -> bool | None:
    number = re.fullmatch(r"([01])([.,]0*)?(e[-+]?0+)?", cell.lower())  # NumPy writes 1.000000e+00
    return BOOLEANS.get(number[1] if number else cell.lower())


def flag_meaning(header: str) -> str | None:
    """The split whose rows a true/false column of this name marks."""
    return FLAG_WORDS.get(FLAG_FILLER.sub("", name_key(header)))


class ColumnRoles:
    """Columns by position: `path`, `label` (several if one-hot), and `split` or `flags` by the split that they mark."""

    def __init__(
        self,
        table: TextTable,
        spec: DataSpec,
        names_a_file: Callable[[str], bool],
        classes: Sequence[str],
        splits: bool,
    ) -> None:
        """`classes` are those known from elsewhere. Without `splits`, every row is of one split."""
        self.table, self.header, self.spec = table, table.header, spec
        self.keys = list(map(name_key, table.header))
        # "Unnamed: 0" is the index that pandas writes.
        self.with_header = [at for at, key in enumerate(self.keys) if key and key != "unnamed0"]
        self.values = cache(lambda at: set(table.column(at)))
        self.split: int | None = None
        self.flags: dict[str, int] = {}
        self.label: list[int] = []
        if not table.rows and self._first_of(LABEL_HEADERS) is None:
            raise NoLabelColumn(f"{table.path} has no rows below its header")
        self.path = table.image_column if table.image_column is not None else self._path(names_a_file)
        self.label = self._named_label() or self._one_hot(self._unused())
        if splits:
            self._find_split()
        self.label = self.label or self._other_label(classes)
        self.groups = [at for at in self._unused() if may_group(self.header[at], spec.group)]
        self.ignored = [self.header[at] for at in self._unused() if at not in self.groups]

    def _unused(self) -> list[int]:
        used = {self.path, self.split, *self.label, *self.flags.values()}
        return [at for at in self.with_header if at not in used]

    def _find(self, name: str, role: str) -> int:
        for names, wanted in ((self.header, name), (self.keys, name_key(name))):
            if wanted in names:
                return self._only(names, wanted)
        if name.isdecimal() and 0 < int(name) <= len(self.keys):
            return int(name) - 1
        kind = NoLabelColumn if role == "label" else InputError
        raise kind(f"data.columns.{role}: {self.table.path} has no column {name!r}; {suggest(name, self.header)}")

    def _only(self, names: list[str], name: str) -> int:
        if names.count(name) > 1:
            self.table.refuse([f"two columns are named {name}"])
        return names.index(name)

    def _first_of(self, names: Sequence[str]) -> int | None:
        return next((self._only(self.keys, name) for name in names if name in self.keys), None)

    def _setting_for(self, role: str, at: int) -> str:
        name = self.header[at]
        written = name if re.fullmatch(r"\w[\w .-]*", name) else json.dumps(name, ensure_ascii=False)
        return f"`columns: {{{role}: {written}}}`"

    def _unclear(self, what: str, role: str, candidates: list[int]) -> str:
        first = (self.table.rows or [self.header])[0]
        shown = listed([f"{self.header[at]} ({first[at][:30]!r})" for at in candidates], 12)
        return (
            f"{self.table.path}: which column holds {what}? It could be: {shown}. "
            f"Say which under `data`, as in {self._setting_for(role, candidates[0])}"
        )

    def _path(self, names_a_file: Callable[[str], bool]) -> int:
        if self.spec.columns.path:
            return self._find(self.spec.columns.path, "path")
        if (at := self._first_of(PATH_HEADERS)) is not None:
            return at
        every = self.with_header or [0]
        rows = self.table.rows[:: max(1, len(self.table.rows) // ROWS_PROBED)]

        def mostly(test: Callable[[str], bool], at: int) -> bool:
            """Of different values, since a label of 0 or 1 names 0.jpg or 1.jpg."""
            return 2 * sum(map(test, {row[at] for row in rows})) > len(rows)

        found = [at for at in every if mostly(is_image, at)] or [at for at in every if mostly(names_a_file, at)]
        # With no file in reach, a lone id is still the path: the message is then about where the images lie.
        found = found or [at for at in every if self.keys[at] in ("id", "imageid", "imgid")]
        if len(found) != 1:
            hint = "" if found else "; if the images lie elsewhere, add `images: FOLDER` too"
            raise InputError(self._unclear("the images' paths or names", "path", found or every) + hint)
        return found[0]

    def _named_label(self) -> list[int]:
        if label := self.spec.columns.label:
            return [self._find(name, "label") for name in ([label] if isinstance(label, str) else label)]
        at = self._first_of([*LABEL_HEADERS, "labels", "classes"])
        return [] if at is None else [at]

    def _is_binary(self, at: int) -> bool:
        """A few other cells do not hide what the column is; they are refused with their lines."""
        cells = self.table.column(at)
        others = sum(as_bool(cell) is None for cell in cells if cell)
        return others <= max(1, len(cells) // 20) and any(as_bool(cell) is not None for cell in self.values(at))

    def _one_hot(self, among: list[int]) -> list[int]:
        binary = list(filter(self._is_binary, among))
        # Beside other classes a column named train is the vehicle; beside `test` alone it is the split.
        if len(binary) < 2 or all(flag_meaning(self.header[at]) for at in binary):
            return []
        marks = [sum(as_bool(row[at]) is True for at in binary) for row in self.table.rows]
        if max(marks) > 1 or marks.count(0) > max(1, len(marks) // 20):
            return []
        if rivals := [at for at in among if at not in binary and self._could_be_classes(at)]:  # beside male and female
            names = ", ".join(self.header[at] for at in binary)
            raise NoLabelColumn(f"{self._unclear('the labels', 'label', rivals)}, or `columns: {{label: [{names}]}}`")
        return binary

    def _could_be_classes(self, at: int) -> bool:
        values = {cell.lower() for cell in self.values(at)}
        repeated = 1 < len(values) <= len(self.table.rows) / 2 and not self._is_measurement(at)
        return repeated and not values <= SPLIT_CELLS.keys() and not self._is_identifier(at)

    def _other_label(self, classes: Sequence[str]) -> list[int]:
        left = [at for at in self._unused() if any(self.values(at))]
        if set(self.keys) >= LABEL_STUDIO_HEADERS:  # its column of labels has whatever name the project gave it
            left = [at for at in left if self.keys[at] not in {*LABEL_STUDIO_HEADERS, "id", "agreement"}]
        try:
            return self._label_by_content(left, classes)
        except NoLabelColumn:
            if len(named := [at for at in left if self.keys[at] in LAST_LABEL_HEADERS]) == 1:
                return named
            raise

    def _label_by_content(self, left: list[int], classes: Sequence[str]) -> list[int]:
        if classes and len(found := [at for at in left if set(map(plain_cell, self.values(at))) <= set(classes)]) == 1:
            return found
        if len(self.table.class_columns) == 1:
            return self.table.class_columns
        left = [at for at in left if not self._is_identifier(at)] or [
            at for at in left if set(words(self.header[at])) & {*LABEL_HEADERS, "species"}
        ]
        left = [at for at in left if not all(cell.lower() in SPLIT_CELLS for cell in self.values(at))]
        if one_hot := self._one_hot(left):
            return one_hot
        if len(left) > 1 and all(map(self._is_binary, left)):
            return left  # the rows that do not mark one class are named when they are read
        if len(left) == 1 and not self._is_measurement(left[0]):
            return left
        if len(left) == 1 and (cause := why_no_classes(self.table.column(left[0]), self.header[left[0]])):
            raise NoLabelColumn(
                f"{self.table.path}: the column {self.header[left[0]]} holds {cause}. "
                f"{IF_CLASSES}, with {self._setting_for('label', left[0])}"
            )
        if not (left := left or self._unused()):
            raise NoLabelColumn(f"{self.table.path} has no column of labels; it needs a header such as path,label")
        likely = [at for at in self._unused() if set(words(self.header[at])) & set(LABEL_HEADERS)]  # as class_id is
        left.sort(key=lambda at: not self._could_be_classes(at))
        raise NoLabelColumn(self._unclear("the labels", "label", list(dict.fromkeys(likely + left))))

    def _is_identifier(self, at: int) -> bool:
        return any(may_group(self.header[at], setting) for setting in ("auto", self.spec.group))

    def _is_measurement(self, at: int) -> bool:
        values = {plain_cell(cell) for cell in self.values(at) if not is_blank(cell)}
        fractions = any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in values)
        return fractions or len(values) > max(20, len(self.table.rows) / 2)

    def _find_split(self) -> None:
        given = self.spec.columns
        named = {split: getattr(given, split) for split in ("train", "val", "test")}
        self.flags = {split: self._find(name, split) for split, name in named.items() if name}
        if self.flags or (given.split or "").lower() == "none":
            return
        at = self._find(given.split, "split") if given.split else self._first_of(SPLIT_HEADERS)
        if at is None:
            self.split = self._split_by_content()
        elif not self._is_binary(at):
            self.split = at
        elif meaning := flag_meaning(self.header[at]):
            self.flags = {meaning: at}
        else:
            raise self._unclear_flag(at)
        if at is None and self.split is None and self.spec.checks_layout:
            self._find_flags()

    def _split_by_content(self) -> int | None:
        """Under any header, a column of train, val and test is still the split: ignoring it would train on them."""
        cells = {at: {cell.lower() for cell in self.values(at)} for at in range(len(self.keys))}
        named = {
            at: {SPLIT_NAMES.get(cell) for cell in values} - {None}
            for at, values in cells.items()
            if at != self.path and at not in self.label
        }
        found = [at for at in named if len(named[at]) > 1]
        if self.spec.checks_layout:  # as in train and holdout; the unknown name is then refused with its line
            found += [at for at in named if named[at] and self._looks_like_a_split(at, len(cells[at]))]
        return found[0] if found else None

    def _looks_like_a_split(self, at: int, values: int) -> bool:
        """Whether a column that holds one split's name is no column of classes, where train is the vehicle."""
        if not self.label:
            return values == 2 and len(self._unused()) > 1
        rows = {(*(row[each] for each in self.label), row[at]) for row in self.table.rows}
        return 1 < values <= 3 and len(rows) > len({row[:-1] for row in rows})

    def _find_flags(self) -> None:
        for at in self._unused():
            meaning, named = flag_meaning(self.header[at]), set(words(self.header[at]))
            # In a longer name, test is more often a diagnostic one.
            if not (meaning or named & FLAG_WORDS.keys() - {"test", "valid"}) or not self._is_binary(at):
                continue
            marked = sum(as_bool(cell) is True for cell in self.table.column(at))
            if marked in (0, len(self.table.rows)):
                continue
            # True of most rows, `valid` more likely means sound.
            if not meaning or meaning in self.flags or ("valid" in named and 2 * marked > len(self.table.rows)):
                raise self._unclear_flag(at)
            self.flags[meaning] = at

    def _unclear_flag(self, at: int) -> InputError:
        return InputError(
            f"{self.table.path}: which rows does the true/false column {self.header[at]} mark? Under `data`, add "
            f"{self._setting_for('train', at)} or {self._setting_for('val', at)}, "
            "or `columns: {split: none}` if it is no split"
        )
