"""What the report and the dashboard show of one chosen model."""

import json
import math
import re
from typing import Any

import plotly.graph_objects as go

from ablate.analysis.arms import design, seeds_text
from ablate.analysis.candidates import Candidate, costs
from ablate.analysis.confirmation import confirmations
from ablate.analysis.formatting import setting, with_interval
from ablate.report import style
from ablate.store.folder import Snapshot
from ablate.store.records import StageSummary

STAGE_COLUMNS = ["Stage", "Block", "Depth", "Width", "Map", "Heads", "Window", "Shift", "MLP ratio"]
PLAIN_WORD = re.compile(r"(?!(?:true|false|null|yes|no|on|off|y|n)\Z)[a-z_][a-z0-9_]*")


def _yaml_value(value: Any) -> str:
    # JSON is YAML, and writing it is a hundred times faster than a YAML library: this runs for every trial.
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml_value, value))}]"
    if isinstance(value, str) and PLAIN_WORD.fullmatch(value):
        return value
    return str(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _yaml(model: Candidate) -> str:
    lines = []
    for name, section in (("model", model.record.model), ("train", model.record.train)):
        lines += [f"{name}:", *(f"  {_yaml_value(key)}: {_yaml_value(value)}" for key, value in section.items())]
    return "\n".join(lines) + "\n"


def _stage_row(number: int, stage: StageSummary) -> list[str]:
    size, window = ("×".join(map(str, pair)) if pair else None for pair in (stage.map_size, stage.window))
    cells = number, stage.block, stage.depth, stage.width, size, stage.heads, window, stage.shift, stage.mlp_ratio
    return list(map(setting, cells))


def describe(snapshot: Snapshot, models: list[Candidate]) -> dict[int, dict[str, Any]]:
    """For each model, by id: its name, facts, stages, learning curves and YAML, as plain data."""
    fresh, alpha, all_costs = confirmations(snapshot), design(snapshot.manifest)["alpha"], costs(snapshot)
    described = {}
    for model in models:
        record = model.record
        facts = [("Status", model.status), *(("Reason", r) for r in dict.fromkeys(t.reason for t in model.trials) if r)]
        if not math.isnan(model.accuracy):
            facts.append(("Validation accuracy", with_interval(model.accuracy, *model.interval)))
        if found := fresh.get(record.key):
            facts.append(("Fresh seeds", seeds_text(found.validation)))
            for label, sample in (("Fresh validation", found.validation), ("Test", found.test)):
                facts.append((label, with_interval(sample.mean, *sample.interval(alpha))))
        facts += [(cost.name if cost.is_latency else cost.title, cost.text(cost.of(record))) for cost in all_costs]
        described[model.id] = {
            "name": model.name,
            "facts": facts,
            "stages": [_stage_row(number, stage) for number, stage in enumerate(record.stages, 1)],
            "curves": [
                {
                    "name": f"seed {trial.seed}",
                    "x": [epoch.epoch for epoch in trial.curve],
                    "y": [round(epoch.accuracy, 5) for epoch in trial.curve],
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
    return style.figure(curves, 260, showlegend=False, xaxis=xaxis, yaxis=style.ACCURACY_AXIS)
