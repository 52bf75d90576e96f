"""A run's result as one table: the front of a search, or the arms of an ablation."""

from ablate.analysis.costs import Cost, cost_named, study_latency
from ablate.analysis.trials import in_study
from ablate.formatting import FLOPS_MEANING, SEEN_IN_TRAINING, counted
from ablate.report.tables.ablation import arms_table
from ablate.report.tables.notes import damage_note
from ablate.report.tables.search import front_table
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import Phase


def _note_what_is_not_shown(table: Table, snapshot: Snapshot) -> None:
    if outside := sum(record.phase == "main" for record in snapshot.records) - len(in_study(snapshot)):
        what = f"{counted(outside, 'trial')} outside the present study file"
        table.add_note(advice=f"Kept on disk, and not shown: {what}")
    if stale := sum(record.phase == "confirm" for record in snapshot.records) - len(in_study(snapshot, "confirm")):
        what = f"{counted(stale, 'fresh seed')} scored on another test split than the study has now"
        table.add_note(advice=f"Kept on disk, and not shown: {what}; see ablate confirm")
    if snapshot.damaged:
        table.add_note(damage_note(snapshot))


def _note_lost_predictions(table: Table, snapshot: Snapshot) -> None:
    """Of the trials whose intervals need them. A search's own trials have none."""
    files, manifest = snapshot.predictions, snapshot.manifest
    phases: list[Phase] = ["main", "confirm"] if manifest.kind == "ablation" else ["confirm"]
    for phase in phases:
        kept = [r for r in in_study(snapshot, phase) if r.status == "complete" and "predictions" in r.files]
        if files and (lost := sum(not files.is_whole(record, manifest.data.fingerprint) for record in kept)):
            what, command = ("trial", "run") if phase == "main" else ("fresh seed", "confirm")
            text = f"The predictions of {counted(lost, what)} are lost, so intervals that rest on them are too narrow"
            table.add_note(text, f"ablate {command} makes them again")


def result_table(snapshot: Snapshot, cost: Cost | None = None) -> Table:
    """A search's front is over `cost`, by default the study's own. A latency gets a column, as does one that
    limits the search.
    """
    manifest, cost = snapshot.manifest, cost or cost_named(snapshot)
    latency = cost if cost.is_latency else study_latency(snapshot)
    table = arms_table(snapshot, latency) if manifest.kind == "ablation" else front_table(snapshot, cost, latency)
    if manifest.trained_on_val:
        table.add_note(SEEN_IN_TRAINING)
    _note_what_is_not_shown(table, snapshot)
    _note_lost_predictions(table, snapshot)
    table.add_note(FLOPS_MEANING, column="FLOPs")
    if latency:
        table.add_note(latency.meaning, column="Latency")
    return table
