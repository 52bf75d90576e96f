"""The notes that several tables, or a table and the page, have in common."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from ablate.analysis.arms import causes
from ablate.analysis.classes import FEW, confusion_of
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.analysis.trials import in_study
from ablate.formatting import counted, listed, percent
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import Phase

MARK = "†"  # after a score that is no better than guessing
Key = TypeVar("Key")


def names_by(pairs: Iterable[tuple[Key, str]]) -> dict[Key, list[str]]:
    """From pairs of a key and a name, so that models of which the same is to be said can share a note."""
    names = defaultdict(list)
    for key, name in pairs:
        names[key].append(name)
    return names


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):.5g}%"


def coverage(snapshot: Snapshot, with_images: list[bool]) -> str:
    """What a table's intervals cover, given for each whether it has predictions to draw on."""
    both = "seeds and images"
    if snapshot.manifest.data.group:
        both += ", with each group of images as one unit"
    if all(with_images):
        return both
    if not any(with_images):
        return "seeds alone, for want of the trials' predictions"
    return f"{both}, but seeds alone where a trial has no predictions"


def note_lost_trials(table: Table, snapshot: Snapshot, phase: Phase, advice: str) -> None:
    """Those that failed, with `advice` on how to retry them, and those that diverged."""
    for status in ("failed", "diverged"):
        if lost := [record for record in in_study(snapshot, phase) if record.status == status]:
            what = counted(len(lost), "fresh seed" if phase == "confirm" else "trial")
            table.add_note(f"{what} {status}{causes(lost)}", advice if status == "failed" else "")


def guessers(snapshot: Snapshot, shown: list[Result]) -> set[str] | None:
    """The keys of the results that are no better than guessing. None if there is nothing to tell it by."""
    if guessing_score(snapshot.manifest) is None or not shown:
        return None
    among = sum(result.sample.n > 0 for result in results_of(snapshot))
    return {result.record.key for result in shown if no_better_than_guessing(snapshot, result, among)}


def mark(key: str, guessing: set[str] | None) -> str:
    return MARK if guessing and key in guessing else ""


def note_guessing(table: Table, snapshot: Snapshot, shown: list[Result], guessing: set[str]) -> None:
    """Also the classes that the best result never predicts, and one that is too rare to be scored well."""
    legend = f" {MARK} No better than guessing, as far as these images can tell." if guessing else ""
    table.add_note(f"Guessing scores {percent(guessing_score(snapshot.manifest), 2)}.{legend}")
    best = max((result for result in shown if result.sample.n), key=lambda result: result.score, default=None)
    if best and (confusion := confusion_of(snapshot, best.trials)) and confusion.never_predicted:
        table.add_note(f"{best.name} never predicts the class {listed(confusion.never_predicted)}.")
    data = snapshot.manifest.data
    count, name = min((pair for pair in zip(data.val_counts, data.classes, strict=False) if pair[0]), default=(FEW, ""))
    if count < FEW and metric_of(snapshot.manifest).by_class:
        text = f"The class {name} has only {counted(count, 'validation image')} and counts as much as any other"
        table.add_note(text, "more of it would help most")


def damage_note(snapshot: Snapshot) -> str:
    names = listed((f"{path.parent.name}/{path.name}" for path in snapshot.damaged), 5)
    return f"Left out: {counted(len(snapshot.damaged), 'damaged file')} ({names})."


def twin_notes(models: Iterable[tuple[str, str]]) -> list[str]:
    """A note for each group of models on a front, given as (function key, name), that compute the same function."""
    return [
        f"On the front, {' and '.join(names)} compute the same function: they differ in cost only, "
        "and any other gap between them is noise."
        for names in names_by(models).values()
        if len(names) > 1
    ]
