"""report.html: one offline page, with Plotly, its data and its script inside it."""

from pathlib import Path
from typing import Any

import jinja2
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from ablate.analysis.costs import Cost, costs
from ablate.analysis.formatting import FLOPS_MEANING, percent
from ablate.analysis.front import choices, front_by
from ablate.analysis.metrics import metric_of
from ablate.analysis.results import Result, results_of
from ablate.analysis.tables import damage_note, twin_notes
from ablate.report import panels, style
from ablate.report.details import curve_figure, describe
from ablate.report.pareto import pareto_figure
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder, Snapshot

HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([HERE / "templates", HERE / "assets"]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def front_notes(cost: Cost, models: list[Result]) -> str:
    twins = twin_notes((model.name, model.record.function_key) for _, model in front_by(cost, models))
    return " ".join([cost.meaning, *twins])


def _axis(snapshot: Snapshot, cost: Cost, models: list[Result]) -> dict[str, Any]:
    return {
        "name": cost.name,
        "unit": "ms" if cost.is_latency else "",
        "notes": front_notes(cost, models),
        "figure": pareto_figure(snapshot, cost),
        "front": [
            {"id": model.id, "cost": price, "score": model.score}
            | {"text": f"{model.name}, {percent(model.score, 2)} at {cost.text(price)}"}
            for price, model in choices(cost, models)
        ],
    }


def report_html(snapshot: Snapshot) -> str:
    models, findings = results_of(snapshot), panels.findings(snapshot)
    axes = [_axis(snapshot, cost, models) for cost in costs(snapshot)]
    data = {
        "config": style.CONFIG,
        "axes": axes,
        "figures": {panel.id: panel.figure for panel in findings if panel.figure},
        "models": describe(snapshot, models),
        "modelOfTrial": {trial.trial: model.id for model in models for trial in model.trials},
        "curveLayout": curve_figure(snapshot, []).layout,
    }
    facts, study = panels.provenance(snapshot)
    return TEMPLATES.get_template("report.html").render(
        manifest=snapshot.manifest,
        summary=panels.summary(snapshot),
        damage=damage_note(snapshot) if snapshot.damaged else None,
        axes=axes,
        has_points=any(trial.scores for model in models for trial in model.trials),
        has_models=bool(models),
        metric=metric_of(snapshot.manifest),
        findings=findings,
        trials=panels.trials_table(snapshot),
        failures=panels.failures(snapshot),
        facts=facts,
        study=study,
        flops_meaning=FLOPS_MEANING,
        data=to_json_plotly(data, engine="json"),  # escapes < and >, so no name can end the script element
        plotly=get_plotlyjs(),
    )


def write_report(folder: RunFolder) -> Path:
    write_atomically(folder.report_file, report_html(folder.read()))
    return folder.report_file
