"""The notes that several tables, or a table and the page, have in common."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from ablate.analysis.arms import causes
from ablate.analysis.classes import FEW, confusion_of
from ablate.analysis.conditions import Namer, manifests_by_dataset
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
    if any(part.data.group for part in manifests_by_dataset(snapshot.manifest).values()):
        both += ", with each group of images as one unit"
    if all(with_images):
        return both
    if not any(with_images):
        return "seeds alone, for want of the trials' predictions"
    return f"{both}, but seeds alone where a trial has no predictions"


def note_folds(table: Table, snapshot: Snapshot) -> None:
    counts = sorted({len(part.data.folds) for part in manifests_by_dataset(snapshot.manifest).values()} - {0})
    if counts:
        folds = " or ".join(map(str, counts))
        table.add_note(
            f"With folds, a seed's score is the mean of {folds}. Intervals on validation are widened for the training "
            "images that folds share."
        )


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


def _note_classes(table: Table, snapshot: Snapshot, shown: list[Result], dataset: str | None, where: str) -> None:
    """The classes that the best result on a data set never predicts, and one that is too rare to be scored well."""
    scored = (result for result in shown if result.sample.n and result.record.dataset == dataset)
    best = max(scored, key=lambda result: result.score, default=None)
    if best and (confusion := confusion_of(snapshot, best.trials)) and confusion.never_predicted:
        table.add_note(f"{best.name} never predicts the class {listed(confusion.never_predicted)}.")
    data = snapshot.manifest.on(dataset).data
    count, name = min((pair for pair in zip(data.val_counts, data.classes, strict=False) if pair[0]), default=(FEW, ""))
    if count < FEW and metric_of(snapshot.manifest).by_class:
        text = f"The class {name} has only {counted(count, 'validation image')}{where} and counts as much as any other"
        table.add_note(text, "more of it would help most")


def note_guessing(table: Table, snapshot: Snapshot, shown: list[Result], guessing: set[str]) -> None:
    legend = f" {MARK} No better than guessing, as far as these images can tell." if guessing else ""
    places = {dataset: f" with {name}" if name else "" for dataset, name in Namer(snapshot.manifest).datasets().items()}
    scores = names_by((percent(guessing_score(snapshot.manifest.on(each)), 2), where) for each, where in places.items())
    told = [score + (" and".join(wheres) if len(scores) > 1 else "") for score, wheres in scores.items()]
    table.add_note(f"Guessing scores {'; '.join(told)}.{legend}", column=metric_of(snapshot.manifest).title)
    for dataset, where in places.items():
        _note_classes(table, snapshot, shown, dataset, where)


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
