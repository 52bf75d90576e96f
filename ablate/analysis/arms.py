"""An ablation's arms, each judged against its reference."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ablate.analysis.stats.advice import verdicts_with_advice
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import NO_VERDICT, Comparison
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample, sample_of
from ablate.analysis.stats.verdicts import trouble, verdicts
from ablate.analysis.trials import arm_trials, by_key, in_study
from ablate.formatting import setting, short_names, signed
from ablate.store.folder import Snapshot
from ablate.store.records import Arm, Look, Manifest, TrialRecord
from ablate.study.train import LENGTH

COST_ONLY = "cost only"
RETRY = "run again with --retry-failed"


@dataclass(frozen=True)
class ArmResult:
    arm: Arm
    trials: list[TrialRecord]
    sample: Sample
    reference: Arm | None  # the baseline, its settings at this arm's training length, or the arm before
    comparison: Comparison
    split: str = "val"  # on `test`, the trials and the sample are the fresh seeds of `ablate confirm`


def design(manifest: Manifest) -> dict[str, Any]:
    return manifest.study.get("ablation") or {}


def arm_samples(snapshot: Snapshot) -> dict[str, Sample]:
    trials = arm_trials(snapshot)
    return {
        arm.name: sample_of(snapshot, trials[arm.name], arm.name, range(0 if arm.pending else arm.seeds))
        for arm in snapshot.manifest.arms
    }


def baseline_first(manifest: Manifest) -> list[Arm]:
    return sorted(manifest.arms, key=lambda arm: not arm.baseline)


def varied_factors(manifest: Manifest) -> list[str]:
    arms = manifest.arms
    return [key for key in manifest.factors if any(arm.factors.get(key) != arms[0].factors.get(key) for arm in arms)]


def crosses_named_arms(manifest: Manifest) -> bool:
    """Whether named arms are each trained at several lengths, which is all that `space` can hold beside them."""
    return design(manifest).get("design") == "arms" and bool(manifest.study.get("space"))


def compares_by_length(manifest: Manifest) -> bool:
    """Whether each arm's reference is the baseline's settings at the arm's own training length."""
    factors = varied_factors(manifest)
    is_crossed = design(manifest).get("design") == "grid" or crosses_named_arms(manifest)
    return is_crossed and LENGTH in factors and len(factors) > 1


def name_without_length(manifest: Manifest, arm: Arm) -> str:
    """What an arm has in common with its counterparts at other training lengths."""
    if crosses_named_arms(manifest):
        return arm.name.removesuffix(f", epochs={arm.factors[LENGTH]}")
    names = short_names([key for key in varied_factors(manifest) if key != LENGTH])
    return ", ".join(f"{name}={setting(arm.factors[key])}" for key, name in names.items())


def _references(manifest: Manifest) -> dict[str, Arm | None]:
    arms = baseline_first(manifest)
    if not compares_by_length(manifest):
        named = {arm.name: arm for arm in arms}
        return {arm.name: named[arm.against] if arm.against else arms[0] for arm in arms}
    alike = [arm for arm in arms if arm.factors == arms[0].factors | {LENGTH: arm.factors[LENGTH]}]
    at_length = {arm.factors[LENGTH]: arm for arm in reversed(alike)}  # a later arm may repeat the baseline
    return {arm.name: at_length.get(arm.factors[LENGTH]) for arm in arms}


def _cost_only(arm: Arm, twin: Arm) -> Comparison:
    cost = "the same FLOPs" if arm.flops == twin.flops else f"{signed(arm.flops / twin.flops - 1, 1)}% FLOPs"
    same_model = f"is the same model as {twin.name}, and shares its trials"
    note = same_model if arm.key == twin.key else f"computes the same function as {twin.name}, at {cost}"
    return Comparison(verdict=COST_ONLY, note=note)


def _untested(manifest: Manifest) -> dict[str, Comparison]:
    """Of arms that compute the same function and have the same reference, the first alone gets a verdict."""
    references, comparisons = _references(manifest), {}
    first: dict[tuple[str, str], Arm] = {}
    for arm in baseline_first(manifest):
        if (reference := references[arm.name]) is None:
            comparisons[arm.name] = Comparison(note="the grid lacks the baseline's settings at this training length")
        elif reference is arm:
            comparisons[arm.name] = Comparison(0.0, verdict="baseline")
        elif reference.function_key == arm.function_key:
            comparisons[arm.name] = _cost_only(arm, reference)
        elif (twin := first.setdefault((arm.function_key, reference.function_key), arm)) is not arm:
            comparisons[arm.name] = _cost_only(arm, twin)
    return comparisons


def _contrasts(manifest: Manifest, samples: dict[str, Sample]) -> dict[str, Contrast]:
    untested = _untested(manifest)
    return {
        name: Contrast([(1, samples[name]), (-1, samples[reference.name])])
        for name, reference in _references(manifest).items()
        if reference and name not in untested
    }


def arm_contrasts(snapshot: Snapshot) -> dict[str, Contrast]:
    """By name, for the arms that can get a verdict."""
    return _contrasts(snapshot.manifest, arm_samples(snapshot))


def arm_results(snapshot: Snapshot) -> list[ArmResult]:
    """Every arm, the baseline first."""
    manifest, trials, samples = snapshot.manifest, arm_trials(snapshot), arm_samples(snapshot)
    arms, references, contrasts = baseline_first(manifest), _references(manifest), _contrasts(manifest, samples)
    comparisons = _untested(manifest)
    comparisons.update(zip(contrasts, verdicts_with_advice(list(contrasts.values()), rules_of(manifest)), strict=True))
    for arm in arms:
        if arm.pending or comparisons[arm.name].verdict == "baseline":
            comparisons[arm.name] = replace(comparisons[arm.name], note=arm.pending or trouble(samples[arm.name]))
    return [ArmResult(a, trials[a.name], samples[a.name], references[a.name], comparisons[a.name]) for a in arms]


def results_on_test(snapshot: Snapshot) -> list[ArmResult]:
    """As `arm_results`, on the test split and over the fresh seeds of `ablate confirm`.

    These comparisons are a family of their own, with their own looks. An arm that was not confirmed is not in it.
    """
    manifest, fresh = snapshot.manifest, by_key(in_study(snapshot, "confirm"))
    arms, references = baseline_first(manifest), _references(manifest)
    trials = {arm.name: [] if arm.pending else fresh[arm.key] for arm in arms}
    samples = {
        arm.name: sample_of(snapshot, trials[arm.name], arm.name, manifest.confirm_seeds.get(arm.key, ()), "test")
        for arm in arms
    }
    family = {
        name: contrast
        for name, contrast in _contrasts(manifest, samples).items()
        if all(trials[sample.name] for sample in contrast.samples)
    }
    unconfirmed = Comparison(verdict=NO_VERDICT, note="a verdict needs fresh seeds on both sides")
    comparisons = dict.fromkeys(trials, unconfirmed) | _untested(manifest)
    fixed_seeds = replace(rules_of(manifest), max_seeds=None)
    comparisons.update(zip(family, verdicts(list(family.values()), fixed_seeds), strict=True))
    return [
        ArmResult(a, trials[a.name], samples[a.name], references[a.name], comparisons[a.name], "test") for a in arms
    ]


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
    if test := manifest.test_fingerprint:
        note({key: ended(fresh[key], manifest.confirm_seeds.get(key, ())) for key in asked}, test_fingerprint=test)
    return looks


def reference_words(results: list[ArmResult]) -> str:
    return "the arm before" if any(result.arm.against for result in results) else "the baseline"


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
    contrasts = list(_contrasts(manifest, samples).values())
    if results[0].split == "test":
        confirmed = {result.arm.name for result in results if result.trials}
        contrasts = [contrast for contrast in contrasts if all(s.name in confirmed for s in contrast.samples)]

    def is_fit(sample: Sample) -> bool:
        return not sample.failed and sample.n >= (2 if sample.diverged else 1)

    if not contrasts or any(all(map(is_fit, contrast.samples)) for contrast in contrasts):
        return []
    return [f"{result.arm.name}: {note}" for result in results if (note := trouble_note(result))]
