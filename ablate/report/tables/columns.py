"""The columns that a search's table and an ablation's both have: costs, and scores on fresh seeds."""

from collections.abc import Sequence

from ablate.analysis.conditions import manifests_by_dataset
from ablate.analysis.costs import Cost, HasCosts
from ablate.analysis.results import Confirmation
from ablate.analysis.stats.intervals import Comparison
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample
from ablate.formatting import quantity
from ablate.report.tables.notes import coverage, level, note_lost_trials
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.migrations import UNKNOWN_TEST


def add_costs(table: Table, models: Sequence[HasCosts], latency: Cost | None) -> None:
    table.add_column("FLOPs", [quantity(model.flops) for model in models])
    table.add_column("Params", [quantity(model.params) for model in models])
    if latency:
        table.add_column(latency.heading, [latency.text(latency.of(model)) for model in models])


def _add_means(table: Table, heading: str, name: str, samples: list[Sample], alpha: float) -> None:
    table.add_column(heading, [sample.mean_text(alpha) for sample in samples])
    for row, sample in zip(table.values, samples, strict=True):
        row[f"{name}_mean"] = sample.mean
        row[f"{name}_low"], row[f"{name}_high"] = sample.interval(alpha)


def add_other_test(table: Table, name: str, confirmed: list[Confirmation | None], alpha: float) -> None:
    """One of `data.tests`: each row's score on it, and its drop from the test split."""
    samples = [(found.other_tests if found else {}).get(name, Sample(())) for found in confirmed]
    _add_means(table, name, name, samples, alpha)
    drops, column = [found.drop(name, alpha) if found else Comparison() for found in confirmed], f"{name} drop"
    table.add_column(column, [drop.gap_text for drop in drops])
    for row, drop in zip(table.values, drops, strict=True):
        row |= {f"{name}_drop": drop.difference, f"{name}_drop_low": drop.low, f"{name}_drop_high": drop.high}
    table.add_note(
        f"{column} is Test minus {name}, in points, with a {level(alpha)} interval. It is paired on the weights, and "
        f"on the images that both have. Nothing was chosen or ordered by {name}",
        column=column,
    )


def add_fresh_scores(table: Table, snapshot: Snapshot, confirmed: list[Confirmation | None]) -> None:
    """What `ablate confirm` found for each row."""
    manifest, alpha = snapshot.manifest, rules_of(snapshot.manifest).alpha
    validation = [found.validation if found else Sample(()) for found in confirmed]
    test = [found.test if found else Sample(()) for found in confirmed]
    table.add_column("Fresh seeds", [sample.seeds_text for sample in validation])
    for row, sample in zip(table.values, validation, strict=True):
        row.update(confirm_n=sample.n, confirm_diverged=sample.diverged)
    _add_means(table, "Fresh validation", "confirm", validation, alpha)
    _add_means(table, "Test", "test", test, alpha)
    covered = coverage(snapshot, [bool(sample.images) for sample in (*validation, *test) if sample.n])
    table.add_note(
        f"Fresh validation and Test are means over retrainings on fresh seeds, with {level(alpha)} intervals "
        f"that cover {covered}. Nothing was chosen or ordered by the test split.",
        column=("Fresh validation", "Test"),
    )
    if manifest.test_fingerprint == UNKNOWN_TEST:
        table.add_note("Test is from ablate 0.1.0, which did not note its images", "confirm again to be sure", "Test")
    for part in manifests_by_dataset(manifest).values():
        if (split := part.test_splits.get(part.test_fingerprint or "")) and split.source != part.data.source:
            table.add_note(advice=f"The test split was read from {split.source}", column="Test")
    note_lost_trials(table, snapshot, "confirm", "run ablate confirm again")
