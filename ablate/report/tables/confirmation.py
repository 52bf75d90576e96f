"""What `ablate confirm` adds to a table: scores on fresh seeds, and an ablation's comparison on the test split."""

from collections import defaultdict
from dataclasses import replace

from ablate.analysis.arms import COST_ONLY, results_on_test, seeds_text
from ablate.analysis.confirmation import Confirmation
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample
from ablate.analysis.trials import in_study
from ablate.formatting import with_interval
from ablate.report.tables.ablation import difference_meaning, difference_text, look_notes
from ablate.report.tables.draft import Draft
from ablate.report.tables.notes import coverage, level, lost_trials
from ablate.report.tables.table import Column, Note
from ablate.store.folder import Snapshot
from ablate.store.migrations import UNKNOWN_TEST


def add_fresh_scores(draft: Draft, snapshot: Snapshot, confirmed: dict[str, Confirmation]) -> None:
    alpha, nothing = rules_of(snapshot.manifest).alpha, Sample(())
    validation = [confirmed[key].validation if key in confirmed else nothing for key in draft.keys]
    test = [confirmed[key].test if key in confirmed else nothing for key in draft.keys]
    columns = [Column("Fresh seeds", [seeds_text(sample) for sample in validation])]
    for row, sample in zip(draft.values, validation, strict=True):
        row.update(confirm_n=sample.n, confirm_diverged=sample.diverged)
    for heading, name, samples in (("Fresh validation", "confirm", validation), ("Test", "test", test)):
        figures = [(sample.mean, *sample.interval(alpha)) for sample in samples]
        columns.append(Column(heading, [with_interval(*figure) for figure in figures]))
        for row, figure in zip(draft.values, figures, strict=True):
            row.update(zip((f"{name}_mean", f"{name}_low", f"{name}_high"), figure, strict=True))
    settings = len(snapshot.manifest.factors) if snapshot.manifest.kind == "search" else 0  # these columns stay last
    at = len(draft.columns) - settings
    draft.columns[at:at] = columns
    covered = coverage(snapshot, [bool(sample.images) for sample in (*validation, *test) if sample.n])
    draft.notes.append(
        f"Fresh validation and Test are means over retrainings on fresh seeds, with {level(alpha)} intervals "
        f"that cover {covered}. Nothing was chosen or ordered by the test split."
    )
    manifest = snapshot.manifest
    if manifest.test_fingerprint == UNKNOWN_TEST:
        draft.notes.append(Note("Test is from ablate 0.1.0, which did not note its images", "confirm again to be sure"))
    elif (split := manifest.test_splits.get(manifest.test_fingerprint or "")) and split.source != manifest.data.source:
        draft.notes.append(Note("", f"The test split was read from {split.source}"))
    draft.notes += lost_trials(snapshot, "confirm", "run ablate confirm again")


def add_test_comparison(draft: Draft, snapshot: Snapshot) -> None:
    """To an ablation's table, if any of its arms has a test score."""
    results = results_on_test(snapshot)
    if not any(result.sample.n for result in results):
        return
    findings = [result.finding for result in results]
    draft.columns += [
        Column("Test difference", list(map(difference_text, findings))),
        Column("Test verdict", [finding.verdict for finding in findings], False),
    ]
    for row, finding in zip(draft.values, findings, strict=True):
        row["test_difference"] = finding.difference
        row["test_difference_low"], row["test_difference_high"] = finding.low, finding.high
        row["test_verdict"] = finding.verdict
    meaning = difference_meaning(snapshot, results)
    draft.notes += [
        Note(f"Test difference is on the test split and the fresh seeds, {meaning}", column="Test difference"),
        Note("Test verdicts are Holm-corrected among themselves", column="Test verdict"),
        *look_notes(results, replace(rules_of(snapshot.manifest), max_seeds=None), "Test difference"),
    ]
    remarks = defaultdict(list)
    for result in results:
        if result.finding.note and result.finding.verdict != COST_ONLY:  # the main comparison explains that one
            remarks[result.finding.note].append(result.arm.name)
    draft.notes += [
        Note(f"On test, {'; '.join(names)}: {note}", column="Test verdict") for note, names in remarks.items()
    ]


def confirmed_off_the_front(snapshot: Snapshot, confirmed: dict[str, Confirmation], front: list[str]) -> list[str]:
    alpha, notes = rules_of(snapshot.manifest).alpha, []
    for record in in_study(snapshot):
        if record.key not in front and (found := confirmed.get(record.key)) and found.validation.n:
            samples = {"fresh validation": found.validation, "test": found.test}
            words = (f"{name} {with_interval(s.mean, *s.interval(alpha))}" for name, s in samples.items() if s.n)
            notes.append(f"Off the front, trial {record.trial} has {' and '.join(words)}.")
    return notes
