"""`ablate check`: what a study would do, without Ray or training."""

import json
import sys
from typing import Any

from ablate.analysis.stats.looks import LOOKS
from ablate.commands.results import show_table
from ablate.console import notify, show
from ablate.data.dataset import Dataset
from ablate.data.description import describe
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.errors import InvalidSettings
from ablate.execution.resources import require_fit, this_machine
from ablate.formatting import FLOPS_MEANING, counted, duration, listed, quantity, setting, signed, stage_cells
from ablate.plan.arms import idle_arm_factors, plan_arms
from ablate.plan.candidate import Candidate
from ablate.plan.datasets import OpenData, open_data
from ablate.plan.planner import Planner
from ablate.plan.survey import idle_factors, survey
from ablate.study.sections import MAX_TRIALS, AblationSpec
from ablate.study.study import Study

LISTED = 8


def _folds(data: OpenData) -> int:
    return max(len(data.dataset.folds), 1)


def _search(data: OpenData) -> tuple[dict[str, Any], list[Candidate]]:
    planner = data.planner
    found, search = survey(planner), planner.study.spec.search
    assert search
    models = min(search.most_trials, len(found.found)) if found.whole else search.most_trials
    left_out = [{"key": key, "reason": why, "points": count} for (key, why), count in found.left_out.most_common()]
    facts = {
        "distinct": len(found.found) if found.whole else None,
        "trials": min(models * _folds(data), MAX_TRIALS),
        "budget": search.budget,
        "drawn": found.drawn,
        "repeats": found.repeats,
        "left_out": left_out,
        "idle_factors": idle_factors(planner, found),
    }
    return facts, found.candidates


def _trials(ablation: AblationSpec, data: OpenData, candidates: list[Candidate]) -> int:
    own = [candidate for candidate in candidates if candidate.dataset == data.id]
    tuning = len({candidate.function_key for candidate in own}) * len(ablation.first_rates(1))
    return (len(own) * (LOOKS[0] if ablation.seeds == "auto" else ablation.seeds) + tuning) * _folds(data)


def _ablation(study: Study, data: list[OpenData]) -> tuple[dict[str, Any], list[Candidate]]:
    arms, ablation = plan_arms(*(each.planner for each in data)), study.spec.ablation
    assert ablation
    distinct = list({arm.candidate.key: arm.candidate for arm in arms}.values())
    facts = {
        "distinct": len(distinct),
        "trials": sum(_trials(ablation, each, distinct) for each in data),
        "may_add_trials": "auto" in (ablation.seeds, ablation.tune),
        "arms": [arm.stored().model_dump() for arm in arms],
        "idle_factors": idle_arm_factors(study, arms),
    }
    return facts, distinct


def _example(planner: Planner, candidates: list[Candidate]) -> tuple[str, Candidate]:
    """The file's own model where the study includes it, and otherwise the cheapest."""
    try:
        own = planner.candidate({})
        if any(candidate.architecture == own.architecture for candidate in candidates):
            return "the file's model", own
    except InvalidSettings:
        pass  # the space overrides what is wrong with it
    return "the cheapest model", min(candidates, key=lambda candidate: candidate.flops)


def show_check(study: Study, as_json: bool, timed: bool) -> None:
    def opened(each: Study, datasets: UserDatasets | None) -> Dataset:
        dataset, described = describe(
            each.spec.data, notify, datasets=datasets, cropped=each.has_resized_crops, folder=each.folder
        )
        descriptions.append(described)
        return dataset

    descriptions: list[dict[str, Any]] = []
    data = open_data(study, opened)
    study, planner = data[0].study, data[0].planner
    facts, candidates = _search(data[0]) if study.spec.search else _ablation(study, data)
    require_fit(study, [this_machine()], candidates)
    which, example = _example(planner, candidates)
    for measure in ("flops", "params"):
        costs = [getattr(candidate, measure) for candidate in candidates]
        facts[measure] = {"min": min(costs), "max": max(costs)}
    facts |= {
        "study": study.filled_in(),
        "factors": dict.fromkeys(study.factors, "set by arms") | {f.key: str(f) for f in study.space.factors},
        "metric": study.metric,
        "data": descriptions[0],
        "datasets": [{"level": each.study.data_level} | d for each, d in zip(data, descriptions, strict=True)],
        "stages": example.architecture.describe().stages,
        "uncounted": sorted({name for candidate in candidates for name in candidate.counts.uncounted}),
        "flops_meaning": FLOPS_MEANING,
    }
    if timed:
        from ablate.execution.estimate import estimate_seconds

        facts["seconds"] = 0
        for each in data:
            own = [candidate for candidate in candidates if candidate.dataset == each.id]
            trials = _trials(study.spec.ablation, each, own) if study.spec.ablation else facts["trials"]
            facts["seconds"] += round(estimate_seconds(each.planner, each.dataset, own, trials))
    if as_json:
        sys.stdout.write(json.dumps(facts) + "\n")
        return
    kind = "a search" if study.spec.search else "an ablation"
    show(f"{study.spec.name}: {kind} of {_extent(facts)}")
    for each, described in zip(data, descriptions, strict=True):
        _show_data(each.study, described)
    _show_models(facts)
    if cells := stage_cells(facts["stages"]):
        show(f"\nStages of {which}, as resolved")
        show_table(cells[0], cells[1:])
    if timed:
        show(f"\nEstimated time on this machine: {duration(facts['seconds'])}, without start-up or early stopping")
    show(f"\n{FLOPS_MEANING}")


def _extent(facts: dict[str, Any]) -> str:
    trials = counted(facts["trials"], "trial")
    if budget := facts.get("budget"):
        limit = f", and {trials} at most" if facts["trials"] < MAX_TRIALS else ""
        return f"{duration(budget)} of training{limit}"
    return f"{trials} or more" if facts.get("may_add_trials") else trials


def _sides(size: list[int]) -> str:
    return "×".join(map(str, size))


def _show_data(study: Study, data: dict[str, Any]) -> None:
    sizes, classes, splits = data["original_sizes"], data["classes"], data["splits"]
    ends = " to ".join(dict.fromkeys(_sides(sizes[end]) for end in ("smallest", "largest")))
    show(f"\nData: {study.spec.data.origin}, {len(classes):,} classes, {counted(data['channels'], 'channel')}")
    streamed = ", streamed" if data["streamed"] else ""
    show(f"  images of {ends} px, used at {_sides(data['image_size'])}{streamed}")
    if study.data_level:
        show("  with " + ", ".join(f"{key}: {setting(level)}" for key, level in study.data_level.items()))
    if data["folds"]:
        show(f"  cross-validated: {len(data['folds'])} folds hold out {listed(f['val'] for f in data['folds'])} images")
    elif data["val_held_out"]:
        show("  the validation split is held out from the training images")
    for name, images in data["other_tests"].items():
        show(f"  the test set {name} has {counted(images, 'image')}")
    shown = sorted(classes, key=splits["train"]["per_class"].get)[:20] if len(classes) > 20 else classes
    rows = [[name, *(f"{split['per_class'][name]:,}" for split in splits.values())] for name in shown]
    rows.append(["all", *(f"{split['images']:,}" for split in splits.values())])
    show_table(["class" if shown is classes else "smallest classes", *splits], rows, {1, 2, 3})


def _show_models(facts: dict[str, Any]) -> None:
    show("\nFactors" if facts["factors"] else "\nNothing varies.")
    for key, levels in facts["factors"].items():
        remark = "  <- changes nothing in this study" if key in facts["idle_factors"] else ""
        show(f"  {key}: {levels}{remark}")
    distinct = facts["distinct"]
    count = "Too many models to count; among those tried" if distinct is None else counted(distinct, "distinct model")
    flops, params = (" to ".join(dict.fromkeys(map(quantity, facts[key].values()))) for key in ("flops", "params"))
    show(f"\n{count}: {flops} FLOPs, {params} parameters")
    among = f" of {facts['drawn']:,} drawn" if distinct is None else ""
    if facts.get("repeats"):
        show(f"  the same model as another, at {counted(facts['repeats'], 'point')}{among}")
    for fault in facts.get("left_out", ())[:LISTED]:
        show(f"  left out, at {counted(fault['points'], 'point')}{among}: {fault['key']}: {fault['reason']}")
    if arms := facts.get("arms"):
        rows = [[arm["name"], quantity(arm["flops"]), quantity(arm["params"]), _remark(arm, arms)] for arm in arms]
        show_table(["arm", "FLOPs", "params", ""], rows, {1, 2})


def _baselines(arms: list[dict[str, Any]]) -> set[str]:
    return {arm["name"] for arm in arms if arm["against"] == arm["name"]}


def _remark(arm: dict[str, Any], arms: list[dict[str, Any]]) -> str:
    twin = next(other for other in arms if other["function_key"] == arm["function_key"])
    remarks = []
    if arm["baseline"] or arm["against"] == arm["name"]:
        remarks.append("baseline")
    elif arm["against"] and (not arm["condition"] or arm["against"] not in _baselines(arms)):
        remarks.append(f"against {arm['against']}")
    if twin is not arm:
        remarks.append(f"the same {'model' if twin['key'] == arm['key'] else 'function'} as {twin['name']}")
    remarks += [f"{key} {value}" for key, value in arm["resized"].items()]
    if arm["mismatch"]:
        remarks.append(f"mismatch {signed(arm['mismatch'], 1)}%")
    return ", ".join(remarks)
