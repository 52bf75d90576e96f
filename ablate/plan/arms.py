"""An ablation's arms, resized where `match` asks for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from ablate.console import notify
from ablate.errors import InvalidSettings
from ablate.formatting import distinct_tail, setting, short_names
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

Changes = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class PlannedArm:
    name: str
    changes: dict[str, Any]  # its condition's too
    candidate: Candidate
    planner: Planner  # of its data set
    baseline: bool = False
    against: str | None = None
    resized: dict[str, Any] = field(default_factory=dict)
    mismatch: float | None = None
    tuned_lr: float | None = None
    variant: str | None = None
    condition: dict[str, Any] = field(default_factory=dict)

    def at_lr(self, lr: float) -> "PlannedArm":
        candidate = self.planner.candidate(self.changes | self.resized | {"train.lr": lr})
        return replace(self, candidate=candidate, tuned_lr=lr)

    def stored(self, pending: str | None = None) -> Arm:
        found = self.candidate
        return Arm(
            name=self.name,
            baseline=self.baseline,
            against=self.against,
            variant=self.variant,
            condition=self.condition,
            dataset=found.dataset,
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


def plan_arms(*planners: Planner) -> list[PlannedArm]:
    """The baseline, then the other arms; and so for each condition, by the planner of its data set.

    An invalid arm is an error: a table with a silent gap would mislead.
    """
    study, arms = planners[0].study, list[PlannedArm]()
    ablation = study.spec.ablation
    assert ablation
    for condition in map(study.space.values, study.space.points()) if study.arms else [{}]:
        planner = next(each for each in planners if all(condition[k] == v for k, v in each.study.data_level.items()))
        own = _arms_in(planner, ablation, condition)
        arms += _named_for(condition, own, is_first=not arms) if condition else own
    if len({arm.name for arm in arms}) < len(arms):
        raise study.document.error([("ablation", "two arms have the same name; rename one, or space the levels out")])
    try:
        for arm in arms if isinstance(ablation.tune, tuple) else ():
            arm.at_lr(min(ablation.first_rates(arm.candidate.train.lr)))
    except InvalidSettings as error:
        raise study.document.error([("ablation.tune", why) for _, why in error.problems]) from None
    return arms


def _arms_in(planner: Planner, ablation: AblationSpec, condition: Changes) -> list[PlannedArm]:
    study, arms = planner.study, _checked_arms(planner, ablation, condition)
    for key in unused_factors(study, arms) if not study.arms else ():
        notify(f"No arm varies {key}, as it applies to none of them. A grid crosses it with the factors that it needs.")
    an_arm_names_the_baseline = not all(study.arms.values())
    if ablation.design != "cumulative" and not an_arm_names_the_baseline:
        arms = _with_one_baseline(arms, ablation)
    if len(arms) < 2 and not (condition and study.space.size > 1):
        raise study.document.error([("space", "every arm is the baseline, so there is nothing to compare")])
    if ablation.match and ablation.design == "grid" and len(study.factors) > 1:
        notify(
            f"`match` gives all {len(arms)} arms the baseline's {ablation.match}, so no factor of the grid changes a "
            "model's size. To compare at several sizes, name the `arms`, and keep only the sizes in `space`."
        )
    return _matched(planner, ablation, arms, condition)


def _checked_arms(planner: Planner, ablation: AblationSpec, condition: Changes) -> list[PlannedArm]:
    study, arms, problems = planner.study, list[PlannedArm](), Problems()
    for name, own, changes in _entries(study, ablation):
        against = arms[-1].name if ablation.design == "cumulative" and arms else None
        try:
            candidate = planner.candidate(changes | condition)
            planner.dry_run(candidate)
            arms.append(PlannedArm(name, changes | condition, candidate, planner, baseline=not own, against=against))
        except InvalidSettings as error:
            where = f"ablation.arms.{name}." if study.arms else "space."
            places = {key: where + key for key in own} | {key: f"space.{key}" for key in condition}
            full_name = _name_in(study, condition, name)
            problems += [(places.get(key, key), f"{why} (arm {full_name})") for key, why in error.problems]
    if problems:
        raise study.document.error(problems)
    return arms


def _name_in(study: Study, condition: Changes, variant: str) -> str:
    short = short_names(list(condition))
    return ", ".join([variant, *(f"{short[key]}={_level_name(study, key, level)}" for key, level in condition.items())])


def _level_name(study: Study, key: str, level: Any) -> str:
    if key not in ("data.source", "data.factory") or not level or not PurePath(level).is_absolute():
        return setting(level)
    return distinct_tail(level, (other for place, other in study.values_of(key) if place != key))


def _named_for(condition: Changes, arms: list[PlannedArm], is_first: bool) -> list[PlannedArm]:
    """Each is compared within its own condition, where the baseline is its own reference."""
    study = arms[0].planner.study
    return [
        replace(
            arm,
            name=_name_in(study, condition, arm.name),
            against=_name_in(study, condition, arm.against or arms[0].name),
            baseline=arm.baseline and is_first,
            variant=arm.name,
            condition=condition,
        )
        for arm in arms
    ]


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


def _matched(planner: Planner, ablation: AblationSpec, arms: list[PlannedArm], condition: Changes) -> list[PlannedArm]:
    baseline, measures = arms[0].candidate, {arm.name: ablation.match_of(arm.name) for arm in arms}
    if not any(measures.values()):
        return arms

    def excess(measure: str, candidate: Candidate) -> float:
        return float(getattr(candidate, measure) / getattr(baseline, measure) - 1)

    require_resizable(planner.study, [baseline, *(arm.candidate for arm in arms[1:] if measures[arm.name])])
    # Arms that compute the same function get the same size, or a gap between them would look like a finding.
    sizes: dict[tuple[Architecture, str], Changes] = {}
    matched = []
    for arm in arms:
        if measure := measures[arm.name]:
            if (alike := (arm.candidate.architecture.function(), measure)) not in sizes:
                sizes[alike] = closest_size(planner, arm.changes, condition, partial(excess, measure))
            candidate = planner.candidate(arm.changes | sizes[alike])
            arm = replace(arm, candidate=candidate, resized=sizes[alike], mismatch=excess(measure, candidate))
        matched.append(arm)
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
