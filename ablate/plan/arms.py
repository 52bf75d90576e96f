"""An ablation's arms, resized where `match` asks for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ablate.console import notify
from ablate.errors import InvalidSettings
from ablate.formatting import setting, short_names
from ablate.models.family import Architecture
from ablate.plan.candidate import Candidate
from ablate.plan.matching import closest_size, require_resizable
from ablate.plan.planner import Planner
from ablate.store.records import Arm
from ablate.study.problems import Problems
from ablate.study.reading import ALTERNATIVES, value_at
from ablate.study.sections import AblationSpec
from ablate.study.space import SELECTORS, Space
from ablate.study.study import NAMING_THE_BACKBONE, Study, all_settings
from ablate.study.train import LENGTH

MAX_ARMS = 1000
Changes = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class PlannedArm:
    name: str
    changes: dict[str, Any]
    candidate: Candidate
    baseline: bool = False
    against: str | None = None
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
            against=self.against,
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
    sections = all_settings(study.spec.model.model_dump(mode="json"), study.spec.train)
    return {key: value_at(sections, key) for key in study.factors}


def plan_arms(planner: Planner) -> list[PlannedArm]:
    """The baseline, then the other arms. An invalid arm is an error: a table with a silent gap would mislead."""
    study, ablation = planner.study, planner.study.spec.ablation
    assert ablation
    _refuse_conflicts(study, ablation)
    arms = _checked_arms(planner, ablation)
    for key in unused_factors(study, arms) if not study.arms else ():
        notify(f"No arm varies {key}, as it applies to none of them. A grid crosses it with the factors that it needs.")
    an_arm_names_the_baseline = not all(study.arms.values())
    if ablation.design != "cumulative" and not an_arm_names_the_baseline:
        arms = _with_one_baseline(arms, ablation)
    if _lengths(study):
        arms = _at_each_length(planner, arms)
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


def _checked_arms(planner: Planner, ablation: AblationSpec) -> list[PlannedArm]:
    study, arms, problems = planner.study, list[PlannedArm](), Problems()
    # Not at the file's own length, which `space` overrides, and which may be too short for an arm's warm-up.
    longest = {LENGTH: max(lengths)} if (lengths := _lengths(study)) else {}
    for name, own, changes in _entries(study, ablation):
        against = arms[-1].name if ablation.design == "cumulative" and arms else None
        try:
            candidate = planner.candidate(changes | longest)
            planner.dry_run(candidate)
            arms.append(PlannedArm(name, changes, candidate, baseline=not own, against=against))
        except InvalidSettings as error:
            where = f"ablation.arms.{name}." if study.arms else "space."
            problems += [(where + k if k in own else k, f"{why} (arm {name})") for k, why in error.problems]
    if problems:
        raise study.document.error(problems)
    return arms


def _refuse_conflicts(study: Study, ablation: AblationSpec) -> None:
    problems = []
    if ablation.tune and "train.lr" in study.factors:
        problems.append(("ablation.tune", "tuning picks train.lr, so it cannot also be a factor"))
    if len(plain := [name for name, changes in study.arms.items() if not changes]) > 1:
        problems.append((f"ablation.arms.{plain[1]}", f"changes nothing, and {plain[0]} is the baseline already"))
    elif plain and ablation.design == "cumulative" and plain[0] != next(iter(study.arms)):
        problems.append((f"ablation.arms.{plain[0]}", "changes nothing, so it names the baseline: put it first"))
    if study.space.factors:
        setting_it = [name for name, changes in study.arms.items() if LENGTH in changes]
        problems += [(f"ablation.arms.{name}.{LENGTH}", "`space` gives every arm its lengths") for name in setting_it]
    if (count := _count(study, ablation)) > MAX_ARMS:
        problems.append(("ablation.arms" if study.arms else "space", f"{count:,.0f} arms; the limit is {MAX_ARMS:,}"))
    if problems:
        raise study.document.error(problems)


def _count(study: Study, ablation: AblationSpec) -> float:
    if study.arms:
        return len(study.arms) * study.space.size
    return study.space.size if ablation.design == "grid" else sum(Space((f,)).size for f in study.space.factors)


def _lengths(study: Study) -> list[int]:
    """The values of `train.epochs` that `space` lists beside named arms."""
    return [point[LENGTH] for point in study.space.points()] if study.arms and study.space.factors else []


def _at_each_length(planner: Planner, arms: list[PlannedArm]) -> list[PlannedArm]:
    """Named arms, crossed with the lengths in `space`. The baseline is at the first."""
    crossed: list[PlannedArm] = []
    for length in _lengths(planner.study):
        for arm in arms:
            name, changes = f"{arm.name}, epochs={length}", arm.changes | {LENGTH: length}
            try:
                crossed.append(PlannedArm(name, changes, planner.candidate(changes), baseline=not crossed))
            except InvalidSettings as error:
                problems = [(f"space.{LENGTH}", f"{why} (arm {name})") for _, why in error.problems]
                raise planner.study.document.error(problems) from None
    return crossed


def _entries(study: Study, ablation: AblationSpec) -> Iterator[tuple[str, Changes, Changes]]:
    """From the baseline on: each arm's name, its own changes, and all that sets it apart from the baseline."""
    yield next((name for name, changes in study.arms.items() if not changes), "baseline"), {}, {}
    base, short, cumulative = baseline_factors(study), short_names(study.factors), ablation.design == "cumulative"
    spaces = [study.space] if ablation.design == "grid" else [Space((factor,)) for factor in study.space.factors]
    points = (("", space.values(point)) for space in spaces for point in space.points())
    before: Changes = {}
    seen = set()
    for name, own in study.arms.items() or points:
        changes = study.applicable(_on_top(study, before, own))
        own = {key: value for key, value in own.items() if key in changes}
        if not name:
            shown = {key: v for key, v in own.items() if ablation.design == "grid" or v != (base | before)[key]}
            if repr(changes) in seen or (cumulative and not shown):  # such as a level of a factor that does not apply
                continue
            name = ", ".join(f"{short[key]}={setting(value)}" for key, value in shown.items()) or "baseline"
        if own:
            seen.add(repr(changes))
            before = changes if cumulative else {}
            yield name, own, changes


def _on_top(study: Study, before: Changes, own: Changes) -> Changes:
    """A step that names another model keeps only the earlier changes to the recipe."""
    left_outside = any(before.get(key) for key in SELECTORS) and own.keys() & NAMING_THE_BACKBONE
    anew = bool(study.arms and (own.keys() & SELECTORS or left_outside))
    replaced = {*own, *map(ALTERNATIVES.get, own)}
    return {k: v for k, v in before.items() if k not in replaced and not (anew and k.startswith("model."))} | own


def unused_factors(study: Study, arms: list[PlannedArm]) -> list[str]:
    return [key for key in study.factors if not any(key in arm.changes for arm in arms)]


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

    require_resizable(planner.study, [arm.candidate for arm in arms])
    # Arms that compute the same function get the same size, or a gap between them would look like a finding.
    sizes: dict[Architecture, dict[str, Any]] = {}
    matched = []
    for arm in arms:
        if (function := arm.candidate.architecture.function()) not in sizes:
            sizes[function] = closest_size(planner, arm.changes, excess)
        candidate = planner.candidate(arm.changes | sizes[function])
        matched.append(replace(arm, candidate=candidate, resized=sizes[function], mismatch=excess(candidate)))
    return matched


def idle_arm_factors(study: Study, arms: list[PlannedArm]) -> list[str]:
    """Factors for which any two arms that differ in nothing else are the same trial."""

    def idle(key: str) -> bool:
        groups: dict[str, list[str]] = {}
        for arm in arms:
            groups.setdefault(repr(arm.candidate.factors | {key: None}), []).append(arm.candidate.key)
        compared = [keys for keys in groups.values() if len(keys) > 1]
        return bool(compared) and all(len(set(keys)) == 1 for keys in compared)

    return [key for key in study.factors if idle(key) or key in unused_factors(study, arms)]
