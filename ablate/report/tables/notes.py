"""The notes that several tables, or a table and the page, have in common."""

from collections import defaultdict
from collections.abc import Iterable

from ablate.analysis.arms import causes
from ablate.analysis.classes import FEW, confusion_of
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.analysis.trials import in_study
from ablate.formatting import counted, listed, percent
from ablate.report.tables.table import Note
from ablate.store.folder import Snapshot
from ablate.store.records import Phase

MARK = "†"  # after a score that is no better than guessing


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):.5g}%"


def coverage(snapshot: Snapshot, with_images: list[bool]) -> str:
    """What a table's intervals cover, given for each whether it has predictions to draw on."""
    both = "seeds and images" + ", with each group of images as one unit" * bool(snapshot.manifest.data.group)
    if all(with_images):
        return both
    if not any(with_images):
        return "seeds alone, for want of the trials' predictions"
    return f"{both}, but seeds alone where a trial has no predictions"


def lost_trials(snapshot: Snapshot, phase: Phase, advice: str) -> list[Note]:
    """Those that failed, with `advice` on how to retry them, and those that diverged."""
    notes = []
    for status in ("failed", "diverged"):
        if lost := [record for record in in_study(snapshot, phase) if record.status == status]:
            what = counted(len(lost), "fresh seed" if phase == "confirm" else "trial")
            notes.append(Note(f"{what} {status}{causes(lost)}", advice if status == "failed" else ""))
    return notes


def _rare_class_note(snapshot: Snapshot) -> list[Note]:
    data = snapshot.manifest.data
    count, name = min((pair for pair in zip(data.val_counts, data.classes, strict=False) if pair[0]), default=(FEW, ""))
    if count >= FEW or not metric_of(snapshot.manifest).by_class:
        return []
    images = counted(count, "validation image")
    return [Note(f"The class {name} has only {images} and counts as much as any other", "more of it would help most")]


def guessing_notes(snapshot: Snapshot, shown: list[Result]) -> tuple[set[str], list[Note | str]]:
    """The keys of the results to mark, and notes on guessing and on classes that the best result never predicts."""
    if (guess := guessing_score(snapshot.manifest)) is None or not shown:
        return set(), []
    among = sum(result.sample.n > 0 for result in results_of(snapshot))
    marked = {result.record.key for result in shown if no_better_than_guessing(snapshot, result, among)}
    notes = [
        f"Guessing scores {percent(guess, 2)}."
        + f" {MARK} No better than guessing, as far as these images can tell." * bool(marked)
    ]
    best = max((result for result in shown if result.sample.n), key=lambda result: result.score, default=None)
    if best and (confusion := confusion_of(snapshot, best.trials)) and confusion.never_predicted:
        notes.append(f"{best.name} never predicts the class {listed(confusion.never_predicted)}.")
    return marked, [*notes, *_rare_class_note(snapshot)]


def damage_note(snapshot: Snapshot) -> str:
    names = ", ".join(f"{path.parent.name}/{path.name}" for path in snapshot.damaged[:5])
    return (
        f"Left out: {counted(len(snapshot.damaged), 'damaged file')} ({names}{', ...' * (len(snapshot.damaged) > 5)})."
    )


def lost_predictions(snapshot: Snapshot) -> list[Note]:
    """Of the trials whose intervals need them. A search's own trials have none."""
    files, manifest, notes = snapshot.predictions, snapshot.manifest, []
    phases: list[Phase] = ["main", "confirm"] if manifest.kind == "ablation" else ["confirm"]
    for phase in phases:
        kept = [r for r in in_study(snapshot, phase) if r.status == "complete" and "predictions" in r.files]
        if files and (lost := sum(not files.is_whole(record, manifest.data.fingerprint) for record in kept)):
            what, command = ("trial", "run") if phase == "main" else ("fresh seed", "confirm")
            text = f"The predictions of {counted(lost, what)} are lost, so intervals that rest on them are too narrow"
            notes.append(Note(text, f"ablate {command} makes them again"))
    return notes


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
