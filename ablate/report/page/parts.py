"""The page's content, in the parts that change at different times. A saved page holds them, and a live one asks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from ablate.analysis.arms import arm_samples
from ablate.analysis.costs import cost_named, costs
from ablate.analysis.front import choices
from ablate.analysis.results import results_of
from ablate.errors import InputError
from ablate.formatting import counted, percent
from ablate.report.figures import style
from ablate.report.figures.pareto import PLOTS, pareto_figure, point_labels
from ablate.report.figures.scatter import Scatter, scatter_of, why_not_overlaid
from ablate.report.page import panels
from ablate.report.page.cards import curve_layout
from ablate.report.page.progress import progress_of, summary
from ablate.report.tables.notes import damage_note, twin_notes
from ablate.report.tables.result import result_table
from ablate.store.folder import Snapshot
from ablate.store.watching import RunState

HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([HERE / "templates", HERE / "assets"]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
Part = dict[str, Any]


def section(macro: str, *arguments: Any, id: str = "", figure: style.Figure | None = None) -> Part:
    """One of the macros in sections.html, rendered."""
    html = getattr(TEMPLATES.get_template("sections.html").module, macro)(*arguments)
    return {"id": id or macro, "html": html.strip(), "figure": figure}


def panel_section(panel: panels.Panel) -> Part:
    return section("show_panel", panel, id=panel.id, figure=panel.figure)


def status_part(reading: RunState, saved: str = "") -> Part:
    """What changes with every epoch. `saved` is the time of a page that will not change again."""
    snapshot, progress = reading.snapshot, progress_of(reading)
    sections = [section("heading", snapshot.manifest.name, summary(snapshot, reading.alive))]
    if progress:
        sections.append(section("activity", progress, saved))
    return {"name": snapshot.manifest.name, "slots": {"top": sections}}


def results_part(reading: RunState) -> Part:
    """What changes when a trial ends. An ablation's answer is its comparison, and a search's is its front."""
    snapshot, manifest = reading.snapshot, reading.snapshot.manifest
    findings = list(map(panel_section, panels.findings(snapshot)))
    failures = list(map(panel_section, panels.failures(snapshot)))
    above = [section("warning", "damage", damage_note(snapshot), id="damage")] if snapshot.damaged else []
    if not any(model.status == "complete" for model in results_of(snapshot)):
        if not reading.alive:
            no_arm = "no arm has a complete trial and no diverged or failed one"
            why = "no trial is complete" if manifest.kind == "search" else no_arm
            above.append(section("warning", "no-front", f"There is no front: {why}.", id="no-front"))
        above, failures = above + failures, []
    last = [*failures, section("provenance", *panels.provenance(snapshot))]
    if manifest.kind == "ablation":
        return {"slots": {"above": above + findings, "below": [], "last": last}}
    return {"slots": {"above": above, "below": findings, "last": last}}


def _choices(runs: Mapping[str, Snapshot], scatter: Scatter) -> list[dict[str, Any]]:
    """What a budget chooses among, the cheapest first."""
    found = []
    for run in scatter.line_colours:
        cost, datasets = cost_named(runs[run], scatter.cost.key), {p.model.id: p.dataset for p in scatter.front(run)}
        found += [
            {"run": run, "id": model.id, "cost": price, "score": model.score, "shown": cost.text(price)}
            | {"text": f"{model.name}{scatter.of_run(run)}, {percent(model.score, 2)} at {cost.in_words(price)}"}
            | {"exact": f"{model.name}{scatter.of_run(run)} is just over, at {cost.in_words(price, exact=True)}"}
            | {"dataset": datasets[model.id]}
            for price, model in choices(cost, [point.model for point in scatter.front(run)])
        ]
    return sorted(found, key=lambda choice: choice["cost"])


def _why_no_best(snapshots: Iterable[Snapshot]) -> str:
    """An arm that merely finished first would pass for the best."""
    waiting = 0
    for snapshot in snapshots:
        samples = arm_samples(snapshot)
        waiting += sum({arm.key: samples[arm.name].waiting for arm in snapshot.manifest.arms}.values())
    return f"The arms cannot be compared yet: {counted(waiting, 'trial')} to go." if waiting else ""


def front_part(runs: Mapping[str, Snapshot], key: str | None, alive: bool) -> Part:
    """What follows the cost: the first run's models, or its front with those of the runs that compare with it."""
    (run, snapshot), problems = next(iter(runs.items())), []
    try:
        cost = cost_named(snapshot, key)
    except InputError as error:
        cost, problems = cost_named(snapshot), [f"{error}."]
    refused = {name: why for name in runs if name != run and (why := why_not_overlaid(runs, name, cost))}
    runs = {name: each for name, each in runs.items() if name not in refused}
    scatter, trials = scatter_of(runs, cost.key), panels.trials_table(snapshot, alive, cost)
    front, is_search = scatter.front(run), snapshot.manifest.kind == "search"
    notes = [cost.meaning, *twin_notes((point.model.record.function_key, point.model.name) for point in front)]
    if any(point.dataset for point in front):
        notes.insert(0, "Each data set has its own colour and its own front.")
    beside = []
    if is_search:
        notes.insert(0, "Numbers are trials.")
    if is_search and front:
        title = f"The front{scatter.of_run(run)} by {cost.name}"
        beside.append(panel_section(panels.Panel("front", title, table=result_table(snapshot, cost))))
    return {
        "cost": cost.key,
        "costs": [(each.key, each.name) for each in costs(snapshot)],
        "isLatency": cost.is_latency,
        "title": "" if is_search else f"Mean {scatter.metric.noun} against cost",
        "notes": " ".join(notes),
        "problem": " ".join(problems),
        "refused": list(refused.items()),
        "whyNoBest": _why_no_best(runs.values()),
        "isOverlay": scatter.is_overlay,
        "figure": pareto_figure(scatter, labelled=False),
        "labels": [(width, point_labels(scatter, plot)) for width, plot in PLOTS.items() if scatter.points],
        "choices": _choices(runs, scatter),
        "firstModel": next((model.id for model in results_of(snapshot)), None),
        "curveLayout": curve_layout(snapshot),
        "slots": {"beside": beside, "listed": [section("trials", trials)] if trials.values else []},
    }
