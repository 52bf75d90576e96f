"""A search's table: the trials on its front."""

from ablate.analysis.arms import RETRY
from ablate.analysis.conditions import other_test_names
from ablate.analysis.costs import Cost
from ablate.analysis.front import front_by
from ablate.analysis.metrics import metric_of
from ablate.analysis.results import Confirmation, confirmations, results_of
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.trials import in_study
from ablate.formatting import counted, setting, short_names
from ablate.report.tables.columns import add_costs, add_fresh_scores, add_other_test
from ablate.report.tables.notes import guessers, mark, note_guessing, note_lost_trials, twin_notes
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot


def _note_confirmed_off_the_front(table: Table, snapshot: Snapshot, confirmed: dict[str, Confirmation]) -> None:
    alpha = rules_of(snapshot.manifest).alpha
    for record in in_study(snapshot):
        if (found := confirmed.get(record.key)) and found.validation.n:
            samples = {"fresh validation": found.validation, "test": found.test} | found.other_tests
            words = (f"{name} {sample.mean_text(alpha)}" for name, sample in samples.items() if sample.n)
            table.add_note(f"Off the front, trial {record.trial} has {' and '.join(words)}.")


def front_table(snapshot: Snapshot, cost: Cost, latency: Cost | None) -> Table:
    manifest, metric, trials = snapshot.manifest, metric_of(snapshot.manifest), in_study(snapshot)
    results = [result for _, result in front_by(cost, results_of(snapshot))]
    front, guessing = [result.record for result in results], guessers(snapshot, results)
    table = Table(f"Pareto front of {manifest.name}", models=[result.id for result in results])
    table.values = [
        {"trial": result.id, "accuracy": result.record.accuracy, "score": result.score}
        | {"flops": result.record.flops, "params": result.record.params}
        | ({"latency_ms": latency.of(result.record)} if latency else {})
        | result.factors
        | ({} if guessing is None else {"beats_guessing": result.record.key not in guessing})
        for result in results
    ]
    table.add_column("Trial", [str(result.id) for result in results])
    table.add_column(metric.title, [r.sample.mean_text(r.alpha) + mark(r.record.key, guessing) for r in results])
    if manifest.data.folds:
        for row, result in zip(table.values, results, strict=True):
            row["score_low"], row["score_high"] = result.interval
    add_costs(table, front, latency)

    if front:
        complete = counted(sum(record.status == "complete" for record in trials), "complete trial")
        table.add_note(f"{len(front)} of {complete} on the front.")
        table.add_note(f"{metric.title} is {metric.meaning} on validation.", column=metric.title)
    else:
        table.add_note("No trial is complete, so there is no front.")
    note_lost_trials(table, snapshot, "main", RETRY)
    if guessing is not None:
        note_guessing(table, snapshot, results, guessing)
    for text in twin_notes((record.function_key, f"trial {record.trial}") for record in front):
        table.add_note(text)
    if paused := sum(record.status == "paused" for record in trials):
        what = f"{counted(paused, 'trial')} {'are' if paused > 1 else 'is'} paused, and so on no front"
        table.add_note(what, "a larger search.budget or search.trials takes up those that may reach it")

    confirmed, keys = confirmations(snapshot), [record.key for record in front]
    if confirmed.keys() & keys:
        add_fresh_scores(table, snapshot, fresh := list(map(confirmed.get, keys)))
        for name in other_test_names(manifest):
            add_other_test(table, name, fresh, rules_of(manifest).alpha)
    elif front and manifest.factors:
        table.add_note(
            "Each score is of one seed, and a search's winners are partly lucky", "see ablate confirm", metric.title
        )
    _note_confirmed_off_the_front(table, snapshot, {key: confirmed[key] for key in confirmed if key not in keys})
    for key, name in short_names(manifest.factors).items():
        table.add_column(name, [setting(result.factors[key]) for result in results], numeric=False)
    return table
