"""An ablation's arms, each judged against its reference."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ablate.analysis.stats.compare import summary_row
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.samples import Sample, sample_of
from ablate.analysis.stats.verdicts import (
    MORE_IMAGES,
    NEITHER,
    NO_VERDICT,
    SEEDS_AND_IMAGES,
    Finding,
    judge,
    trouble,
    verdicts,
)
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
    finding: Finding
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


def _cost_only(arm: Arm, twin: Arm) -> Finding:
    cost = "the same FLOPs" if arm.flops == twin.flops else f"{signed(arm.flops / twin.flops - 1, 1)}% FLOPs"
    same_model = f"is the same model as {twin.name}, and shares its trials"
    note = same_model if arm.key == twin.key else f"computes the same function as {twin.name}, at {cost}"
    return Finding(verdict=COST_ONLY, note=note)


def _untested(manifest: Manifest) -> dict[str, Finding]:
    """Of arms that compute the same function and have the same reference, the first alone gets a verdict."""
    references, findings = _references(manifest), {}
    first: dict[tuple[str, str], Arm] = {}
    for arm in baseline_first(manifest):
        if (reference := references[arm.name]) is None:
            findings[arm.name] = Finding(note="the grid lacks the baseline's settings at this training length")
        elif reference is arm:
            findings[arm.name] = Finding(0.0, verdict="baseline")
        elif reference.function_key == arm.function_key:
            findings[arm.name] = _cost_only(arm, reference)
        elif (twin := first.setdefault((arm.function_key, reference.function_key), arm)) is not arm:
            findings[arm.name] = _cost_only(arm, twin)
    return findings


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
    manifest, trials, contrasts = snapshot.manifest, arm_trials(snapshot), arm_contrasts(snapshot)
    arms, references, samples = baseline_first(manifest), _references(manifest), arm_samples(snapshot)
    findings = _untested(manifest)
    findings.update(zip(contrasts, judge(list(contrasts.values()), rules_of(manifest)), strict=True))
    for arm in arms:
        if arm.pending or findings[arm.name].verdict == "baseline":
            findings[arm.name] = replace(findings[arm.name], note=arm.pending or trouble(samples[arm.name]))
    return [ArmResult(a, trials[a.name], samples[a.name], references[a.name], findings[a.name]) for a in arms]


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
    unconfirmed = Finding(verdict=NO_VERDICT, note="a verdict needs fresh seeds on both sides")
    findings = dict.fromkeys(trials, unconfirmed) | _untested(manifest)
    fixed_seeds = replace(rules_of(manifest), max_seeds=None)
    findings.update(zip(family, verdicts(list(family.values()), fixed_seeds), strict=True))
    return [ArmResult(a, trials[a.name], samples[a.name], references[a.name], findings[a.name], "test") for a in arms]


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
    retry = RETRY if result.split == "val" else "run ablate confirm again"
    return trouble(result.sample) + causes(result.trials) + (f"; {retry}" if result.sample.failed else "")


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


def tuned_to_an_edge(arm: Arm) -> bool:
    return len(arm.rates_tried) > 1 and arm.tuned_lr in (arm.rates_tried[0], arm.rates_tried[-1])


def arm_row(result: ArmResult) -> dict[str, Any]:
    arm = result.arm
    return summary_row(arm.name, result.sample, result.finding) | {
        "reference": result.reference.name if result.reference else None,
        **arm.model_dump(include={"flops", "params", "mismatch", "tuned_lr"}),
        "tuned_to_an_edge": tuned_to_an_edge(arm),
        **arm.factors,
    }


def seeds_text(sample: Sample) -> str:
    others = {"diverged": sample.diverged, "failed": sample.failed, "unfinished": sample.unfinished - sample.failed}
    return str(sample.n) + "".join(f" + {count} {what}" for what, count in others.items() if count)


def advice_text(finding: Finding, group: str | None = None) -> str:
    """With a `group`, more images help only if they come from new groups."""
    if finding.needs == NEITHER:
        means = "neither seeds nor validation images" if finding.covers == SEEDS_AND_IMAGES else "no number of seeds"
        return f"{means} would settle it within reason"
    images = f"about {finding.images_needed:,} validation images" if finding.images_needed else None
    if group and finding.needs == MORE_IMAGES:
        count = f"about {finding.groups_needed:,}" if finding.groups_needed else "more"
        images = f"validation images from {count} groups ({group})"
    seeds = f"about {finding.seeds_needed} seeds" if finding.seeds_needed else None
    return f"needs {' and '.join(filter(None, [images, seeds])) or finding.needs}" if finding.needs else ""
