"""What is wrong with a study's design, as far as the file alone can tell."""

import math

from ablate.study.factors import Arms
from ablate.study.problems import Problems
from ablate.study.reading import ALTERNATIVES
from ablate.study.sections import MAX_TRIALS, AblationSpec, StudySpec
from ablate.study.space import Space

MAX_ARMS = 1000  # over all conditions
MAX_DATASETS = 64
AS_CONDITIONS = "a key of `data` can vary only in `space` beside named arms, which are then compared at each level"


def design_problems(spec: StudySpec, space: Space, arms: Arms) -> Problems:
    if problems := _misplaced_data_keys(space, arms):
        return problems
    if not (ablation := spec.ablation):
        trials = (spec.search.trials or 0) * _most_folds(spec, space) if spec.search else 0
        return _too_many_trials("search.trials", trials)
    problems = _shape_problems(spec, ablation, space) or _conflicts(ablation, space, arms)
    return problems or _size_problems(spec, ablation, space, arms)


def _misplaced_data_keys(space: Space, arms: Arms) -> Problems:
    places = [f"ablation.arms.{name}.{key}" for name in arms for key in arms[name] if key.startswith("data.")]
    for factor in space.factors:
        if any(key.startswith("data.") for key in (factor.key, *(each.key for each in factor.when))) and not arms:
            places.append(f"space.{factor.key}")
    return [(place, AS_CONDITIONS) for place in places]


def _shape_problems(spec: StudySpec, ablation: AblationSpec, space: Space) -> Problems:
    if ablation.resize and not any(map(ablation.match_of, [None, *ablation.arms])):
        return [("ablation.resize", "names what `match` changes, so add `match: flops` or `match: params`")]
    if ablation.design == "arms" and not ablation.arms:
        return [("ablation.design", "this design needs `arms`")]
    if ablation.arms and ablation.design not in ("arms", "cumulative"):
        return [("ablation.arms", f"named arms take the place of `design: {ablation.design}`, so remove one of them")]
    if not ablation.arms and not spec.space:
        return [("ablation", "nothing varies; add a `space`, or named `arms`")]
    problems = []
    for factor in space.factors:
        if ablation.arms and factor.when:
            problems.append((f"space.{factor.key}.when", "named arms are compared in each condition, so remove `when`"))
        if any(dimension.count == math.inf for dimension in factor.dimensions):
            problems.append((f"space.{factor.key}", "an ablation needs separate levels; use `choice`, or add a `step`"))
    return problems


def _conflicts(ablation: AblationSpec, space: Space, arms: Arms) -> Problems:
    problems, varied = [], {factor.key for factor in space.factors}
    if ablation.tune and ("train.lr" in varied or any("train.lr" in changes for changes in arms.values())):
        problems.append(("ablation.tune", "tuning picks train.lr, so it cannot also be a factor"))
    if len(plain := [name for name, changes in arms.items() if not changes]) > 1:
        problems.append((f"ablation.arms.{plain[1]}", f"changes nothing, and {plain[0]} is the baseline already"))
    elif plain and ablation.design == "cumulative" and plain[0] != next(iter(arms)):
        problems.append((f"ablation.arms.{plain[0]}", "changes nothing, so it names the baseline: put it first"))
    for name, changes in arms.items():
        for key in changes:
            for condition in varied & {key, ALTERNATIVES.get(key)}:
                problems.append((f"ablation.arms.{name}.{key}", f"`space` gives every arm its {condition}"))
    return problems


def _most_folds(spec: StudySpec, space: Space) -> int:
    levels = next((each.levels for each in space.dimensions if each.name == "data.folds"), [spec.data.folds])
    return max(level or 1 for level in levels)


def _size_problems(spec: StudySpec, ablation: AblationSpec, space: Space, arms: Arms) -> Problems:
    if arms:
        count = (1 + sum(1 for changes in arms.values() if changes)) * space.size  # the baseline need not be named
    else:
        count = space.size if ablation.design == "grid" else sum(Space((factor,)).size for factor in space.factors)
    if count > MAX_ARMS:
        over = " over all conditions" if ablation.arms and space.factors else ""
        return [("ablation.arms" if ablation.arms else "space", f"{count:,.0f} arms{over}; the limit is {MAX_ARMS:,}")]
    if (datasets := space.of_data.size) > MAX_DATASETS:
        return [("space", f"its keys of `data` give {datasets:,.0f} data sets; the limit is {MAX_DATASETS}")]
    seeds = ablation.max_seeds if ablation.seeds == "auto" else ablation.seeds
    return _too_many_trials("ablation.seeds", count * (seeds + len(ablation.first_rates(1))) * _most_folds(spec, space))


def _too_many_trials(key: str, trials: float) -> Problems:
    why = (
        f"the study comes to {trials:,.0f} trials, with all its arms, conditions and folds; the limit is {MAX_TRIALS:,}"
    )
    return [(key, why)] if trials > MAX_TRIALS else []
