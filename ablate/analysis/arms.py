"""An ablation's arms, each judged against its reference."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ablate.analysis.conditions import manifests_by_dataset, other_test_names
from ablate.analysis.references import baseline_first, references, twins
from ablate.analysis.stats.advice import verdicts_with_advice
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import COST_ONLY, NO_VERDICT, Comparison
from ablate.analysis.stats.looks import AND, rules_of
from ablate.analysis.stats.samples import Sample, sample_of
from ablate.analysis.stats.verdicts import trouble, verdicts
from ablate.analysis.summaries import Question, Summary, summaries, summary_contrasts
from ablate.analysis.trials import arm_trials, by_key, in_study
from ablate.formatting import signed
from ablate.store.folder import Snapshot
from ablate.store.records import Arm, Look, Manifest, TrialRecord

RETRY = "run again with --retry-failed"


@dataclass(frozen=True)
class ArmResult:
    arm: Arm
    trials: list[TrialRecord]
    sample: Sample
    reference: Arm | None  # the baseline, in this arm's condition or at its training length; or the arm before
    comparison: Comparison
    split: str = "val"  # on `test`, the trials and the sample are the fresh seeds of `ablate confirm`
    summary: Summary | None = None  # of its named arm over all conditions


def arm_samples(snapshot: Snapshot) -> dict[str, Sample]:
    trials = arm_trials(snapshot)
    return {
        arm.name: sample_of(snapshot, trials[arm.name], arm.name, range(0 if arm.pending else arm.seeds))
        for arm in snapshot.manifest.arms
    }


def _cost_only(arm: Arm, twin: Arm) -> Comparison:
    cost = "the same FLOPs" if arm.flops == twin.flops else f"{signed(arm.flops / twin.flops - 1, 1)}% FLOPs"
    same_model = f"is the same model as {twin.name}, and shares its trials"
    note = same_model if arm.key == twin.key else f"computes the same function as {twin.name}, at {cost}"
    return Comparison(verdict=COST_ONLY, note=note)


def _untested(manifest: Manifest) -> dict[str, Comparison]:
    against, repeats, comparisons = references(manifest), twins(manifest), {}
    for arm in manifest.arms:
        if against[arm.name] is None:
            comparisons[arm.name] = Comparison(note="the grid lacks the baseline's settings at this training length")
        elif against[arm.name] is arm:
            comparisons[arm.name] = Comparison(0.0, verdict="baseline")
        elif arm.name in repeats:
            comparisons[arm.name] = _cost_only(arm, repeats[arm.name])
    return comparisons


def family_contrasts(manifest: Manifest, samples: Mapping[str, Sample]) -> dict[str | Question, Contrast]:
    """One family: each arm that can get a verdict, by name, and then the summaries over conditions."""
    against, untested = references(manifest), _untested(manifest)
    tested = (arm for arm in baseline_first(manifest) if arm.name not in untested)
    pairs = {arm.name: (arm, reference) for arm in tested if (reference := against[arm.name])}
    gaps = {name: Contrast([(1, samples[name]), (-1, samples[other.name])]) for name, (_, other) in pairs.items()}
    repeated = {name: pairs[twin.name] for name, twin in twins(manifest).items() if twin is not against[name]}
    return dict([*gaps.items(), *summary_contrasts(manifest, pairs | repeated, samples).items()])


def arm_contrasts(snapshot: Snapshot) -> dict[str | Question, Contrast]:
    return family_contrasts(snapshot.manifest, arm_samples(snapshot))


def _results(
    manifest: Manifest,
    trials: Mapping[str, list[TrialRecord]],
    samples: Mapping[str, Sample],
    comparisons: Mapping[Any, Comparison],
    split: str,
) -> list[ArmResult]:
    against, over_conditions = references(manifest), summaries(manifest, comparisons)
    return [
        ArmResult(
            arm,
            trials[arm.name],
            samples[arm.name],
            against[arm.name],
            comparisons[arm.name],
            split,
            over_conditions.get(arm.variant or ""),
        )
        for arm in baseline_first(manifest)
    ]


def arm_results(snapshot: Snapshot, family: int = 0) -> list[ArmResult]:
    """Every arm, the baseline first. Verdicts are corrected for at least a `family` of so many comparisons."""
    manifest, samples = snapshot.manifest, arm_samples(snapshot)
    contrasts, rules = family_contrasts(manifest, samples), rules_of(manifest, family)
    comparisons = _untested(manifest) | dict(
        zip(contrasts, verdicts_with_advice(list(contrasts.values()), rules), strict=True)
    )
    for arm in manifest.arms:
        if arm.pending or comparisons[arm.name].verdict == "baseline":
            comparisons[arm.name] = replace(comparisons[arm.name], note=arm.pending or trouble(samples[arm.name]))
    return _results(manifest, arm_trials(snapshot), samples, comparisons, "val")


def _results_on_tests(snapshot: Snapshot, tests: Sequence[str | None], family: int) -> list[list[ArmResult]]:
    """For each of these test sets, as one family. None is the test split."""
    manifest, fresh = snapshot.manifest, by_key(in_study(snapshot, "confirm"))
    trials = {arm.name: [] if arm.pending else fresh[arm.key] for arm in manifest.arms}
    asked = {arm.name: manifest.on(arm.dataset).confirm_seeds.get(arm.key, ()) for arm in manifest.arms}
    samples = {
        test: {name: sample_of(snapshot, own, name, asked[name], "test", test) for name, own in trials.items()}
        for test in tests
    }
    contrasts = {
        (test, name): each for test in tests for name, each in family_contrasts(manifest, samples[test]).items()
    }
    confirmed = {at: each for at, each in contrasts.items() if all(trials[sample.name] for sample in each.samples)}
    rules = replace(rules_of(manifest, family * len(tests)), max_seeds=None)
    tested = dict(zip(confirmed, verdicts(list(confirmed.values()), rules), strict=True))
    for (test, name), contrast in confirmed.items():
        if test is None and not all(sample.total for sample in contrast.samples):  # confirmed, with nothing to score
            tested[test, name] = replace(tested[test, name], note="the data has no test split")
    unconfirmed = Comparison(verdict=NO_VERDICT, note="a verdict needs fresh seeds on both sides")
    found = []
    for test in tests:
        own = {name: tested.get((on, name), unconfirmed) for on, name in contrasts if on == test}
        found.append(_results(manifest, trials, samples[test], _untested(manifest) | own, "test"))
    return found


def results_on_test(snapshot: Snapshot, family: int = 0) -> list[ArmResult]:
    """As `arm_results`, on the test split and over the fresh seeds of `ablate confirm`.

    These comparisons are a family of their own, with their own looks. An arm that was not confirmed is not in it.
    """
    return _results_on_tests(snapshot, [None], family)[0]


def results_on_other_tests(snapshot: Snapshot, family: int = 0) -> dict[str, list[ArmResult]]:
    """The same for each of `data.tests`, by name. All of them together are one more family."""
    names = other_test_names(snapshot.manifest)
    return dict(zip(names, _results_on_tests(snapshot, names, family), strict=True))


def looks_taken(snapshot: Snapshot) -> list[Look]:
    """For the next launch to keep: those in the manifest, and those since that was written."""
    manifest, rules = snapshot.manifest, rules_of(snapshot.manifest)
    looks, asked = list(manifest.looks), {arm.key: arm.seeds for arm in manifest.arms if not arm.pending}
    main, fresh = (by_key(in_study(snapshot, phase)) for phase in ("main", "confirm"))

    def ended(records: list[TrialRecord], seeds: Iterable[int]) -> int:
        """How many there are, if these seeds are among them and none is unfinished."""
        whole = all(r.was_complete or r.status == "diverged" for r in records)
        return len(records) if whole and set(seeds) <= {r.seed for r in records} else 0

    def note(seeds: dict[str, int], **plan: Any) -> None:
        look = Look(seeds={key: count for key, count in seeds.items() if count > 1}, **plan)
        if len(look.seeds) > 1 and look not in looks:
            looks.append(look)

    # `seeds: auto` looked on its way, but not at fewer seeds than an arm had before.
    had = {key: max((k.seeds.get(key, 0) for k in looks if not k.test_fingerprint), default=0) for key in asked}
    for count in rules.looks:
        reached = (key for key in asked if had[key] < count <= asked[key])
        firsts = {key: ended([r for r in main[key] if r.seed < count], range(count)) for key in reached}
        note(firsts, max_seeds=rules.max_seeds)
    note({key: ended(main[key], range(count)) for key, count in asked.items()}, max_seeds=rules.max_seeds)
    parts = manifests_by_dataset(manifest).values()
    if tests := [test for part in parts for test in (part.test_fingerprint, *part.other_tests.values()) if test]:
        wanted = {key: seeds for part in parts for key, seeds in part.confirm_seeds.items()}
        note({key: ended(fresh[key], wanted.get(key, ())) for key in asked}, test_fingerprint=AND.join(tests))
    return looks


def reference_words(results: list[ArmResult]) -> str:
    baselines = {result.arm.name for result in results if result.comparison.verdict == "baseline"}
    is_chained = any(r.arm.against and (not r.arm.condition or r.arm.against not in baselines) for r in results)
    return "the arm before" if is_chained else "the baseline"


def causes(trials: list[TrialRecord]) -> str:
    """In brackets, of those that diverged or failed."""
    reasons = dict.fromkeys(r.reason for r in trials if r.status in ("diverged", "failed") and r.reason)
    return f" ({'; '.join(list(reasons)[:2])})" if reasons else ""


def trouble_note(result: ArmResult) -> str | None:
    """What became of an arm's own seeds, with the cause and the way out."""
    if result.arm.pending or not (result.sample.diverged or result.sample.failed):
        return result.arm.pending
    note = trouble(result.sample) + causes(result.trials)
    retry = RETRY if result.split == "val" else "run ablate confirm again"
    return f"{note}; {retry}" if result.sample.failed else note


def why_nothing_compares(results: list[ArmResult], manifest: Manifest) -> list[str]:
    """Empty if any arm could be set against its reference, or if none was meant to be."""
    samples = {result.arm.name: result.sample for result in results}
    contrasts = list(family_contrasts(manifest, samples).values())
    if results[0].split == "test":
        confirmed = {result.arm.name for result in results if result.trials}
        contrasts = [contrast for contrast in contrasts if all(s.name in confirmed for s in contrast.samples)]

    def is_fit(sample: Sample) -> bool:
        return not sample.failed and sample.n >= (2 if sample.diverged else 1)

    if not contrasts or any(all(map(is_fit, contrast.samples)) for contrast in contrasts):
        return []
    return [f"{result.arm.name}: {note}" for result in results if (note := trouble_note(result))]
