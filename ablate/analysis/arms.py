"""An ablation's arms, each judged against the baseline."""

from dataclasses import dataclass, replace
from typing import Any

from ablate.analysis.compare import summary_row
from ablate.analysis.formatting import counted, signed
from ablate.analysis.inference import DEFAULT_ALPHA, DEFAULT_MARGIN, Contrast, Finding, Sample, judge
from ablate.analysis.trials import arm_trials
from ablate.store.folder import Snapshot
from ablate.store.records import Arm, Manifest, TrialRecord

LENGTH = "train.epochs"
COST_ONLY = "cost only"


@dataclass(frozen=True)
class ArmResult:
    arm: Arm
    trials: list[TrialRecord]
    sample: Sample
    reference: Arm | None  # what it is compared with: the baseline, or its settings at this arm's training length
    finding: Finding


def design(manifest: Manifest) -> dict[str, Any]:
    """The study's `ablation` section. A search has none, and gets the default margin and alpha."""
    return {"margin": DEFAULT_MARGIN, "alpha": DEFAULT_ALPHA} | (manifest.study.get("ablation") or {})


def sample_of(records: list[TrialRecord], metric: str) -> Sample:
    values = [record.scores[metric] for record in records if record.status == "complete"]
    diverged = sum(record.status == "diverged" for record in records)
    return Sample(tuple(values), diverged, len(records) - len(values) - diverged)


def baseline_first(manifest: Manifest) -> list[Arm]:
    return sorted(manifest.arms, key=lambda arm: not arm.baseline)


def varied_factors(manifest: Manifest) -> list[str]:
    arms = manifest.arms
    return [key for key in manifest.factors if any(arm.factors.get(key) != arms[0].factors.get(key) for arm in arms)]


def compares_by_length(manifest: Manifest) -> bool:
    factors = varied_factors(manifest)
    return design(manifest).get("design") == "grid" and LENGTH in factors and len(factors) > 1


def _references(manifest: Manifest) -> dict[str, Arm | None]:
    arms = baseline_first(manifest)
    if not compares_by_length(manifest):
        return {arm.name: arms[0] for arm in arms}
    at_length = {a.factors[LENGTH]: a for a in arms if a.factors == arms[0].factors | {LENGTH: a.factors[LENGTH]}}
    return {arm.name: at_length.get(arm.factors[LENGTH]) for arm in arms}


def _cost_only(arm: Arm, twin: Arm) -> Finding:
    cost = "the same FLOPs" if arm.flops == twin.flops else f"{signed(arm.flops / twin.flops - 1, 1)}% FLOPs"
    return Finding(verdict=COST_ONLY, note=f"computes the same function as {twin.name}, at {cost}")


def arm_results(snapshot: Snapshot) -> list[ArmResult]:
    """Every arm, the baseline first. Of arms that compute the same function, the first alone gets a verdict."""
    manifest, trials = snapshot.manifest, arm_trials(snapshot)
    arms, references = baseline_first(manifest), _references(manifest)
    samples = {arm.name: sample_of(trials[arm.name], manifest.metric) for arm in arms}
    first = {arm.function_key: arm for arm in arms if references[arm.name] is arm}
    findings: dict[str, Finding] = {}
    contrasts: dict[str, Contrast] = {}
    for arm in arms:
        reference, twin = references[arm.name], first.setdefault(arm.function_key, arm)
        if reference is arm:
            findings[arm.name] = Finding(0.0, verdict="baseline")
        elif twin is not arm:
            findings[arm.name] = _cost_only(arm, twin)
        elif reference is None:
            findings[arm.name] = Finding(note="the grid lacks the baseline's settings at this training length")
        else:
            contrasts[arm.name] = [(1, samples[arm.name]), (-1, samples[reference.name])]
    settings = design(manifest)
    findings.update(zip(contrasts, judge(list(contrasts.values()), settings["margin"], settings["alpha"]), strict=True))
    findings |= {arm.name: replace(findings[arm.name], note=arm.pending) for arm in arms if arm.pending}
    return [ArmResult(a, trials[a.name], samples[a.name], references[a.name], findings[a.name]) for a in arms]


def arm_row(result: ArmResult) -> dict[str, Any]:
    arm = result.arm
    return summary_row(arm.name, result.sample, result.finding) | {
        "reference": result.reference.name if result.reference else None,
        **arm.model_dump(include={"flops", "params", "mismatch", "tuned_lr"}),
        **arm.factors,
    }


def seeds_text(sample: Sample) -> str:
    others = {"diverged": sample.diverged, "unfinished": sample.unfinished}
    return str(sample.n) + "".join(f" + {count} {what}" for what, count in others.items() if count)


def verdict_text(finding: Finding) -> str:
    return finding.verdict + (f" (needs about {counted(n, 'seed')})" if (n := finding.seeds_needed) else "")
