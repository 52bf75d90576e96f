"""An ablation's arms, resized where `match` asks for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ablate.analysis.formatting import setting, short_names
from ablate.errors import InvalidSettings
from ablate.models.family import Architecture
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.registry import declared_options
from ablate.store.records import Arm
from ablate.study.model import MAX_WIDTH
from ablate.study.problems import Problems
from ablate.study.reading import value_at
from ablate.study.sections import AblationSpec
from ablate.study.space import Space
from ablate.study.study import Study

MAX_ARMS = 1000


@dataclass(frozen=True)
class PlannedArm:
    name: str
    changes: dict[str, Any]
    candidate: Candidate
    baseline: bool = False
    resized: dict[str, Any] = field(default_factory=dict)
    mismatch: float | None = None
    tuned_lr: float | None = None

    def at_lr(self, planner: Planner, lr: float) -> "PlannedArm":
        candidate = planner.candidate(self.changes | self.resized | {"train.lr": lr})
        return replace(self, candidate=candidate, tuned_lr=lr)

    def stored(self, pending: str | None = None) -> Arm:
        found = self.candidate
        return Arm(
            name=self.name,
            baseline=self.baseline,
            factors=found.factors,
            key=found.key,
            function_key=found.function_key,
            flops=found.flops,
            params=found.params,
            resized=self.resized,
            mismatch=self.mismatch,
            tuned_lr=self.tuned_lr,
            pending=pending,
        )


def baseline_factors(study: Study) -> dict[str, Any]:
    sections = study.spec.model_dump(mode="json", include={"model", "train"})
    sections["model"]["options"] = declared_options() | sections["model"]["options"]
    return {key: value_at(sections, key) for key in study.factors}


def plan_arms(planner: Planner) -> list[PlannedArm]:
    """The baseline, then the other arms. An invalid arm is an error: a table with a silent gap would mislead."""
    study, ablation = planner.study, planner.study.spec.ablation
    assert ablation
    _refuse_conflicts(study, ablation)
    base, problems = baseline_factors(study), Problems()
    short, arms = short_names(study.factors), []
    named = {name: changes for name, changes in study.arms.items() if changes}
    first = next((name for name, changes in study.arms.items() if not changes), None)
    entries = [(first, {}), *named.items()] if study.arms else [(None, c) for c in ({}, *_changes(study, ablation))]
    for name, changes in entries:
        shown = {key: value for key, value in changes.items() if ablation.design == "grid" or value != base[key]}
        label = name or ", ".join(f"{short[key]}={setting(value)}" for key, value in shown.items()) or "baseline"
        try:
            arms.append(PlannedArm(label, changes, planner.candidate(changes), baseline=not changes))
        except InvalidSettings as error:
            where = f"ablation.arms.{name}." if name and changes else "space."
            problems += [(where + k if k in changes else k, f"{why} (arm {label})") for k, why in error.problems]
    if problems:
        raise study.document.error(problems)
    arms = arms if first else _with_one_baseline(arms, ablation)
    if len(arms) < 2:
        raise study.document.error([("space", "every arm is the baseline, so there is nothing to compare")])
    if len({arm.name for arm in arms}) < len(arms):
        raise study.document.error([("ablation", "two arms have the same name; rename one, or space the levels out")])
    if ablation.match:
        arms = _matched(planner, arms, ablation.match)
    try:
        for arm in arms if isinstance(ablation.tune, tuple) else ():
            arm.at_lr(planner, min(ablation.first_rates(arm.candidate.train.lr)))
    except InvalidSettings as error:
        raise study.document.error([("ablation.tune", why) for _, why in error.problems]) from None
    return arms


def _refuse_conflicts(study: Study, ablation: AblationSpec) -> None:
    problems = []
    if ablation.tune and "train.lr" in study.factors:
        problems.append(("ablation.tune", "tuning picks train.lr, so it cannot also be a factor"))
    if len(plain := [name for name, changes in study.arms.items() if not changes]) > 1:
        problems.append((f"ablation.arms.{plain[1]}", f"changes nothing, and {plain[0]} is the baseline already"))
    sizes = [Space((factor,)).size for factor in study.space.factors]
    if (count := study.space.size if ablation.design == "grid" else sum(sizes)) > MAX_ARMS:
        problems.append(("space", f"{count:,.0f} arms; the limit is {MAX_ARMS:,}"))
    if problems:
        raise study.document.error(problems)


def _changes(study: Study, ablation: AblationSpec) -> Iterator[dict[str, Any]]:
    spaces = [study.space] if ablation.design == "grid" else [Space((factor,)) for factor in study.space.factors]
    return (space.values(point) for space in spaces for point in space.points())


def _with_one_baseline(arms: list[PlannedArm], ablation: AblationSpec) -> list[PlannedArm]:
    """Where no arm names the baseline, one that repeats its settings stands for it."""
    baseline, *others = arms
    same = [arm for arm in others if arm.candidate.key == baseline.candidate.key]
    twin = next((arm for arm in same if arm.candidate.factors == baseline.candidate.factors), None)
    if ablation.design == "one_at_a_time":
        return [baseline, *(arm for arm in others if arm.candidate.factors != baseline.candidate.factors)]
    if twin := twin or next(iter(same if ablation.design == "grid" else ()), None):
        return [replace(twin, baseline=True), *(arm for arm in others if arm is not twin)]
    return arms


def _matched(planner: Planner, arms: list[PlannedArm], measure: str) -> list[PlannedArm]:
    target = getattr(arms[0].candidate, measure)

    def excess(candidate: Candidate) -> float:
        return float(getattr(candidate, measure) / target - 1)

    # Arms that compute the same function get the same size, or a gap between them would look like a finding.
    sizes: dict[Architecture, dict[str, Any]] = {}
    matched = []
    for arm in arms:
        if (function := arm.candidate.architecture.function()) not in sizes:
            sizes[function] = _closest_size(planner, arm, excess)
        candidate = planner.candidate(arm.changes | sizes[function])
        matched.append(replace(arm, candidate=candidate, resized=sizes[function], mismatch=excess(candidate)))
    return matched


def _closest_size(planner: Planner, arm: PlannedArm, excess: Callable[[Candidate], float]) -> dict[str, Any]:
    """The change to the family's resizable key that brings the arm closest to the baseline, if any does."""
    key = arm.candidate.architecture.resizable
    assert key
    if key in planner.study.factors:
        raise planner.study.document.error(
            [("ablation.match", f"matching resizes {key}, so it cannot also be a factor")]
        )
    best, gap = {}, excess(arm.candidate)
    start, growing = value_at({"model": arm.candidate.model.model_dump()}, key), gap < 0
    for size in range(start + 1, MAX_WIDTH + 1) if growing else range(start - 1, 0, -1):
        try:
            resized = excess(planner.candidate(arm.changes | {key: size}))
        except InvalidSettings:
            continue
        if abs(resized) < abs(gap):
            best, gap = {key: size}, resized
        if (resized >= 0) == growing:
            break
    return best


def idle_arm_factors(study: Study, arms: list[PlannedArm]) -> list[str]:
    """Factors for which any two arms that differ in nothing else are the same trial."""

    def idle(key: str) -> bool:
        groups: dict[str, list[str]] = {}
        for arm in arms:
            groups.setdefault(repr(arm.candidate.factors | {key: None}), []).append(arm.candidate.key)
        compared = [keys for keys in groups.values() if len(keys) > 1]
        return bool(compared) and all(len(set(keys)) == 1 for keys in compared)

    return list(filter(idle, study.factors))
