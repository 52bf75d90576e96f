"""A run's result as one table: the front of a search, or the arms of an ablation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ablate.analysis import arms
from ablate.analysis.budgets import cost_named
from ablate.analysis.classes import confusion_of
from ablate.analysis.confirmation import Confirmation, confirmations
from ablate.analysis.costs import Cost, Counted, study_latency
from ablate.analysis.formatting import (
    FLOPS_MEANING,
    MISSING,
    SEEN_IN_TRAINING,
    counted,
    gap_with_interval,
    listed,
    one_line,
    percent,
    quantity,
    setting,
    short_names,
    signed,
    with_interval,
)
from ablate.analysis.front import front_by
from ablate.analysis.inference import SEEDS_ALONE, trouble
from ablate.analysis.looks import Rules, rules_of
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.rendering import render
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.analysis.samples import Sample
from ablate.analysis.table import Note, Table
from ablate.analysis.trials import by_key, factor_value, in_study
from ablate.store.folder import Snapshot
from ablate.store.records import Phase

__all__ = ["Table", "render", "result_table"]

MARK = "†"
FEW = 10  # validation images of a class


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = True


def _note(note: Note | str) -> Note:
    note = note if isinstance(note, Note) else Note(note)
    return replace(note, text=one_line(note.text).removesuffix("."), advice=one_line(note.advice))


def make_table(
    title: str, columns: list[Column], notes: Iterable[Note | str], values: Iterable[dict[str, Any]] = ()
) -> Table:
    rows = list(values)
    return Table(
        one_line(title),
        [one_line(column.heading) for column in columns],
        [list(map(one_line, row)) for row in zip(*(column.cells for column in columns), strict=True)],
        list(map(_note, notes)),
        frozenset(index for index, column in enumerate(columns) if column.numeric),
        list(dict.fromkeys(name for row in rows for name in row)) or [column.heading.lower() for column in columns],
        rows,
    )


def model_ids(snapshot: Snapshot) -> dict[int, int]:
    """For each trial of the study itself, the id of its result: its own number, or that of its arm's first."""
    trials = in_study(snapshot)
    groups = by_key(trials).values() if snapshot.manifest.kind == "ablation" else ([record] for record in trials)
    return {record.trial: group[0].trial for group in groups for record in group}


def result_table(snapshot: Snapshot, cost: Cost | None = None) -> Table:
    """A search's front is over `cost`, by default the study's own. A latency gets a column, as does one that
    limits the search.
    """
    cost = cost or cost_named(snapshot)
    latency = cost if cost.is_latency else study_latency(snapshot)
    is_ablation = snapshot.manifest.kind == "ablation"
    title, keys, columns, values, notes = _arms(snapshot, latency) if is_ablation else _front(snapshot, cost, latency)
    if (confirmed := confirmations(snapshot)).keys() & set(keys):
        alpha, nothing = rules_of(snapshot.manifest).alpha, Sample(())
        validation = [confirmed[key].validation if key in confirmed else nothing for key in keys]
        test = [confirmed[key].test if key in confirmed else nothing for key in keys]
        fresh = [Column("Fresh seeds", [arms.seeds_text(sample) for sample in validation])]
        for row, sample in zip(values, validation, strict=True):
            row.update(confirm_n=sample.n, confirm_diverged=sample.diverged)
        for heading, name, samples in (("Fresh validation", "confirm", validation), ("Test", "test", test)):
            figures = [(sample.mean, *sample.interval(alpha)) for sample in samples]
            fresh.append(Column(heading, [with_interval(*figure) for figure in figures]))
            for row, figure in zip(values, figures, strict=True):
                row.update(zip((f"{name}_mean", f"{name}_low", f"{name}_high"), figure, strict=True))
        beside = len(columns) - (0 if is_ablation else len(snapshot.manifest.factors))  # before a front's settings
        columns[beside:beside] = fresh
        covered = _covered(snapshot, [bool(sample.images) for sample in (*validation, *test) if sample.n])
        notes.append(
            f"Fresh validation and Test are means over retrainings on fresh seeds, with {level(alpha)} intervals "
            f"that cover {covered}. Nothing was chosen or ordered by the test split."
        )
        notes += _lost_trials(snapshot, "confirm", "; run ablate confirm again")
    elif keys and not is_ablation and snapshot.manifest.factors:
        notes.append(Note("Each score is of one seed, and a search's winners are partly lucky", "see ablate confirm"))
    notes += [] if is_ablation else _confirmed_off_the_front(snapshot, confirmed, keys)
    notes += [SEEN_IN_TRAINING] * snapshot.manifest.trained_on_val
    if outside := sum(record.phase == "main" for record in snapshot.records) - len(in_study(snapshot)):
        notes.append(
            Note("", f"Kept on disk, and not shown: {counted(outside, 'trial')} outside the present study file")
        )
    if snapshot.damaged:
        notes.append(damage_note(snapshot))
    notes += [Note(FLOPS_MEANING, column="FLOPs"), *([Note(latency.meaning, column="Latency")] if latency else [])]
    firsts = {record.key: record.trial for record in reversed(in_study(snapshot))}
    models = [firsts.get(key) for key in keys] if is_ablation else [row["trial"] for row in values]
    return replace(make_table(title, columns, notes, values), models=models)


def _confirmed_off_the_front(snapshot: Snapshot, confirmed: dict[str, Confirmation], front: list[str]) -> list[str]:
    alpha, notes = rules_of(snapshot.manifest).alpha, []
    for record in in_study(snapshot):
        if record.key not in front and (found := confirmed.get(record.key)) and found.validation.n:
            samples = {"fresh validation": found.validation, "test": found.test}
            words = (f"{name} {with_interval(s.mean, *s.interval(alpha))}" for name, s in samples.items() if s.n)
            notes.append(f"Off the front, trial {record.trial} has {' and '.join(words)}.")
    return notes


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def _covered(snapshot: Snapshot, with_images: list[bool]) -> str:
    both = "seeds and images" + ", with each group of images as one unit" * bool(snapshot.manifest.data.group)
    if all(with_images):
        return both
    if not any(with_images):
        return "seeds alone, for want of the trials' predictions"
    return f"{both}, but seeds alone where a trial has no predictions"


def _rare_class_note(snapshot: Snapshot) -> list[Note]:
    data = snapshot.manifest.data
    count, name = min((pair for pair in zip(data.val_counts, data.classes, strict=False) if pair[0]), default=(FEW, ""))
    if count >= FEW or not metric_of(snapshot.manifest).by_class:
        return []
    images = counted(count, "validation image")
    return [Note(f"The class {name} has only {images} and counts as much as any other", "more of it would help most")]


def _lost_trials(snapshot: Snapshot, phase: Phase, way_out: str) -> list[Note]:
    notes = []
    for status in ("failed", "diverged"):
        if lost := [record for record in in_study(snapshot, phase) if record.status == status]:
            what = counted(len(lost), "fresh seed" if phase == "confirm" else "trial")
            notes.append(Note(f"{what} {status}{arms.causes(lost)}", way_out.lstrip("; ") * (status == "failed")))
    return notes


def _guessing(snapshot: Snapshot, shown: list[Result]) -> tuple[set[str], list[Note | str]]:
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


Parts = tuple[
    str, list[str], list[Column], list[dict[str, Any]], list[Note | str]
]  # title, keys, columns, values, notes


def _cost_columns(models: Sequence[Counted], latency: Cost | None) -> list[Column]:
    return [
        Column("FLOPs", [quantity(model.flops) for model in models]),
        Column("Params", [quantity(model.params) for model in models]),
        *([Column("Latency", [latency.text(latency.of(model)) for model in models])] if latency else []),
    ]


def _front(snapshot: Snapshot, cost: Cost, latency: Cost | None) -> Parts:
    results = [result for _, result in front_by(cost, results_of(snapshot))]
    front, trials, factors = [result.record for result in results], in_study(snapshot), snapshot.manifest.factors
    metric = metric_of(snapshot.manifest)
    marked, guessing = _guessing(snapshot, results)
    values = [
        {"trial": record.trial, "accuracy": record.accuracy, "score": record.scores[metric.name]}
        | {"flops": record.flops, "params": record.params}
        | ({"latency_ms": latency.of(record)} if latency else {})
        | {key: factor_value(record, key) for key in factors}
        | ({"beats_guessing": record.key not in marked} if guessing else {})
        for record in front
    ]
    columns = [
        Column("Trial", [str(record.trial) for record in front]),
        Column(metric.title, [percent(r.scores[metric.name], 2) + MARK * (r.key in marked) for r in front]),
        *_cost_columns(front, latency),
        *(Column(name, [setting(row[key]) for row in values], False) for key, name in short_names(factors).items()),
    ]
    complete = sum(record.status == "complete" for record in trials)
    notes: list[Note | str] = [
        f"{len(front)} of {counted(complete, 'complete trial')} on the front. "
        f"{metric.title} is {metric.meaning} on validation."
        if front
        else "No trial is complete, so there is no front.",
        *_lost_trials(snapshot, "main", arms.RETRY),
        *guessing,
        *twin_notes((f"trial {record.trial}", record.function_key) for record in front),
    ]
    if paused := sum(record.status == "paused" for record in trials):
        what = f"{counted(paused, 'trial')} {'are' if paused > 1 else 'is'} paused, and so on no front"
        notes.append(Note(what, "a larger search.budget or search.trials takes up those that may reach it"))
    return f"Pareto front of {snapshot.manifest.name}", [record.key for record in front], columns, values, notes


def _mean_and_deviation(sample: Sample) -> str:
    return percent(sample.mean, 2) + (f" ± {100 * sample.std:.2f}" if sample.n > 1 else "")


def _method_note(snapshot: Snapshot, results: list[arms.ArmResult], rules: Rules) -> str:
    tested = [result.finding.covers != SEEDS_ALONE for result in results if result.finding.covers]
    covered = _covered(snapshot, tested or [bool(result.sample.images) for result in results if result.sample.n])
    metric, early, last = metric_of(snapshot.manifest), *(level(rules.alpha * rules.share(x)) for x in (False, True))
    reference = "the arm before" if any(result.arm.against for result in results) else "the baseline"
    looks = f" As seeds were added by the results, an interval is drawn at {early}, or {last} at its last look."
    return (
        f"{metric.title} is the mean ± the standard deviation over seeds of {metric.meaning} on validation. "
        f"Difference is from {reference}, in points, with a {level(rules.alpha)} interval that covers {covered}. "
        f"Verdicts are Holm-corrected; equivalent means within {100 * rules.margin:g} points."
    ) + looks * (len(rules.looks) > 1)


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


def _remarks(result: arms.ArmResult, samples: dict[str, Sample]) -> list[Note]:
    arm, finding, rates = result.arm, result.finding, result.arm.rates_tried
    resized = ", ".join(f"{key} = {setting(value)}" for key, value in arm.resized.items())
    edge = arms.tuned_to_an_edge(arm) and f"its best rate is the {'lowest' if arm.tuned_lr == rates[0] else 'highest'}"
    what_happened, again, how = (arms.trouble_note(result) or "").partition("; run again")
    remarks = [
        Note(resized and f"resized to {resized}"),
        Note(f"{edge} that was tried, so a better one may lie beyond" if edge else ""),
        Note(what_happened, again.lstrip("; ") + how),
        Note(_note_on_comparison(result, samples) or ""),
        Note("", arms.advice_text(finding)),
    ]
    return [note for note in remarks if note.text or note.advice]


def _arms(snapshot: Snapshot, latency: Cost | None) -> Parts:
    manifest, results = snapshot.manifest, arms.arm_results(snapshot)
    design, metric = arms.design(manifest), metric_of(manifest)
    marked, guessing = _guessing(snapshot, results_of(snapshot))
    gaps = [
        MISSING if f.verdict == "baseline" else gap_with_interval(f.difference, f.low, f.high)
        for f in (result.finding for result in results)
    ]
    columns = [
        Column("Arm", [r.arm.name for r in results], False),
        Column(metric.title, [_mean_and_deviation(r.sample) + MARK * (r.arm.key in marked) for r in results]),
        Column("Seeds", [arms.seeds_text(r.sample) for r in results]),
        Column("Difference", gaps),
        Column("Verdict", [r.finding.verdict for r in results], False),
        *_cost_columns([r.arm for r in results], latency),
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
    remarks, samples = defaultdict(list), {result.arm.name: result.sample for result in results}
    for result in results:
        for remark in _remarks(result, samples):
            remarks[remark].append(result.arm.name)
    for remark, names in remarks.items():
        who = "; ".join(names)
        notes.append(
            Note(f"{who}: {remark.text}", remark.advice) if remark.text else Note("", f"{who}: {remark.advice}")
        )
    if waiting := sum({r.arm.key: r.sample.unfinished - r.sample.failed for r in results}.values()):
        notes.append(
            f"The study is not finished: {counted(waiting, 'trial')} to go. A verdict waits for all its seeds."
        )
    keys, values = ["" if r.arm.pending else r.arm.key for r in results], list(map(arms.arm_row, results))
    if latency:
        values = [row | {"latency_ms": latency.of(r.arm)} for row, r in zip(values, results, strict=True)]
    for row, result in zip(values, results, strict=True) if guessing else ():
        row["beats_guessing"] = result.arm.key not in marked if result.sample.n else None
    return f"Ablation {manifest.name}", keys, columns, values, notes
