"""An ablation's table: each arm against its reference, on validation and, once confirmed, on the test split."""

from dataclasses import replace
from typing import Any

from ablate.analysis import arms
from ablate.analysis.arms import ArmResult
from ablate.analysis.costs import Cost
from ablate.analysis.metrics import metric_of
from ablate.analysis.results import confirmations, results_of
from ablate.analysis.stats.advice import advice_text
from ablate.analysis.stats.compare import summary_row
from ablate.analysis.stats.intervals import SEEDS_ALONE, Comparison
from ablate.analysis.stats.looks import Rules, rules_of
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import trouble
from ablate.formatting import MISSING, counted, percent, setting, signed
from ablate.report.tables.columns import add_costs, add_fresh_scores
from ablate.report.tables.differences import difference_note, differing_keys, resolved_settings
from ablate.report.tables.notes import coverage, guessers, level, mark, names_by, note_guessing
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import Arm, Manifest


def _mean_and_deviation(sample: Sample) -> str:
    return percent(sample.mean, 2) + (f" ± {100 * sample.std:.2f}" if sample.n > 1 else "")


def _difference_text(comparison: Comparison) -> str:
    return MISSING if comparison.verdict == "baseline" else comparison.gap_text


def _tuned_to_an_edge(arm: Arm) -> bool:
    return len(arm.rates_tried) > 1 and arm.tuned_lr in (arm.rates_tried[0], arm.rates_tried[-1])


def _difference_meaning(snapshot: Snapshot, results: list[ArmResult]) -> str:
    """The end of a sentence that starts with the heading of a column of differences."""
    tested = [result.comparison.covers != SEEDS_ALONE for result in results if result.comparison.covers]
    covered = coverage(snapshot, tested or [bool(result.sample.images) for result in results if result.sample.n])
    interval = f"a {level(rules_of(snapshot.manifest).alpha)} interval that covers {covered}"
    return f"from {arms.reference_words(results)}, in points, with {interval}"


def _note_looks(table: Table, results: list[ArmResult], rules: Rules, column: str) -> None:
    """For comparisons whose level is not the one that the present study file alone would give."""
    planned = [1 - rules.alpha * rules.share(last) for last in (False, True)]
    tested = (((r.comparison.unplanned_looks, r.comparison.level), r.arm.name) for r in results if r.comparison.covers)
    for (looks, drawn), who in names_by(tested).items():
        if not looks and drawn in planned:
            continue
        why = f"{counted(looks, 'earlier look')} at fewer seeds" if looks else "the looks that seeds: auto had planned"
        text = f"{column} of {'; '.join(who)}: corrected for {why}, so its interval is drawn at {level(1 - drawn)}"
        table.add_note(text, column=column)


def _method_note(snapshot: Snapshot, results: list[ArmResult], rules: Rules) -> str:
    metric = metric_of(snapshot.manifest)
    note = (
        f"{metric.title} is the mean ± the standard deviation over seeds of {metric.meaning} on validation. "
        f"Difference is {_difference_meaning(snapshot, results)}. "
        f"Verdicts are Holm-corrected; equivalent means within {100 * rules.margin:g} points."
    )
    if len(rules.looks) > 1:
        early, last = level(rules.alpha * rules.share(last=False)), level(rules.alpha * rules.share(last=True))
        note += f" As seeds were added by the results, an interval is drawn at {early}, or {last} at its last look."
    return note


def _note_on_comparison(result: ArmResult, samples: dict[str, Sample]) -> str:
    """An arm's trouble is told once, on its own line, and not on the line of each arm that it holds up."""
    reference = samples[result.reference.name] if result.reference else result.sample
    if result.comparison.verdict == arms.COST_ONLY or not (trouble(result.sample) or trouble(reference)):
        return result.comparison.note
    if result.sample.diverged and result.sample.n:
        return "the score is of the seeds that survived"
    if reference.name != result.sample.name and (reference.diverged or reference.failed):
        return f"compared with {reference.name}, which {trouble(reference)}"
    return ""


def _remarks(result: ArmResult, samples: dict[str, Sample], group: str | None) -> list[tuple[str, str]]:
    """Each as its text, and its advice, which a paper's table leaves out."""
    arm, remarks = result.arm, []
    if arm.resized:
        resized = ", ".join(f"{key} = {setting(value)}" for key, value in arm.resized.items())
        remarks.append((f"resized to {resized}", ""))
    if _tuned_to_an_edge(arm):
        edge = "lowest" if arm.tuned_lr == arm.rates_tried[0] else "highest"
        remarks.append((f"its best rate is the {edge} that was tried, so a better one may lie beyond", ""))
    what_happened, retry, _ = (arms.trouble_note(result) or "").partition(arms.RETRY)
    remarks.append((what_happened.removesuffix("; "), retry))
    return [*remarks, (_note_on_comparison(result, samples), ""), ("", advice_text(result.comparison, group))]


def _note_arms(table: Table, results: list[ArmResult], group: str | None) -> None:
    samples = {result.arm.name: result.sample for result in results}
    remarks = ((remark, result.arm.name) for result in results for remark in _remarks(result, samples, group))
    for (text, advice), names in names_by(remarks).items():
        if text:
            table.add_note(f"{'; '.join(names)}: {text}", advice)
        elif advice:
            table.add_note(advice=f"{'; '.join(names)}: {advice}")
    if waiting := sum({result.arm.key: result.sample.waiting for result in results}.values()):
        table.add_note(
            f"The study is not finished: {counted(waiting, 'trial')} to go. A verdict waits for all its seeds."
        )


def _add_controls(table: Table, manifest: Manifest, results: list[ArmResult]) -> None:
    """What was done to make the comparison fair."""
    design, compared = arms.design(manifest), [result.arm for result in results]
    if arms.compares_by_length(manifest):
        table.add_note("Each arm is compared with the baseline's settings at the same training length.")
    if design.get("match"):
        table.add_column("Mismatch", [MISSING if a.mismatch is None else f"{signed(a.mismatch, 1)}%" for a in compared])
        matched = "FLOPs" if design["match"] == "flops" else "parameters"
        table.add_note(f"Arms were resized toward the baseline's {matched}; Mismatch is what remains.")
    if any(arm.tuned_lr is not None for arm in compared):
        table.add_column(
            "Tuned lr", [setting(a.tuned_lr) + (" (edge)" if _tuned_to_an_edge(a) else "") for a in compared]
        )
        how = "found by a search of its own" if design.get("tune") == "auto" else "chosen from the same grid"
        table.add_note(f"Each arm's learning rate was {how}, on a seed that is not compared.")


def _add_differences(table: Table, manifest: Manifest, results: list[ArmResult]) -> None:
    """The settings that only follow from an arm's own, as notes and as values."""
    settings = resolved_settings(results)
    for words, names in names_by((difference_note(r, settings), r.arm.name) for r in results).items():
        if words:
            table.add_note(f"{'; '.join(names)}: {words}")
    followers = [key for key in differing_keys(settings) if key not in manifest.factors]
    for row, result in zip(table.values, results, strict=True):
        row |= {key: settings.get(result.arm.name, {}).get(key) for key in followers}


def _add_test_comparison(table: Table, snapshot: Snapshot) -> None:
    results = arms.results_on_test(snapshot)
    if not any(result.sample.n for result in results):
        return
    comparisons = [result.comparison for result in results]
    table.add_column("Test difference", map(_difference_text, comparisons))
    table.add_column("Test verdict", [comparison.verdict for comparison in comparisons], numeric=False)
    for row, comparison in zip(table.values, comparisons, strict=True):
        row["test_difference"] = comparison.difference
        row["test_difference_low"], row["test_difference_high"] = comparison.low, comparison.high
        row["test_verdict"] = comparison.verdict
    meaning = _difference_meaning(snapshot, results)
    table.add_note(f"Test difference is on the test split and the fresh seeds, {meaning}", column="Test difference")
    table.add_note("Test verdicts are Holm-corrected among themselves", column="Test verdict")
    _note_looks(table, results, replace(rules_of(snapshot.manifest), max_seeds=None), "Test difference")
    # An arm of cost only is explained by the main comparison.
    noted = (r for r in results if r.comparison.note and r.comparison.verdict != arms.COST_ONLY)
    for note, names in names_by((r.comparison.note, r.arm.name) for r in noted).items():
        table.add_note(f"On test, {'; '.join(names)}: {note}", column="Test verdict")


def _values(result: ArmResult) -> dict[str, Any]:
    arm = result.arm
    return summary_row(arm.name, result.sample, result.comparison) | {
        "reference": result.reference.name if result.reference else None,
        **arm.model_dump(include={"flops", "params", "mismatch", "tuned_lr"}),
        "tuned_to_an_edge": _tuned_to_an_edge(arm),
        **arm.factors,
    }


def arms_table(snapshot: Snapshot, latency: Cost | None) -> Table:
    manifest, rules = snapshot.manifest, rules_of(snapshot.manifest)
    results, models = arms.arm_results(snapshot), results_of(snapshot)
    guessing = guessers(snapshot, models)
    table = Table(f"Ablation {manifest.name}", values=list(map(_values, results)))
    table.models = [result.trials[0].trial if result.trials else None for result in results]
    table.add_column("Arm", [r.arm.name for r in results], numeric=False)
    table.add_column(
        metric_of(manifest).title, [_mean_and_deviation(r.sample) + mark(r.arm.key, guessing) for r in results]
    )
    table.add_column("Seeds", [r.sample.seeds_text for r in results])
    table.add_column("Difference", [_difference_text(r.comparison) for r in results])
    table.add_column("Verdict", [r.comparison.verdict for r in results], numeric=False)
    add_costs(table, [r.arm for r in results], latency)

    table.add_note(_method_note(snapshot, results, rules))
    if guessing is not None:
        note_guessing(table, snapshot, models, guessing)
    _add_controls(table, manifest, results)
    _add_differences(table, manifest, results)
    _note_looks(table, results, rules, "Difference")
    _note_arms(table, results, manifest.data.group)
    for row, result in zip(table.values, results, strict=True):
        if latency:
            row["latency_ms"] = latency.of(result.arm)
        if guessing is not None:
            row["beats_guessing"] = result.arm.key not in guessing if result.sample.n else None

    confirmed = confirmations(snapshot)
    if any(fresh := [None if r.arm.pending else confirmed.get(r.arm.key) for r in results]):
        add_fresh_scores(table, snapshot, fresh)
    _add_test_comparison(table, snapshot)
    return table
