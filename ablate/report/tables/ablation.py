"""An ablation's table: each arm against its reference, on validation and, once confirmed, on the test split."""

from dataclasses import replace
from typing import Any

from ablate.analysis import arms
from ablate.analysis.arms import ArmResult
from ablate.analysis.conditions import Namer
from ablate.analysis.costs import Cost
from ablate.analysis.metrics import metric_of
from ablate.analysis.references import design, is_grid_of_lengths
from ablate.analysis.results import confirmations, results_of
from ablate.analysis.stats.advice import advice_text
from ablate.analysis.stats.compare import summary_row
from ablate.analysis.stats.intervals import COST_ONLY, SEEDS_ALONE, Comparison
from ablate.analysis.stats.looks import Rules, rules_of
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import trouble
from ablate.formatting import MISSING, counted, percent, setting, signed
from ablate.report.tables.columns import add_costs, add_fresh_scores, add_other_test
from ablate.report.tables.conditions import (
    add_arm_names,
    add_flops_to_match,
    add_summary_rows,
    add_summary_values,
    heading,
)
from ablate.report.tables.differences import difference_note, differing_keys, resolved_settings
from ablate.report.tables.notes import coverage, guessers, level, mark, names_by, note_guessing
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import Arm, Manifest
from ablate.study.sections import AblationSpec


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


def _note_looks(table: Table, results: list[ArmResult], rules: Rules, column: str, namer: Namer) -> None:
    """For comparisons whose level is not the one that the present study file alone would give."""
    planned = [1 - rules.alpha * rules.share(last) for last in (False, True)]
    tested = (((r.comparison.unplanned_looks, r.comparison.level), r.arm.name) for r in results if r.comparison.covers)
    for (looks, drawn), who in names_by(tested).items():
        if not looks and drawn in planned:
            continue
        why = f"{counted(looks, 'earlier look')} at fewer seeds" if looks else "the looks that seeds: auto had planned"
        text = f"{column} of {namer.several(who)}: corrected for {why}, so its interval is drawn at {level(1 - drawn)}"
        table.add_note(text, column=column)


def _note_method(table: Table, snapshot: Snapshot, results: list[ArmResult], rules: Rules) -> None:
    metric = metric_of(snapshot.manifest)
    score = f"{metric.title} is the mean ± the standard deviation over seeds of {metric.meaning} on validation."
    table.add_note(score, column=metric.title)
    table.add_note(f"Difference is {_difference_meaning(snapshot, results)}.", column="Difference")
    verdicts = f"Verdicts are Holm-corrected; equivalent means within {100 * rules.margin:g} points."
    table.add_note(verdicts, column="Verdict")
    if len(rules.looks) > 1:
        early, last = level(rules.alpha * rules.share(last=False)), level(rules.alpha * rules.share(last=True))
        looks = f"As seeds were added by the results, an interval is drawn at {early}, or {last} at its last look."
        table.add_note(looks, column="Difference")


def _note_on_comparison(result: ArmResult, samples: dict[str, Sample]) -> str:
    """An arm's trouble is told once, on its own line, and not on the line of each arm that it holds up."""
    reference = samples[result.reference.name] if result.reference else result.sample
    if result.comparison.verdict == COST_ONLY or not (trouble(result.sample) or trouble(reference)):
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
    advice = "" if result.summary else advice_text(result.comparison, group)  # the summary has its own
    return [*remarks, (_note_on_comparison(result, samples), ""), ("", advice)]


def _note_arms(table: Table, results: list[ArmResult], manifest: Manifest, namer: Namer) -> None:
    samples = {result.arm.name: result.sample for result in results}
    groups = [manifest.on(result.arm.dataset).data.group for result in results]
    remarks = (
        (each, r.arm.name) for r, group in zip(results, groups, strict=True) for each in _remarks(r, samples, group)
    )
    for (text, advice), names in names_by(remarks).items():
        if text:
            table.add_note(f"{namer.several(names)}: {text}", advice)
        elif advice:
            table.add_note(advice=f"{namer.several(names)}: {advice}")
    if waiting := sum({result.arm.key: result.sample.waiting for result in results}.values()):
        table.add_note(
            f"The study is not finished: {counted(waiting, 'trial')} to go. A verdict waits for all its seeds."
        )


def _add_controls(table: Table, manifest: Manifest, results: list[ArmResult], is_rebased: bool) -> None:
    """What was done to make the comparison fair."""
    section, compared = design(manifest), [result.arm for result in results]
    if is_grid_of_lengths(manifest):
        table.add_note("Each arm is compared with the baseline's settings at the same training length.")
    elif table.naming > 1:
        table.add_note(f"Each arm is compared with {arms.reference_words(results)} in its own condition.")
    if any(arm.mismatch is not None for arm in compared):
        table.add_column("Mismatch", [MISSING if a.mismatch is None else f"{signed(a.mismatch, 1)}%" for a in compared])
        measures = map(AblationSpec(**section).match_of, (arm.variant or arm.name for arm in compared))
        matched = " or ".join(dict.fromkeys("FLOPs" if each == "flops" else "parameters" for each in measures if each))
        whose = "the study's own baseline's" if is_rebased else "the baseline's"
        table.add_note(f"Arms were resized toward {whose} {matched}; Mismatch is what remains.", column="Mismatch")
    if any(arm.tuned_lr is not None for arm in compared):
        table.add_column(
            "Tuned lr", [setting(a.tuned_lr) + (" (edge)" if _tuned_to_an_edge(a) else "") for a in compared]
        )
        how = "found by a search of its own" if section.get("tune") == "auto" else "chosen from the same grid"
        table.add_note(f"Each arm's learning rate was {how}, on a seed that is not compared.", column="Tuned lr")


def _add_differences(table: Table, manifest: Manifest, results: list[ArmResult], namer: Namer) -> None:
    """The settings that only follow from an arm's own, as notes and as values."""
    settings = resolved_settings(results)
    for words, names in names_by((difference_note(r, settings, namer), r.arm.name) for r in results).items():
        if words:
            table.add_note(f"{namer.several(names)}: {words}")
    followers = [key for key in differing_keys(settings) if key not in manifest.factors]
    for row, result in zip(table.values, results, strict=True):
        row |= {key: settings.get(result.arm.name, {}).get(key) for key in followers}


def _add_test_comparison(table: Table, snapshot: Snapshot, results: list[ArmResult], other: str | None = None) -> None:
    """On the test split, or on an `other` test set."""
    name, prefix, namer = other or "test", other or "Test", Namer(snapshot.manifest)
    differences, verdicts = heading(prefix, "difference"), heading(prefix, "verdict")
    comparisons = [result.comparison for result in results]
    table.add_column(differences, map(_difference_text, comparisons))
    table.add_column(verdicts, [comparison.verdict for comparison in comparisons], numeric=False)
    for row, comparison in zip(table.values, comparisons, strict=True):
        row[f"{name}_difference"] = comparison.difference
        row[f"{name}_difference_low"], row[f"{name}_difference_high"] = comparison.low, comparison.high
        row[f"{name}_verdict"] = comparison.verdict
    add_summary_values(table, namer, results, f"{name}_")
    where, meaning = other or "the test split", _difference_meaning(snapshot, results)
    table.add_note(f"{differences} is on {where} and the fresh seeds, {meaning}", column=differences)
    among = "among those of all further test sets" if other else "among themselves"
    table.add_note(f"{verdicts}s are Holm-corrected {among}", column=verdicts)
    _note_looks(table, results, replace(rules_of(snapshot.manifest), max_seeds=None), differences, namer)
    # An arm of cost only is explained by the main comparison.
    noted = (r for r in results if r.comparison.note and r.comparison.verdict != COST_ONLY)
    for note, names in names_by((r.comparison.note, r.arm.name) for r in noted).items():
        table.add_note(f"On {name}, {namer.several(names)}: {note}", column=verdicts)


def _add_confirmation(table: Table, snapshot: Snapshot, rows: list[Arm], family: int) -> dict[str, list[ArmResult]]:
    """Returns the results that it compared, by the prefix of their headings."""
    confirmed, compared = confirmations(snapshot), {}
    if not any(fresh := [None if arm.pending else confirmed.get(arm.key) for arm in rows]):
        return {}
    table.start_block()
    add_fresh_scores(table, snapshot, fresh)
    on_test = arms.results_on_test(snapshot, family)
    if any(result.sample.n for result in on_test):
        _add_test_comparison(table, snapshot, on_test)
        add_flops_to_match(table, snapshot.manifest, on_test, "Test")
        compared["Test"] = on_test
    for name, results in arms.results_on_other_tests(snapshot, family).items():
        table.start_block()
        add_other_test(table, name, fresh, rules_of(snapshot.manifest).alpha)
        _add_test_comparison(table, snapshot, results, name)
        compared[name] = results
    return compared


def _values(result: ArmResult) -> dict[str, Any]:
    arm = result.arm
    return summary_row(arm.name, result.sample, result.comparison) | {
        "reference": result.reference.name if result.reference else None,
        **arm.model_dump(include={"flops", "params", "mismatch", "tuned_lr"}),
        "tuned_to_an_edge": _tuned_to_an_edge(arm),
        **arm.factors,
        **arm.condition,
    }


def arms_table(snapshot: Snapshot, latency: Cost | None, family: int = 0) -> Table:
    """`family` is the number of comparisons to correct for, where the baseline is not the study's own."""
    manifest, rules, namer = snapshot.manifest, rules_of(snapshot.manifest), Namer(snapshot.manifest)
    results, models = arms.arm_results(snapshot, family), results_of(snapshot)
    guessing = guessers(snapshot, models)
    table = Table(f"Ablation {manifest.name}", values=list(map(_values, results)))
    table.models = [result.trials[0].trial if result.trials else None for result in results]
    add_arm_names(table, namer, results)
    table.add_column(
        metric_of(manifest).title, [_mean_and_deviation(r.sample) + mark(r.arm.key, guessing) for r in results]
    )
    table.add_column("Seeds", [r.sample.seeds_text for r in results])
    table.add_column("Difference", [_difference_text(r.comparison) for r in results])
    table.add_column("Verdict", [r.comparison.verdict for r in results], numeric=False)
    add_costs(table, [r.arm for r in results], latency)

    _note_method(table, snapshot, results, rules)
    if guessing is not None:
        note_guessing(table, snapshot, models, guessing)
    add_flops_to_match(table, manifest, results)
    add_summary_values(table, namer, results)
    _add_controls(table, manifest, results, is_rebased=family > 0)
    _add_differences(table, manifest, results, namer)
    _note_looks(table, results, rules, "Difference", namer)
    _note_arms(table, results, manifest, namer)
    for row, result in zip(table.values, results, strict=True):
        if latency:
            row["latency_ms"] = latency.of(result.arm)
        if guessing is not None:
            row["beats_guessing"] = result.arm.key not in guessing if result.sample.n else None

    on_tests = _add_confirmation(table, snapshot, [result.arm for result in results], family)
    add_summary_rows(table, manifest, {"": results} | on_tests)
    for row, result in zip(table.values, results, strict=True):
        if result.arm.variant:
            row["variant"] = result.arm.variant
    return table
