"""A run's result as one table: the front of a search, or the arms of an ablation."""

from dataclasses import replace

from ablate.analysis.costs import Cost, cost_named, study_latency
from ablate.analysis.references import all_pairs, references, with_baseline
from ablate.analysis.trials import in_study, unjoined
from ablate.formatting import FLOPS_MEANING, SEEN_IN_TRAINING, counted
from ablate.report.tables.ablation import arms_table
from ablate.report.tables.notes import damage_note, note_folds
from ablate.report.tables.search import front_table
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import Phase


def _count_not_shown(snapshot: Snapshot, phase: Phase) -> int:
    return sum(record.phase == phase for record in snapshot.records) - len(unjoined(in_study(snapshot, phase)))


def _note_what_is_not_shown(table: Table, snapshot: Snapshot) -> None:
    if outside := _count_not_shown(snapshot, "main"):
        what = f"{counted(outside, 'trial')} outside the present study file"
        table.add_note(advice=f"Kept on disk, and not shown: {what}")
    if stale := _count_not_shown(snapshot, "confirm"):
        what = f"{counted(stale, 'fresh seed')} scored on another test split than the study has now"
        table.add_note(advice=f"Kept on disk, and not shown: {what}; see ablate confirm")
    if snapshot.damaged:
        table.add_note(damage_note(snapshot))


def _note_lost_predictions(table: Table, snapshot: Snapshot) -> None:
    """Of the trials whose intervals need them. A search's own trials have none, but for folds."""
    files, manifest = snapshot.predictions, snapshot.manifest
    phases: list[Phase] = ["main", "confirm"] if manifest.kind == "ablation" or manifest.data.folds else ["confirm"]
    for phase in phases:
        kept = [r for r in unjoined(in_study(snapshot, phase)) if r.status == "complete" and "predictions" in r.files]
        splits = [manifest.on(record.dataset).data.val_fingerprint(record.fold) for record in kept]
        if files and (lost := len(kept) - sum(map(files.is_whole, kept, splits))):
            what, command = ("trial", "run") if phase == "main" else ("fresh seed", "confirm")
            text = f"The predictions of {counted(lost, what)} are lost, so intervals that rest on them are too narrow"
            table.add_note(text, f"ablate {command} makes them again")


def _against(snapshot: Snapshot, baseline: str, latency: Cost | None) -> Table:
    """Every baseline's table is part of one family, of all pairs, so that trying each in turn gains nothing."""
    manifest = snapshot.manifest
    rebased = with_baseline(manifest, baseline)
    planned, asked = ({name: arm and arm.name for name, arm in references(m).items()} for m in (manifest, rebased))
    if asked == planned:
        return arms_table(snapshot, latency)
    family = all_pairs(rebased)
    table = arms_table(replace(snapshot, manifest=rebased), latency, family)
    table.add_note(
        f"The baseline here is {baseline}, which the study did not plan. So verdicts are corrected for the "
        f"{counted(family, 'comparison')} that all choices of baseline allow."
    )
    return table


def latency_shown(snapshot: Snapshot, cost: Cost) -> Cost | None:
    return cost if cost.is_latency else study_latency(snapshot)


def result_table(snapshot: Snapshot, cost: Cost | None = None, baseline: str | None = None) -> Table:
    """A search's front is over `cost`, by default the study's own. A latency gets a column, as does one that
    limits the search.
    """
    manifest, cost = snapshot.manifest, cost or cost_named(snapshot)
    latency = latency_shown(snapshot, cost)
    if baseline is not None:
        table = _against(snapshot, baseline, latency)
    else:
        table = arms_table(snapshot, latency) if manifest.kind == "ablation" else front_table(snapshot, cost, latency)
    note_folds(table, snapshot)
    if manifest.trained_on_val:
        table.add_note(SEEN_IN_TRAINING)
    _note_what_is_not_shown(table, snapshot)
    _note_lost_predictions(table, snapshot)
    table.add_note(FLOPS_MEANING, column="FLOPs")
    if latency:
        table.add_note(latency.meaning, column=latency.heading)
        for row in table.values:
            row["latency_runtime"] = latency.runtime
    return table
