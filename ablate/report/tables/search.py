"""A search's table: the trials on its front."""

from ablate.analysis.arms import RETRY
from ablate.analysis.costs import Cost
from ablate.analysis.front import front_by
from ablate.analysis.metrics import metric_of
from ablate.analysis.results import results_of
from ablate.analysis.trials import factor_value, in_study
from ablate.formatting import counted, percent, setting, short_names
from ablate.report.tables.draft import Draft, cost_columns
from ablate.report.tables.notes import MARK, guessing_notes, lost_trials, twin_notes
from ablate.report.tables.table import Column, Note
from ablate.store.folder import Snapshot


def front_table(snapshot: Snapshot, cost: Cost, latency: Cost | None) -> Draft:
    results = [result for _, result in front_by(cost, results_of(snapshot))]
    front, trials, factors = [result.record for result in results], in_study(snapshot), snapshot.manifest.factors
    metric = metric_of(snapshot.manifest)
    marked, guessing = guessing_notes(snapshot, results)
    values = [
        {"trial": record.trial, "accuracy": record.accuracy, "score": record.scores[metric.name]}
        | {"flops": record.flops, "params": record.params}
        | ({"latency_ms": latency.of(record)} if latency else {})
        | {key: factor_value(record, key) for key in factors}
        | ({"beats_guessing": record.key not in marked} if guessing else {})
        for record in front
    ]
    columns = [
        Column("Trial", [str(record.trial) for record in front]),
        Column(metric.title, [percent(r.scores[metric.name], 2) + MARK * (r.key in marked) for r in front]),
        *cost_columns(front, latency),
        *(Column(name, [setting(row[key]) for row in values], False) for key, name in short_names(factors).items()),
    ]
    complete = sum(record.status == "complete" for record in trials)
    notes: list[Note | str] = [
        f"{len(front)} of {counted(complete, 'complete trial')} on the front. "
        f"{metric.title} is {metric.meaning} on validation."
        if front
        else "No trial is complete, so there is no front.",
        *lost_trials(snapshot, "main", RETRY),
        *guessing,
        *twin_notes((f"trial {record.trial}", record.function_key) for record in front),
    ]
    if paused := sum(record.status == "paused" for record in trials):
        what = f"{counted(paused, 'trial')} {'are' if paused > 1 else 'is'} paused, and so on no front"
        notes.append(Note(what, "a larger search.budget or search.trials takes up those that may reach it"))
    return Draft(f"Pareto front of {snapshot.manifest.name}", [record.key for record in front], columns, values, notes)
