"""An ablation's table: each arm against its reference, on validation."""

from collections import defaultdict

from ablate.analysis import arms
from ablate.analysis.costs import Cost
from ablate.analysis.metrics import metric_of
from ablate.analysis.results import results_of
from ablate.analysis.stats.looks import Rules, rules_of
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import SEEDS_ALONE, Finding, trouble
from ablate.formatting import MISSING, counted, gap_with_interval, percent, setting, signed
from ablate.report.tables.differences import difference_note, differing_keys, resolved_settings
from ablate.report.tables.draft import Draft, cost_columns
from ablate.report.tables.notes import MARK, coverage, guessing_notes, level
from ablate.report.tables.table import Column, Note
from ablate.store.folder import Snapshot


def _mean_and_deviation(sample: Sample) -> str:
    return percent(sample.mean, 2) + (f" ± {100 * sample.std:.2f}" if sample.n > 1 else "")


def difference_text(finding: Finding) -> str:
    if finding.verdict == "baseline":
        return MISSING
    return gap_with_interval(finding.difference, finding.low, finding.high)


def difference_meaning(snapshot: Snapshot, results: list[arms.ArmResult]) -> str:
    """The end of a sentence that starts with the heading of a column of differences."""
    tested = [result.finding.covers != SEEDS_ALONE for result in results if result.finding.covers]
    covered = coverage(snapshot, tested or [bool(result.sample.images) for result in results if result.sample.n])
    interval = f"a {level(rules_of(snapshot.manifest).alpha)} interval that covers {covered}"
    return f"from {arms.reference_words(results)}, in points, with {interval}"


def look_notes(results: list[arms.ArmResult], rules: Rules, column: str) -> list[Note]:
    """For comparisons whose level is not the one that the present study file alone would give."""
    planned = [1 - rules.alpha * rules.share(last) for last in (False, True)]
    names = defaultdict(list)
    for result in results:
        finding = result.finding
        if finding.covers and (finding.unplanned_looks or finding.level not in planned):
            names[finding.unplanned_looks, finding.level].append(result.arm.name)
    notes = []
    for (looks, drawn), who in names.items():
        why = f"{counted(looks, 'earlier look')} at fewer seeds" if looks else "the looks that seeds: auto had planned"
        text = f"{column} of {'; '.join(who)}: corrected for {why}, so its interval is drawn at {level(1 - drawn)}"
        notes.append(Note(text, column=column))
    return notes


def _method_note(snapshot: Snapshot, results: list[arms.ArmResult], rules: Rules) -> str:
    metric = metric_of(snapshot.manifest)
    note = (
        f"{metric.title} is the mean ± the standard deviation over seeds of {metric.meaning} on validation. "
        f"Difference is {difference_meaning(snapshot, results)}. "
        f"Verdicts are Holm-corrected; equivalent means within {100 * rules.margin:g} points."
    )
    if len(rules.looks) > 1:
        early, last = level(rules.alpha * rules.share(last=False)), level(rules.alpha * rules.share(last=True))
        note += f" As seeds were added by the results, an interval is drawn at {early}, or {last} at its last look."
    return note


def _note_on_comparison(result: arms.ArmResult, samples: dict[str, Sample]) -> str | None:
    """An arm's trouble is told once, on its own line, and not on the line of each arm that it holds up."""
    reference = samples[result.reference.name] if result.reference else result.sample
    if result.finding.verdict == arms.COST_ONLY or not (trouble(result.sample) or trouble(reference)):
        return result.finding.note
    if result.sample.diverged and result.sample.n:
        return "the score is of the seeds that survived"
    if reference.name != result.sample.name and (reference.diverged or reference.failed):
        return f"compared with {reference.name}, which {trouble(reference)}"
    return None


def _remarks(result: arms.ArmResult, samples: dict[str, Sample], group: str | None) -> list[Note]:
    arm, finding, rates = result.arm, result.finding, result.arm.rates_tried
    resized = ", ".join(f"{key} = {setting(value)}" for key, value in arm.resized.items())
    edge = arms.tuned_to_an_edge(arm) and f"its best rate is the {'lowest' if arm.tuned_lr == rates[0] else 'highest'}"
    # How to retry is advice, which a paper's table leaves out.
    what_happened, retry, _ = (arms.trouble_note(result) or "").partition(arms.RETRY)
    remarks = [
        Note(resized and f"resized to {resized}"),
        Note(f"{edge} that was tried, so a better one may lie beyond" if edge else ""),
        Note(what_happened.removesuffix("; "), retry),
        Note(_note_on_comparison(result, samples) or ""),
        Note("", arms.advice_text(finding, group)),
    ]
    return [note for note in remarks if note.text or note.advice]


def _notes_on_arms(results: list[arms.ArmResult], group: str | None) -> list[Note]:
    """Arms of which the same is to be said share a note."""
    notes = []
    remarks, samples = defaultdict(list), {result.arm.name: result.sample for result in results}
    for result in results:
        for remark in _remarks(result, samples, group):
            remarks[remark].append(result.arm.name)
    for remark, names in remarks.items():
        who = "; ".join(names)
        notes.append(
            Note(f"{who}: {remark.text}", remark.advice) if remark.text else Note("", f"{who}: {remark.advice}")
        )
    return notes


def arms_table(snapshot: Snapshot, latency: Cost | None) -> Draft:
    manifest, results = snapshot.manifest, arms.arm_results(snapshot)
    design, metric = arms.design(manifest), metric_of(manifest)
    marked, guessing = guessing_notes(snapshot, results_of(snapshot))
    columns = [
        Column("Arm", [r.arm.name for r in results], False),
        Column(metric.title, [_mean_and_deviation(r.sample) + MARK * (r.arm.key in marked) for r in results]),
        Column("Seeds", [arms.seeds_text(r.sample) for r in results]),
        Column("Difference", [difference_text(r.finding) for r in results]),
        Column("Verdict", [r.finding.verdict for r in results], False),
        *cost_columns([r.arm for r in results], latency),
    ]
    notes: list[Note | str] = [_method_note(snapshot, results, rules_of(manifest)), *guessing]
    if arms.compares_by_length(manifest):
        notes.append("Each arm is compared with the baseline's settings at the same training length.")
    if design.get("match"):
        mismatches = [MISSING if r.arm.mismatch is None else f"{signed(r.arm.mismatch, 1)}%" for r in results]
        columns.append(Column("Mismatch", mismatches))
        matched = "FLOPs" if design["match"] == "flops" else "parameters"
        notes.append(f"Arms were resized toward the baseline's {matched}; Mismatch is what remains.")
    if any(r.arm.tuned_lr is not None for r in results):
        columns.append(
            Column("Tuned lr", [setting(r.arm.tuned_lr) + " (edge)" * arms.tuned_to_an_edge(r.arm) for r in results])
        )
        how = "found by a search of its own" if design.get("tune") == "auto" else "chosen from the same grid"
        notes.append(f"Each arm's learning rate was {how}, on a seed that is not compared.")
    settings = resolved_settings(results)
    alike = defaultdict(list)
    for result in results:
        alike[difference_note(result, settings)].append(result.arm.name)
    notes += [f"{'; '.join(names)}: {words}" for words, names in alike.items() if words]
    notes += look_notes(results, rules_of(manifest), "Difference") + _notes_on_arms(results, manifest.data.group)
    if waiting := sum({r.arm.key: r.sample.unfinished - r.sample.failed for r in results}.values()):
        notes.append(
            f"The study is not finished: {counted(waiting, 'trial')} to go. A verdict waits for all its seeds."
        )
    values = list(map(arms.arm_row, results))
    followers = [key for key in differing_keys(settings) if key not in manifest.factors]
    for row, result in zip(values, results, strict=True):
        row |= {key: settings.get(result.arm.name, {}).get(key) for key in followers}
        if latency:
            row["latency_ms"] = latency.of(result.arm)
        if guessing:
            row["beats_guessing"] = result.arm.key not in marked if result.sample.n else None
    keys = ["" if r.arm.pending else r.arm.key for r in results]
    return Draft(f"Ablation {manifest.name}", keys, columns, values, notes)
