"""A run's result as one table: the front of a search, or the arms of an ablation."""

from dataclasses import replace

from ablate.analysis.budgets import cost_named
from ablate.analysis.confirmation import confirmations
from ablate.analysis.costs import Cost, study_latency
from ablate.analysis.trials import by_key, in_study
from ablate.formatting import FLOPS_MEANING, SEEN_IN_TRAINING, counted
from ablate.report.tables.ablation import arms_table
from ablate.report.tables.confirmation import add_fresh_scores, add_test_comparison, confirmed_off_the_front
from ablate.report.tables.notes import damage_note, lost_predictions
from ablate.report.tables.search import front_table
from ablate.report.tables.table import Note, Table, make_table
from ablate.store.folder import Snapshot


def model_ids(snapshot: Snapshot) -> dict[int, int]:
    """For each trial of the study itself, the id of its result: its own number, or that of its arm's first."""
    trials = in_study(snapshot)
    groups = by_key(trials).values() if snapshot.manifest.kind == "ablation" else ([record] for record in trials)
    return {record.trial: group[0].trial for group in groups for record in group}


def _notes_on_the_run(snapshot: Snapshot) -> list[Note | str]:
    notes: list[Note | str] = []
    if snapshot.manifest.trained_on_val:
        notes.append(SEEN_IN_TRAINING)
    if outside := sum(record.phase == "main" for record in snapshot.records) - len(in_study(snapshot)):
        notes.append(
            Note("", f"Kept on disk, and not shown: {counted(outside, 'trial')} outside the present study file")
        )
    if stale := sum(record.phase == "confirm" for record in snapshot.records) - len(in_study(snapshot, "confirm")):
        what = f"{counted(stale, 'fresh seed')} scored on another test split than the study has now"
        notes.append(Note("", f"Kept on disk, and not shown: {what}; see ablate confirm"))
    if snapshot.damaged:
        notes.append(damage_note(snapshot))
    return [*notes, *lost_predictions(snapshot)]


def result_table(snapshot: Snapshot, cost: Cost | None = None) -> Table:
    """A search's front is over `cost`, by default the study's own. A latency gets a column, as does one that
    limits the search.
    """
    cost, confirmed = cost or cost_named(snapshot), confirmations(snapshot)
    latency = cost if cost.is_latency else study_latency(snapshot)
    is_ablation = snapshot.manifest.kind == "ablation"
    draft = arms_table(snapshot, latency) if is_ablation else front_table(snapshot, cost, latency)
    if any(key in confirmed for key in draft.keys):
        add_fresh_scores(draft, snapshot, confirmed)
    elif draft.keys and not is_ablation and snapshot.manifest.factors:
        lucky = "Each score is of one seed, and a search's winners are partly lucky"
        draft.notes.append(Note(lucky, "see ablate confirm"))
    if is_ablation:
        add_test_comparison(draft, snapshot)
        first_trials = {record.key: record.trial for record in reversed(in_study(snapshot))}
        models = [first_trials.get(key) for key in draft.keys]
    else:
        draft.notes += confirmed_off_the_front(snapshot, confirmed, draft.keys)
        models = [row["trial"] for row in draft.values]
    draft.notes += [*_notes_on_the_run(snapshot), Note(FLOPS_MEANING, column="FLOPs")]
    if latency:
        draft.notes.append(Note(latency.meaning, column="Latency"))
    return replace(make_table(draft.title, draft.columns, draft.notes, draft.values), models=models)
