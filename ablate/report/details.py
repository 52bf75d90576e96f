"""What the report and the dashboard show of one chosen model."""

import json
import math
import re
from typing import Any

import plotly.graph_objects as go

from ablate.analysis.arms import seeds_text
from ablate.analysis.classes import Confusion, confusion_of
from ablate.analysis.confirmation import confirmations
from ablate.analysis.costs import costs
from ablate.analysis.formatting import listed, percent, stage_cells, with_interval
from ablate.analysis.looks import rules_of
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.report import style
from ablate.store.folder import Snapshot

PLAIN_WORD = re.compile(r"(?!(?:true|false|null|yes|no|on|off|y|n)\Z)[a-z_][a-z0-9_]*")


def _yaml_value(value: Any) -> str:
    # JSON is YAML, and writing it is a hundred times faster than a YAML library: this runs for every trial.
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml_value, value))}]"
    if isinstance(value, str) and PLAIN_WORD.fullmatch(value):
        return value
    return str(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _yaml(model: Result) -> str:
    lines = []
    for name, section in (("model", model.record.model), ("train", model.record.train)):
        lines += [f"{name}:", *(f"  {_yaml_value(key)}: {_yaml_value(value)}" for key, value in section.items())]
    return "\n".join(lines) + "\n"


def _class_table(confusion: Confusion | None, all_classes: int) -> dict[str, Any] | None:
    if not confusion:
        return None
    rest = ["others"] * (len(confusion.classes) < all_classes)
    rows = zip(confusion.classes, confusion.recalls, confusion.counts, strict=True)
    note = "Rows are true classes and columns predicted ones, on validation"
    note += f", summed over {confusion.seeds} seeds." if confusion.seeds > 1 else "."
    return {
        "columns": ["Class", "Recall", *confusion.classes, *rest],
        "rows": [[name, percent(recall), *counts] for name, recall, counts in rows],
        "note": note + f" These {len(confusion.classes)} of {all_classes:,} have the lowest recall." * len(rest),
    }


def describe(snapshot: Snapshot, models: list[Result]) -> dict[int, dict[str, Any]]:
    """For each model, by id: its name, facts, stages, classes, learning curves and YAML, as plain data."""
    fresh, alpha, all_costs = confirmations(snapshot), rules_of(snapshot.manifest).alpha, costs(snapshot)
    described, metric = {}, metric_of(snapshot.manifest)
    guess, among = guessing_score(snapshot.manifest), sum(result.sample.n > 0 for result in results_of(snapshot))
    for model in models:
        record = model.record
        confusion, waits = confusion_of(snapshot, model.trials), model.status == "complete" and model.sample.unfinished
        facts = [
            ("Status", "unfinished" if waits else model.status),
            *(("Reason", r) for r in dict.fromkeys(t.reason for t in model.trials) if r),
        ]
        if not math.isnan(model.score):
            facts.append((f"Validation {metric.noun}", with_interval(model.score, *model.interval)))
        if snapshot.manifest.kind == "ablation":
            facts.append(("Seeds", seeds_text(model.sample)))
        if guess is not None and model.sample.n:
            beaten = not no_better_than_guessing(snapshot, model, among)
            facts.append(("Guessing", percent(guess, 2) + ("" if beaten else ": this model is not shown to do better")))
        if confusion and confusion.never_predicted:
            facts.append(("Never predicted", listed(confusion.never_predicted)))
        if found := fresh.get(record.key):
            facts.append(("Fresh seeds", seeds_text(found.validation)))
            for label, sample in (("Fresh validation", found.validation), ("Test", found.test)):
                facts.append((label, with_interval(sample.mean, *sample.interval(alpha))))
        facts += [(cost.name if cost.is_latency else cost.title, cost.text(cost.of(record))) for cost in all_costs]
        described[model.id] = {
            "name": model.name,
            "facts": facts,
            "stages": stage_cells(record.stages),
            "classes": _class_table(confusion, len(snapshot.manifest.data.classes)),
            "curves": [
                {
                    "name": f"seed {trial.seed}",
                    "x": [epoch.epoch for epoch in trial.curve],
                    "y": [round(epoch.scores.get(metric.name, math.nan), 5) for epoch in trial.curve],
                    "customdata": [round(epoch.loss, 4) for epoch in trial.curve],
                    "mode": "lines+markers",
                    "hovertemplate": "epoch %{x}: %{y:.2%}<br>training loss %{customdata}",
                }
                for trial in model.trials
                if trial.curve
            ],
            "yaml": _yaml(model),
        }
    return described


def curve_figure(snapshot: Snapshot, curves: list[dict[str, Any]]) -> go.Figure:
    short = all(len(record.curve) <= 10 for record in snapshot.records)  # or ticks would fall between epochs
    xaxis = {"title": {"text": "Epoch"}, "dtick": 1 if short else None}
    return style.figure(
        curves, 260, showlegend=False, xaxis=xaxis, yaxis=style.score_axis(metric_of(snapshot.manifest))
    )
