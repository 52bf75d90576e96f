"""The page's sections besides the front and the card: findings, trials, failures and provenance."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, get_args

from ablate.analysis import arms
from ablate.analysis.conditions import Namer, condition_keys
from ablate.analysis.costs import FLOPS, Cost, study_cost
from ablate.analysis.effects import grid_effects
from ablate.analysis.front import front_by, front_progress, front_trials
from ablate.analysis.importance import MATTERS, factor_importance
from ablate.analysis.metrics import metric_of
from ablate.analysis.references import is_grid_of_lengths
from ablate.analysis.results import model_ids, results_of, shown_scores
from ablate.analysis.stats.advice import advice_text
from ablate.analysis.stats.intervals import COST_ONLY
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.trials import factor_value, in_study, unjoined
from ablate.formatting import FLOPS_MEANING, MISSING, duration, listed, percent, quantity, setting, short_names
from ablate.report.figures import ablation as ablation_figures
from ablate.report.figures import search as search_figures
from ablate.report.figures import style
from ablate.report.figures.scaling import scaling_figure, scaling_of
from ablate.report.page.progress import status_word
from ablate.report.tables.notes import level
from ablate.report.tables.result import latency_shown, result_table
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import DataSummary, Phase, TrialRecord
from ablate.study.train import LENGTH


@dataclass(frozen=True)
class Panel:
    id: str
    title: str
    text: str = ""
    figure: style.Figure | None = None
    table: Table | None = None


def _ablation(snapshot: Snapshot) -> list[Panel]:
    manifest, results = snapshot.manifest, arms.arm_results(snapshot)
    rules = rules_of(manifest)
    bars = f"Bars are the table's intervals; the band is the margin, ±{100 * rules.margin:g} points."
    forest = ablation_figures.forest_figure(manifest, results) if any(r.sample.n for r in results) else None
    text = f"Diamonds are means and circles are seeds. {bars}" if forest else "No trial is complete."
    reference = arms.reference_words(results).replace("arm", "one")
    title, table = f"Each arm against {reference}", result_table(snapshot)
    if scaling := scaling_of(manifest, results, FLOPS):
        about = f"Points are means over seeds, and bars their {level(rules.alpha)} intervals. Arms share their images, "
        about += "so bars can overlap where the table shows a difference."
        found = [Panel("scaling", "Each arm across the conditions", about, scaling_figure(scaling), table)]
        found.append(Panel("forest", title, text, forest))
    else:
        found = [Panel("forest", title, text, forest, table)]
    if not forest:
        return found
    if is_grid_of_lengths(manifest) or condition_keys(manifest) == [LENGTH]:
        text = f"Each arm minus {reference} at the same length. A gap that shrinks may not survive longer training."
        figure = ablation_figures.length_figure(manifest, results)
        found.append(Panel("length", "Gaps by training length", text, figure))
    effects = grid_effects(snapshot)
    for name, is_interaction, text in (
        ("effects", False, "The change in score from changing one factor, averaged over the rest of the grid."),
        ("interactions", True, "How much more the first change gives when the second is made too."),
    ):
        if chosen := [effect for effect in effects if effect.is_interaction == is_interaction]:
            comparisons = [effect.comparison for effect in chosen]
            table = Table("Interactions" if is_interaction else "Main effects")
            table.add_column("Change", [effect.name for effect in chosen], numeric=False)
            table.add_column("Points", [comparison.gap_text for comparison in comparisons])
            table.add_column("Verdict", [comparison.verdict for comparison in comparisons], numeric=False)
            table.add_column(
                "Note", [c.note or advice_text(c, manifest.data.group) for c in comparisons], numeric=False
            )
            found.append(Panel(name, table.title, text, ablation_figures.effects_figure(manifest, chosen), table))
    return found


def _importance(snapshot: Snapshot) -> Panel:
    cost, importances = study_cost(snapshot).noun, factor_importance(snapshot)
    figure = search_figures.importance_figure(importances)
    names = short_names(snapshot.manifest.factors)
    table = Table(f"Which factors matter, once {cost} is accounted for")
    table.add_column("Factor", [names[item.factor] for item in importances], numeric=False)
    table.add_column("Finding", [item.verdict for item in importances], numeric=False)
    table.add_column("Share", [percent(item.share, 0) for item in importances])
    table.add_column(f"Best at equal {cost}", [item.best or MISSING for item in importances], numeric=False)
    text = "There are too few trials to tell."
    if figure:
        mattering = ", ".join(names[item.factor] for item in importances if item.verdict == MATTERS)
        found = f"At equal {cost}, the score goes with: {mattering}."
        text = found if mattering else "No factor stands out from noise."
        text += f" Each share is of the variation left by {cost} and by the factors above it that matter."
        text += " The sampler chose these trials, so this is a lead to test with an ablation, and no proof."
    shown = any(not math.isnan(item.share) or item.verdict == COST_ONLY for item in importances)
    return Panel("importance", table.title, text, figure, table if shown else None)


def _search(snapshot: Snapshot) -> list[Panel]:
    if not front_trials(snapshot):
        return []
    found = [_importance(snapshot)]
    if figure := search_figures.parallel_figure(results_of(snapshot), metric_of(snapshot.manifest)):
        text = "One line per complete trial; darker is better. Click the legend to hide a band."
        found.append(Panel("parallel", "Parallel coordinates", text, figure))
    spent = sum(record.seconds for record in in_study(snapshot) if record.status != "running")
    if figure := search_figures.progress_figure(front_progress(snapshot), spent):
        text = f"The area under the front, in log {study_cost(snapshot).noun} and score."
        text += " If it is still rising, more trials should help."
        found.append(Panel("progress", "The front's progress", text, figure))
    return found


def findings(snapshot: Snapshot) -> list[Panel]:
    return _ablation(snapshot) if snapshot.manifest.kind == "ablation" else _search(snapshot)


def _level_text(names: dict[Any, str], value: Any) -> str:
    return names.get(value) or setting(value)


def trials_table(snapshot: Snapshot, alive: bool, cost: Cost) -> Table:
    """Every trial, and so each fold. `values` holds what each cell sorts by."""
    trials = unjoined(in_study(snapshot))
    front, namer = {model.id for _, model in front_by(cost, results_of(snapshot))}, Namer(snapshot.manifest)
    is_ablation, metric = snapshot.manifest.kind == "ablation", metric_of(snapshot.manifest)
    training = {record.trial for record in trials if alive and record.status == "running"}  # shown above, as they go
    ids = model_ids(snapshot)
    table = Table("All trials", values=[{} for _ in trials], models=[ids[record.trial] for record in trials])

    def add(heading: str, values: list[Any], text: Callable[[Any], str] = setting) -> None:
        cells = [MISSING if value is None else text(value) for value in values]
        table.add_column(heading, cells, all(isinstance(value, int | float | None) for value in values))
        for row, value in zip(table.values, values, strict=True):
            row[heading] = value

    def status(record: TrialRecord) -> str:
        word = status_word(record.status, alive)
        return f"{word}, on the front" if ids[record.trial] in front and not is_ablation else word

    add("Trial", [r.trial for r in trials])
    if is_ablation:
        add("Arm", [r.arm for r in trials])
        add("Seed", [r.seed for r in trials])
    if any(record.fold is not None for record in trials):
        add("Fold", [r.fold for r in trials])
    add("Status", list(map(status, trials)))
    add(metric.title, [shown_scores(r).get(metric.name) for r in trials], lambda score: percent(score, 2))
    add("FLOPs", [r.flops for r in trials], quantity)
    add("Params", [r.params for r in trials], quantity)
    if latency := latency_shown(snapshot, cost):
        add(latency.heading, list(map(latency.of, trials)), latency.text)
    add("Epochs run", [None if r.trial in training else len(r.curve) for r in trials])
    add("Time", [None if r.trial in training else round(r.seconds, 1) for r in trials], duration)
    for key, name in short_names(snapshot.manifest.factors).items():
        add(name, [factor_value(record, key) for record in trials], partial(_level_text, namer.levels.get(key, {})))
    if front and not is_ablation:
        table.add_note(f"The front is by {cost.name}")
    if any(record.status == "paused" for record in trials):
        table.add_note("A paused trial's score is that of its last epoch")
    table.add_note(FLOPS_MEANING)
    return table


def failures(snapshot: Snapshot) -> list[Panel]:
    """Trials of any phase that ended early, with those that share a reason on one row."""
    names = defaultdict(list)
    for record in (record for phase in get_args(Phase) for record in in_study(snapshot, phase)):
        if record.ended and record.status != "complete":
            status = record.status + ("" if record.phase == "main" else f" ({record.phase})")
            name = f"{record.trial} ({record.arm})" if record.arm else str(record.trial)
            names[status, record.reason or MISSING].append(name)
    rows = sorted(names, key=lambda row: row[0])
    table = Table("Stopped, diverged and failed trials")
    table.add_column("Status", [status for status, _ in rows], numeric=False)
    table.add_column("Reason", [reason for _, reason in rows], numeric=False)
    table.add_column("Trials", [", ".join(names[row]) for row in rows], numeric=False)
    return [Panel("failures", table.title, table=table)] if rows else []


def _data_facts(data: DataSummary, name: str) -> list[tuple[str, str]]:
    size, of = "×".join(map(str, (data.channels, *data.image_size))), f" ({name})" if name else ""
    images = f"{data.train_images:,} training and {data.val_images:,} validation images of {size}"
    if data.folds:
        images = f"{data.val_images:,} images of {size}, each held out in one of {len(data.folds)} folds"
    return [
        (f"Data{of}", f"{data.source}: {images}"),
        (f"Classes{of}", listed(data.classes, 30)),
        (f"Data fingerprint{of}", data.fingerprint),
    ]


def provenance(snapshot: Snapshot) -> tuple[list[tuple[str, str]], str]:
    """Facts about the data and each launch, and the resolved study."""
    manifest, names = snapshot.manifest, Namer(snapshot.manifest).datasets()
    facts = [fact for dataset, name in names.items() for fact in _data_facts(manifest.on(dataset).data, name)]
    facts += [(f"Plugin {name}", f"SHA-256 {digest}") for name, digest in manifest.plugins.items()]
    for launch in manifest.launches:
        versions = ", ".join(f"{name} {version}" for name, version in launch.versions.items())
        started = datetime.fromtimestamp(launch.started, UTC)
        facts.append((f"Launched {started:%Y-%m-%d %H:%M} UTC", f"{launch.device}; {versions}"))
    return facts, json.dumps(manifest.study, indent=2, ensure_ascii=False)
