"""Which arm each arm of an ablation is compared with: as the study has it, or with another baseline."""

import math
from collections import defaultdict
from typing import Any

from ablate.analysis.conditions import ordered_keys, variants
from ablate.analysis.trials import hashable
from ablate.errors import InputError, suggest
from ablate.store.records import Arm, Manifest
from ablate.study.train import LENGTH


def design(manifest: Manifest) -> dict[str, Any]:
    return manifest.study.get("ablation") or {}


def baseline_first(manifest: Manifest) -> list[Arm]:
    return sorted(manifest.arms, key=lambda arm: not arm.baseline)


def varied_factors(manifest: Manifest) -> list[str]:
    arms = manifest.arms
    return [key for key in manifest.factors if any(arm.factors.get(key) != arms[0].factors.get(key) for arm in arms)]


def is_grid_of_lengths(manifest: Manifest) -> bool:
    """Whether each arm's reference is the baseline's settings at the arm's own training length."""
    factors = varied_factors(manifest)
    return design(manifest).get("design") == "grid" and LENGTH in factors and len(factors) > 1


def references(manifest: Manifest) -> dict[str, Arm | None]:
    """By name. A baseline is its own."""
    arms = baseline_first(manifest)
    if not is_grid_of_lengths(manifest):
        named = {arm.name: arm for arm in arms}
        return {arm.name: named[arm.against] if arm.against else arms[0] for arm in arms}
    alike = [arm for arm in arms if arm.factors == arms[0].factors | {LENGTH: arm.factors[LENGTH]}]
    at_length = {arm.factors[LENGTH]: arm for arm in reversed(alike)}  # a later arm may repeat the baseline
    return {arm.name: at_length.get(arm.factors[LENGTH]) for arm in arms}


def twins(manifest: Manifest) -> dict[str, Arm]:
    """By name, for an arm that computes the same function as its reference, or as an earlier arm with the same one."""
    against, found = references(manifest), {}
    firsts: dict[object, Arm] = {}
    for arm in baseline_first(manifest):
        if (reference := against[arm.name]) is None or reference is arm:
            continue
        if reference.function_key == arm.function_key:
            found[arm.name] = reference
        elif (twin := firsts.setdefault((arm.function_key, reference.function_key), arm)) is not arm:
            found[arm.name] = twin
    return found


def with_baseline(manifest: Manifest, name: str) -> Manifest:
    """As if the study compared every arm with this one. With conditions it is a named arm, and so in each of them."""
    if manifest.kind == "search":
        raise InputError(f"--baseline is for an ablation's arms, and {manifest.name} is a search")
    named = variants(manifest) or {arm.name: [arm] for arm in manifest.arms}
    if name not in named:
        raise InputError(f"--baseline {name}: {manifest.name} has no such arm; {suggest(name, named)}")
    if len(named[name]) < len({hashable(arm.condition) for arm in manifest.arms}):
        raise InputError(f"--baseline {name}: in some conditions another arm is the same model, and stands for it")
    arms = []
    for baseline in named[name]:
        others = [arm for arm in manifest.arms if arm.condition == baseline.condition and arm is not baseline]
        against = baseline.name if baseline.condition else None
        arms += [arm.model_copy(update={"against": against, "baseline": False}) for arm in (baseline, *others)]
    return manifest.model_copy(update={"arms": [arms[0].model_copy(update={"baseline": True}), *arms[1:]]})


def all_pairs(manifest: Manifest) -> int:
    """How many comparisons all baselines together allow, their summaries over conditions included."""
    by_length, functions = is_grid_of_lengths(manifest), defaultdict(set)
    for arm in manifest.arms:
        functions[hashable(arm.factors[LENGTH] if by_length else arm.condition)].add(arm.function_key)
    count = sum(math.comb(len(each), 2) for each in functions.values())
    if (named := variants(manifest)) and design(manifest).get("summaries", True):
        count += math.comb(len(named), 2) * (1 + len(ordered_keys(manifest)))
    return count
