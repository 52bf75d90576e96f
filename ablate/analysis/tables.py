"""A run's result as one table: the front of a search, or the arms of an ablation."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ablate.analysis import arms
from ablate.analysis.confirmation import confirmations
from ablate.analysis.formatting import (
    FLOPS_MEANING,
    MISSING,
    counted,
    gap_with_interval,
    one_line,
    percent,
    quantity,
    setting,
    short_names,
    signed,
    with_interval,
)
from ablate.analysis.front import front_trials
from ablate.analysis.inference import Sample
from ablate.analysis.metrics import metric_of
from ablate.analysis.rendering import Table, render
from ablate.analysis.trials import factor_value, in_study
from ablate.store.folder import Snapshot

__all__ = ["Table", "render", "result_table"]


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = True


def make_table(title: str, columns: list[Column], notes: list[str], values: Iterable[dict[str, Any]] = ()) -> Table:
    rows = list(values)
    return Table(
        one_line(title),
        [one_line(column.heading) for column in columns],
        [list(map(one_line, row)) for row in zip(*(column.cells for column in columns), strict=True)],
        list(map(one_line, notes)),
        frozenset(index for index, column in enumerate(columns) if column.numeric),
        list(dict.fromkeys(name for row in rows for name in row)) or [column.heading.lower() for column in columns],
        rows,
    )


def result_table(snapshot: Snapshot) -> Table:
    is_ablation = snapshot.manifest.kind == "ablation"
    title, keys, columns, values, notes = _arms(snapshot) if is_ablation else _front(snapshot)
    if (confirmed := confirmations(snapshot)).keys() & set(keys):
        alpha, nothing = arms.design(snapshot.manifest)["alpha"], Sample(())
        validation = [confirmed[key].validation if key in confirmed else nothing for key in keys]
        test = [confirmed[key].test if key in confirmed else nothing for key in keys]
        fresh = [Column("Fresh seeds", [arms.seeds_text(sample) for sample in validation])]
        for row, sample in zip(values, validation, strict=True):
            row.update(confirm_n=sample.n, confirm_diverged=sample.diverged)
        for heading, name, samples in (("Fresh validation", "confirm", validation), ("Test", "test", test)):
            figures = [(sample.mean, *sample.interval(alpha)) for sample in samples]
            fresh.append(Column(heading, [with_interval(*figure) for figure in figures]))
            for row, figure in zip(values, figures, strict=True):
                row.update(zip((f"{name}_mean", f"{name}_low", f"{name}_high"), figure, strict=True))
        beside = len(columns) - (0 if is_ablation else len(snapshot.manifest.factors))  # before a front's settings
        columns[beside:beside] = fresh
        notes.append(
            f"Fresh validation and Test are means over retrainings on fresh seeds, with {level(alpha)} intervals. "
            "Nothing was chosen or ordered by the test split."
        )
    elif keys and not is_ablation:
        notes.append("Each score is of one seed, and a search's winners are partly lucky: see ablate confirm.")
    if outside := sum(record.phase == "main" for record in snapshot.records) - len(in_study(snapshot)):
        notes.append(f"Kept on disk, and not shown: {counted(outside, 'trial')} outside the present study file.")
    if snapshot.damaged:
        notes.append(damage_note(snapshot))
    return make_table(title, columns, [*notes, FLOPS_MEANING], values)


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def damage_note(snapshot: Snapshot) -> str:
    names = ", ".join(f"{path.parent.name}/{path.name}" for path in snapshot.damaged[:5])
    return (
        f"Left out: {counted(len(snapshot.damaged), 'damaged file')} ({names}{', ...' * (len(snapshot.damaged) > 5)})."
    )


def twin_notes(models: Iterable[tuple[str, str]]) -> list[str]:
    """A note for each group of models on a front, given as (name, function key), that compute the same function."""
    twins = defaultdict(list)
    for name, function_key in models:
        twins[function_key].append(name)
    return [
        f"On the front, {' and '.join(names)} compute the same function: they differ in cost only, "
        "and any other gap between them is noise."
        for names in twins.values()
        if len(names) > 1
    ]


Parts = tuple[str, list[str], list[Column], list[dict[str, Any]], list[str]]  # title, keys, columns, values, notes


def _front(snapshot: Snapshot) -> Parts:
    front, trials, factors = front_trials(snapshot), in_study(snapshot), snapshot.manifest.factors
    metric = metric_of(snapshot.manifest)
    values = [
        {"trial": record.trial, "accuracy": record.accuracy, "score": record.scores[metric.name]}
        | {"flops": record.flops, "params": record.params}
        | {key: factor_value(record, key) for key in factors}
        for record in front
    ]
    columns = [
        Column("Trial", [str(record.trial) for record in front]),
        Column(metric.title, [percent(record.scores[metric.name], 2) for record in front]),
        Column("FLOPs", [quantity(record.flops) for record in front]),
        Column("Params", [quantity(record.params) for record in front]),
        *(Column(name, [setting(row[key]) for row in values], False) for key, name in short_names(factors).items()),
    ]
    complete = sum(record.status == "complete" for record in trials)
    notes = [
        f"{len(front)} of {counted(complete, 'complete trial')} on the front. "
        f"{metric.title} is {metric.meaning} on validation."
        if front
        else "No trial is complete, so there is no front.",
        *twin_notes((f"trial {record.trial}", record.function_key) for record in front),
    ]
    return f"Pareto front of {snapshot.manifest.name}", [record.key for record in front], columns, values, notes


def _mean_and_deviation(sample: Sample) -> str:
    return percent(sample.mean, 2) + (f" ± {100 * sample.std:.2f}" if sample.n > 1 else "")


def _arms(snapshot: Snapshot) -> Parts:
    manifest, results = snapshot.manifest, arms.arm_results(snapshot)
    design, metric = arms.design(manifest), metric_of(manifest)
    gaps = [
        MISSING if f.verdict == "baseline" else gap_with_interval(f.difference, f.low, f.high)
        for f in (result.finding for result in results)
    ]
    columns = [
        Column("Arm", [r.arm.name for r in results], False),
        Column(metric.title, [_mean_and_deviation(r.sample) for r in results]),
        Column("Seeds", [arms.seeds_text(r.sample) for r in results]),
        Column("Difference", gaps),
        Column("Verdict", [arms.verdict_text(r.finding) for r in results], False),
        Column("FLOPs", [quantity(r.arm.flops) for r in results]),
        Column("Params", [quantity(r.arm.params) for r in results]),
    ]
    notes = [
        f"{metric.title} is the mean ± the standard deviation over seeds of {metric.meaning} on validation. "
        f"Difference is from the baseline, in points, with a {level(design['alpha'])} Welch interval. "
        f"Verdicts are Holm-corrected; equivalent means within {100 * design['margin']:g} points."
    ]
    if arms.compares_by_length(manifest):
        notes.append("Each arm is compared with the baseline's settings at the same training length.")
    if design.get("match"):
        mismatches = [MISSING if r.arm.mismatch is None else f"{signed(r.arm.mismatch, 1)}%" for r in results]
        columns.append(Column("Mismatch", mismatches))
        cost = "FLOPs" if design["match"] == "flops" else "parameters"
        notes.append(f"Arms were resized toward the baseline's {cost}; Mismatch is what remains.")
    if any(r.arm.tuned_lr is not None for r in results):
        columns.append(Column("Tuned lr", [setting(r.arm.tuned_lr) for r in results]))
        notes.append("Each arm's learning rate was chosen from the same grid, on a seed that is not compared.")
    remarks = defaultdict(list)
    for result in results:
        if resized := ", ".join(f"{key} = {setting(value)}" for key, value in result.arm.resized.items()):
            remarks[f"resized to {resized}"].append(result.arm.name)
        if result.finding.note:
            remarks[result.finding.note].append(result.arm.name)
    notes += [f"{'; '.join(names)}: {remark}." for remark, names in remarks.items()]
    missing = {r.arm.key: set(manifest.seeds) - {trial.seed for trial in r.trials} for r in results}
    if waiting := sum(map(len, missing.values())):
        notes.append(f"The study is not finished: {counted(waiting, 'trial')} to start.")
    keys = ["" if r.arm.pending else r.arm.key for r in results]
    return f"Ablation {manifest.name}", keys, columns, list(map(arms.arm_row, results)), notes
