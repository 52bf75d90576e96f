"""The conditions in which an ablation's named arms are compared: their levels, their order, and their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ablate.analysis.trials import hashable
from ablate.formatting import setting, short_names
from ablate.store.records import Arm, Manifest

LOCATIONS = ("data.source", "data.root", "data.factory", "data.images", "model.weights", "train.teacher")
MERE_NAMES = ("data.seed",)  # numbers that have no order


def manifests_by_dataset(manifest: Manifest) -> dict[str | None, Manifest]:
    """For each data set that the study has now."""
    return {each: manifest.on(each) for each in dict.fromkeys(arm.dataset for arm in manifest.arms) or [None]}


def other_test_names(manifest: Manifest) -> list[str]:
    return list(dict.fromkeys(name for part in manifests_by_dataset(manifest).values() for name in part.other_tests))


def level_of(arm: Arm, key: str) -> Any:
    return hashable(arm.condition.get(key))


def levels(manifest: Manifest, key: str) -> list[Any]:
    """In the study file's order."""
    return list(dict.fromkeys(level_of(arm, key) for arm in manifest.arms))


def condition_keys(manifest: Manifest) -> list[str]:
    """Those with several levels."""
    keys = dict.fromkeys(key for arm in manifest.arms for key in arm.condition)
    return [key for key in keys if len(levels(manifest, key)) > 1]


def variants(manifest: Manifest) -> dict[str, list[Arm]]:
    """Each named arm in all conditions, the baseline first. Empty where there are no conditions."""
    found = defaultdict(list)
    for arm in manifest.arms if condition_keys(manifest) else ():
        found[arm.variant or arm.name].append(arm)
    return dict(found)


def lines_along(key: str, arms: Iterable[Arm]) -> list[list[Arm]]:
    """Of one named arm: those in which `key` applies, grouped by their other conditions."""
    lines = defaultdict(list)
    for arm in arms:
        if level_of(arm, key) is not None:
            lines[tuple(level_of(arm, other) for other in arm.condition if other != key)].append(arm)
    return list(lines.values())


def _baseline_lines(manifest: Manifest, key: str) -> list[list[Arm]]:
    baselines = (arm for arm in manifest.arms if arm.against == arm.name)
    return [line for line in lines_along(key, baselines) if len(line) > 1]


def _changes_flops(lines: list[list[Arm]]) -> bool:
    return bool(lines) and all(len({arm.flops for arm in line}) == len(line) for line in lines)


def ordered_levels(manifest: Manifest, key: str) -> list[Any]:
    """Numbers from the least, and lists or presets by the baseline's FLOPs. Empty for a key that has no order."""
    found = [level for level in levels(manifest, key) if level is not None]
    if key in MERE_NAMES or not (lines := _baseline_lines(manifest, key)):
        return []
    if all(type(level) in (int, float) for level in found):
        return sorted(found)
    is_shape = key == "model.preset" or any(isinstance(level, tuple) for level in found)
    whole = next((line for line in lines if len(line) == len(found)), None)
    if not (is_shape and whole and _changes_flops(lines)):
        return []
    return [level_of(arm, key) for arm in sorted(whole, key=lambda arm: arm.flops)]


def ordered_keys(manifest: Manifest) -> dict[str, list[Any]]:
    return {key: order for key in condition_keys(manifest) if (order := ordered_levels(manifest, key))}


def size_key(manifest: Manifest) -> str | None:
    """Of the ordered keys that change the baseline's FLOPs, the one with most levels."""
    sizes = {
        k: len(order) for k, order in ordered_keys(manifest).items() if _changes_flops(_baseline_lines(manifest, k))
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def level_names(manifest: Manifest, key: str) -> dict[Any, str]:
    """A file or a folder goes by its last part, or by as many as tell the levels apart."""
    names = {level: setting(level) for level in levels(manifest, key)}
    if key not in LOCATIONS:
        return names
    parts = {level: re.findall(r"[^/\\]+", name) or [name] for level, name in names.items()}
    for kept in range(1, max(map(len, parts.values())) + 1):
        short = {level: "/".join(each[-kept:]) for level, each in parts.items()}
        if len(set(short.values())) == len(short):
            return short
    return names


class Namer:
    """Short names for a run's conditions, its data sets, and sets of its arms."""

    def __init__(self, manifest: Manifest) -> None:
        self.arms, self.keys = {arm.name: arm for arm in manifest.arms}, short_names(condition_keys(manifest))
        self.levels = {key: level_names(manifest, key) for key in self.keys}
        self._variants = variants(manifest)

    def variant(self, arm: Arm) -> str:
        return arm.variant if arm.variant and self.keys else arm.name

    def level(self, arm: Arm, key: str) -> str:
        return self.levels[key][level_of(arm, key)]

    def condition(self, arm: Arm, keys: Iterable[str] | None = None) -> str:
        """As in `embed_dim=16, fraction=0.1`."""
        return ", ".join(f"{self.keys[key]}={self.level(arm, key)}" for key in (self.keys if keys is None else keys))

    def datasets(self) -> dict[str | None, str]:
        """By a record's `dataset`. The name is empty where there is only one."""
        firsts = {arm.dataset: arm for arm in reversed(self.arms.values())}
        order = list(dict.fromkeys(arm.dataset for arm in self.arms.values()))
        if len(order) < 2:
            return {order[0] if order else None: ""}
        keys = [key for key in self.keys if key.startswith("data.")]
        names = {dataset: self.condition(firsts[dataset], keys) for dataset in order}
        return names if len(set(names.values())) == len(names) else {each: firsts[each].name for each in order}

    def conditions(self, arms: Sequence[Arm]) -> list[str]:
        """Where these of one named arm are, without the keys whose levels are all among them."""
        everywhere, keys = self._variants[self.variant(arms[0])], list(self.keys)
        for key in self.keys:
            rest = [other for other in keys if other != key]
            kept = {self.condition(arm, rest) for arm in arms}
            if sum(self.condition(arm, rest) in kept for arm in everywhere) == len(arms):
                keys = rest
        return list(dict.fromkeys(self.condition(arm, keys) for arm in arms))

    def several(self, names: Sequence[str]) -> str:
        """These arms, in few words."""
        if not self.keys:
            return "; ".join(names)
        words = []
        for variant, everywhere in self._variants.items():
            if arms := [arm for arm in everywhere if arm.name in names]:
                words += [", ".join(filter(None, [variant, where])) for where in self.conditions(arms)]
        return "; ".join(words)
