"""What the page shows of one chosen model."""

import math
from collections.abc import Collection
from typing import Any

from ablate.analysis.classes import Confusion, confusion_of
from ablate.analysis.costs import costs
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.results import Result, confirmations, no_better_than_guessing, results_of
from ablate.analysis.stats.looks import rules_of
from ablate.formatting import listed, percent, setting, stage_cells, with_interval
from ablate.report.figures import style
from ablate.report.figures.markers import is_windowed, model_name
from ablate.report.figures.scatter import pause_of
from ablate.report.page.progress import status_word
from ablate.report.page.settings import settings_yaml, where_to_save
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord


def _class_table(confusion: Confusion | None, all_classes: int) -> dict[str, Any] | None:
    if not confusion:
        return None
    columns = ["Class", "Recall", *confusion.classes]
    rows = zip(confusion.classes, confusion.recalls, confusion.counts, strict=True)
    note = "Rows are true classes and columns predicted ones, on validation"
    note += f", summed over {confusion.seeds} seeds." if confusion.seeds > 1 else "."
    if len(confusion.classes) < all_classes:
        columns.append("others")
        note += f" These {len(confusion.classes)} of {all_classes:,} have the lowest recall."
    return {
        "columns": columns,
        "rows": [[name, percent(recall), *counts] for name, recall, counts in rows],
        "note": note,
    }


def _curve(trial: TrialRecord, metric: str) -> dict[str, Any]:
    return {
        "name": f"seed {trial.seed}",
        "x": [epoch.epoch for epoch in trial.curve],
        "y": [round(epoch.scores.get(metric, math.nan), 5) for epoch in trial.curve],
        "customdata": [round(epoch.loss, 4) for epoch in trial.curve],
        "mode": "lines+markers",
        "hovertemplate": "epoch %{x}: %{y:.2%}<br>training loss %{customdata}",
    }


def _idle_settings(model: Result) -> list[str]:
    """The plot and the tables give a factor as it was asked for, and the stages give the model as it was built."""
    asked = {key.removeprefix("model."): setting(value) for key, value in model.factors.items() if value is not None}
    return [
        f"{name}: {asked[name]} changes nothing in this model, so its stages say none"
        for name, built in model.record.traits.items()
        if built == "none" and asked.get(name, built) != built
    ]


def cards(snapshot: Snapshot, alive: bool = False, only: Collection[int] | None = None) -> dict[int, dict[str, Any]]:
    """For each model, or `only` some, by id: its name, facts, stages, classes, learning curves and YAML."""
    models = results_of(snapshot)
    fresh, alpha, all_costs = confirmations(snapshot), rules_of(snapshot.manifest).alpha, costs(snapshot)
    described, metric = {}, metric_of(snapshot.manifest)
    among = sum(result.sample.n > 0 for result in models)
    is_named = snapshot.manifest.kind == "search" and not all(is_windowed(model.record) for model in models)
    for model in (model for model in models if only is None or model.id in only):
        record, manifest = model.record, snapshot.manifest.on(model.record.dataset)
        guess = guessing_score(manifest)
        confusion = confusion_of(snapshot, model.trials)
        waits = model.sample.n and model.status in ("complete", "running") and model.sample.unfinished
        facts = [
            ("Status", "unfinished" if waits else status_word(model.status, alive) + pause_of(model)),
            ("Model", model_name(record)),
            *(("Reason", r) for r in dict.fromkeys(t.reason for t in model.trials) if r),
        ]
        if not math.isnan(model.score):
            facts.append((f"Validation {metric.noun}", with_interval(model.score, *model.interval)))
        if snapshot.manifest.kind == "ablation":
            facts.append(("Seeds", model.sample.seeds_text))
        if guess is not None and model.sample.n:
            beaten = not no_better_than_guessing(snapshot, model, among)
            facts.append(("Guessing", percent(guess, 2) + ("" if beaten else ": this model is not shown to do better")))
        if confusion and confusion.never_predicted:
            facts.append(("Never predicted", listed(confusion.never_predicted)))
        if found := fresh.get(record.key):
            facts.append(("Fresh seeds", found.validation.seeds_text))
            facts += [("Fresh validation", found.validation.mean_text(alpha)), ("Test", found.test.mean_text(alpha))]
            facts += [(f"Test on {name}", sample.mean_text(alpha)) for name, sample in found.other_tests.items()]
        facts += [(cost.name if cost.is_latency else cost.title, cost.text(cost.of(record))) for cost in all_costs]
        facts += [("No effect", words) for words in _idle_settings(model)]
        described[model.id] = {
            "name": f"{model.name}: {model_name(record)}" if is_named else model.name,
            "facts": facts,
            "stages": stage_cells(record.stages),
            "classes": _class_table(confusion, len(manifest.data.classes)),
            "curves": [_curve(trial, metric.name) for trial in model.trials if trial.curve],
            "yaml": settings_yaml(manifest, record),
            "where": where_to_save(manifest),
        }
    return described


def curve_layout(snapshot: Snapshot) -> dict[str, Any]:
    axes = {"xaxis": {"title": {"text": "Epoch"}}, "yaxis": style.score_axis(metric_of(snapshot.manifest))}
    return style.figure([], 260, showlegend=False, **axes)["layout"]
