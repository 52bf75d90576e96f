"""Which Parquet files make up each split, by their names alone."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from ablate.data.names import split_in, words
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

OF_TOTAL = re.compile(r"(.*?)[-_.]?(\d+)[-_]of[-_](\d+)(?:[-_.].*)?")  # train-00000-of-00002, and perhaps a hash
COUNTED = re.compile(r"(\D*?)[-_.]?(\d+)")  # train-0, or 0000
NUMBERING = re.compile(r"([-_.][0-9a-f]*\d[0-9a-f]*|[-_.][a-f]{4}(?=-)|\d)+(\.[a-z]+)?$")
FIRST_YEAR = 1900  # train_2019 and train_2021 are no shards
# The hub's further names, each with the splits that it can stand for. The hub itself takes the first.
HUB_NAMES = {"dev": ("val",), "eval": ("test", "val"), "evaluation": ("test", "val")}


def files_by_split(files: Sequence[PurePath], spec: DataSpec) -> dict[str | None, list[PurePath]]:
    """Files, given from their data set's folder, by the split in their names or their folders' names."""
    shared = len(PurePath(os.path.commonpath([file.parent for file in files])).parts)  # these tell no files apart
    innermost = {_first_split(reversed(file.parts)) for file in files} - {None}
    disputed = spec.parquet_splits == "checked" and any(
        len(set(map(split_in, file.parts[shared:])) - {None}) > 1 for file in files
    )
    # A split that is saved by itself gets the name train, whatever it is. Then only its folder can tell.
    by_folder = disputed and len(innermost) == 1
    splits, subsets = defaultdict(list), set()
    found = {file: _first_split(file.parts[shared:] if by_folder else reversed(file.parts)) for file in files}
    by_hub_name = _by_hub_names(found, shared) if spec.hub_splits and any(found.values()) else {}
    for file, split in (found | by_hub_name).items():
        splits[split].append(file)
        if file in by_hub_name:
            subsets.add("/".join(part for part in file.parent.parts if not _names_a_split(part)))
        elif split:
            subsets.add(
                "/".join(part for part in file.parent.parts if not split_in(part) or (disputed and not by_folder))
            )
    if len(subsets) > 1:
        folders, source = sorted(subsets, key=lambda name: (not name, name)), spec.source.rstrip("/")
        raise InputError(
            f"{source} holds several data sets: {listed([name or '.' for name in folders])}. "
            f"Choose one, as in `source: {source}/{folders[0]}`"
        )
    return splits


def _by_hub_names(found: dict[PurePath, str | None], shared: int) -> dict[PurePath, str]:
    """Of the files that have no split yet. Such a name takes only a split that has no files under another."""
    named: dict[PurePath, str] = {}
    left = {file: words("/".join(file.parts[shared:])) for file, split in found.items() if not split}
    for name, meanings in HUB_NAMES.items():
        taken = {*found.values(), *named.values()}
        if split := next((each for each in meanings if each not in taken), None):
            named = {file: split for file in left if name in left[file]} | named
    return named


def _names_a_split(name: str) -> bool:
    return bool(split_in(name) or HUB_NAMES.keys() & words(name))


def _first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_in, names)), None)


def require_one_whole_split(files: Sequence[PurePath], split: str, spec: DataSpec) -> None:
    if spec.parquet_splits == "checked":
        _refuse_look_alikes(files, split, spec.source)
    if spec.shards == "all" and not spec.source.lower().endswith(".parquet"):  # a file given by name is meant alone
        _refuse_gaps(files, spec.source)


def _refuse_look_alikes(files: Sequence[PurePath], split: str, source: str) -> None:
    kinds = {tuple(filter(_names_a_split, [*file.parent.parts, _series(file) + "*"])) for file in files}
    if len(kinds) > 1:
        kept, *others = sorted(kinds, key=lambda kind: (len("".join(kind)), kind))
        left_out = list(dict.fromkeys(next((part for part in kind if part not in kept), kind[-1]) for kind in others))
        raise _several_splits(source, split, ["/".join(kind) for kind in (kept, *others)], left_out)
    # Each shard has a number, so train.parquet is a whole split, and train_2.parquet beside it is another.
    unnumbered = [file.name for file in files if file.stem == _series(file) and _names_a_split(file.stem)]
    if unnumbered and len(files) > len(unnumbered):
        raise _several_splits(source, split, [file.name for file in files], unnumbered[:1])


def _several_splits(source: str, split: str, names: list[str], left_out: list[str]) -> InputError:
    return InputError(
        f"{source} has several {split} splits: {listed(names)}. Under `data`, keep one, as with "
        f"`exclude: {json.dumps(left_out, ensure_ascii=False)}`, or join them with `parquet_splits: pooled`"
    )


def _series(file: PurePath) -> str:
    """What the names of one split's shards share."""
    return match[1] if (match := OF_TOTAL.fullmatch(file.stem)) else NUMBERING.sub("", file.stem)


def _refuse_gaps(files: Sequence[PurePath], source: str) -> None:
    series: dict[PurePath, list[tuple[str, int]]] = defaultdict(list)  # each shard's number, and the total or 0
    for file in files:
        if match := OF_TOTAL.fullmatch(file.stem):
            series[file.parent / f"{match[1]}*"].append((match[2], int(match[3])))
        elif match := COUNTED.fullmatch(file.stem):
            series[file.parent / f"{match[1]}*"].append((match[2], 0))
    for name, shards in series.items():
        numbers, totals = {int(number) for number, _ in shards}, {total for _, total in shards}
        from_zero = any(number.startswith("0") for number, _ in shards)
        if totals == {0} and not from_zero and (len(shards) == 1 or min(numbers) >= FIRST_YEAR):
            continue
        total = max(totals)
        counts_from_one = 0 not in numbers and (total or 1) in numbers
        first = 1 if counts_from_one else 0
        count = total or max(numbers) + 1 - first
        if len(totals) > 1 or len(numbers) < len(shards):
            fault = "are of several versions of the split. Remove the old ones"
        elif lacking := count - len(numbers):
            example = next(number for number in range(first, first + count + 1) if number not in numbers)
            fault = f"lack {lacking:,} of their {count:,} shards, first number {example}. Fetch the rest"
        else:
            continue
        raise InputError(
            f"the files {name} in {source} {fault}, or add `shards: any` under `data` to use them as they are"
        )
