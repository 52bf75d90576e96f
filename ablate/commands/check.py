"""`ablate check`: what a study would do, without Ray or training."""

import json
import sys
from typing import Any

from ablate.analysis.stats.looks import LOOKS
from ablate.commands.results import show_table
from ablate.console import notify, show
from ablate.data.loading import describe
from ablate.data.sources.factory import factory_datasets
from ablate.errors import InvalidSettings
from ablate.execution.resources import require_fit, this_machine
from ablate.formatting import FLOPS_MEANING, counted, duration, quantity, signed, stage_cells
from ablate.plan.arms import idle_arm_factors, plan_arms
from ablate.plan.augmenting import with_augmentation
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.plan.scoring import with_scoring
from ablate.plan.survey import idle_factors, survey
from ablate.study.sections import MAX_TRIALS
from ablate.study.study import Study

LISTED = 8


def _search(planner: Planner) -> tuple[dict[str, Any], list[Candidate]]:
    found, search = survey(planner), planner.study.spec.search
    assert search
    left_out = [{"key": key, "reason": why, "points": count} for (key, why), count in found.left_out.most_common()]
    facts = {
        "distinct": len(found.found) if found.whole else None,
        "trials": min(search.most_trials, len(found.found)) if found.whole else search.most_trials,
        "budget": search.budget,
        "drawn": found.drawn,
        "repeats": found.repeats,
        "left_out": left_out,
        "idle_factors": idle_factors(planner, found),
    }
    return facts, found.candidates


def _ablation(planner: Planner) -> tuple[dict[str, Any], list[Candidate]]:
    arms, ablation = plan_arms(planner), planner.study.spec.ablation
    assert ablation
    distinct = list({arm.candidate.key: arm.candidate for arm in arms}.values())
    tuning = len({candidate.function_key for candidate in distinct}) * len(ablation.first_rates(1))
    facts = {
        "distinct": len(distinct),
        "trials": len(distinct) * (LOOKS[0] if ablation.seeds == "auto" else ablation.seeds) + tuning,
        "may_add_trials": "auto" in (ablation.seeds, ablation.tune),
        "arms": [arm.stored().model_dump() for arm in arms],
        "idle_factors": idle_arm_factors(planner.study, arms),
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
    dataset, data = describe(study.spec.data, notify, datasets=factory_datasets(study), cropped=study.has_resized_crops)
    study = with_augmentation(with_scoring(study, dataset), dataset)
    planner = Planner(study, dataset.channels, len(dataset.classes), dataset.classes)
    facts, candidates = _search(planner) if study.spec.search else _ablation(planner)
    require_fit(study, [this_machine()], candidates)
    which, example = _example(planner, candidates)
    for measure in ("flops", "params"):
        costs = [getattr(candidate, measure) for candidate in candidates]
        facts[measure] = {"min": min(costs), "max": max(costs)}
    facts |= {
        "study": study.filled_in(),
        "factors": dict.fromkeys(study.factors, "set by arms") | {f.key: str(f) for f in study.space.factors},
        "metric": study.metric,
        "data": data,
        "stages": example.architecture.describe().stages,
        "uncounted": sorted({name for candidate in candidates for name in candidate.counts.uncounted}),
        "flops_meaning": FLOPS_MEANING,
    }
    if timed:
        from ablate.execution.estimate import estimate_seconds

        facts["seconds"] = round(estimate_seconds(planner, dataset, candidates, facts["trials"]))
    if as_json:
        sys.stdout.write(json.dumps(facts) + "\n")
        return
    kind = "a search" if study.spec.search else "an ablation"
    show(f"{study.spec.name}: {kind} of {_extent(facts)}")
    _show_data(study, data)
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
    if data["val_held_out"]:
        show("  the validation split is held out from the training images")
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


def _remark(arm: dict[str, Any], arms: list[dict[str, Any]]) -> str:
    twin = next(other for other in arms if other["function_key"] == arm["function_key"])
    remarks = []
    if arm["baseline"]:
        remarks.append("baseline")
    elif arm["against"]:
        remarks.append(f"against {arm['against']}")
    if twin is not arm:
        remarks.append(f"the same {'model' if twin['key'] == arm['key'] else 'function'} as {twin['name']}")
    remarks += [f"{key} {value}" for key, value in arm["resized"].items()]
    if arm["mismatch"]:
        remarks.append(f"mismatch {signed(arm['mismatch'], 1)}%")
    return ", ".join(remarks)
