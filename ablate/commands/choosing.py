"""The best of a run's models that fits a budget."""

from collections.abc import Mapping

from ablate.analysis.classes import confusion_of
from ablate.analysis.costs import Cost, cost_named, study_cost
from ablate.analysis.front import choices
from ablate.analysis.metrics import guessing_score
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.analysis.stats.verdicts import trouble
from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import listed, percent, setting
from ablate.store.folder import Snapshot
from ablate.store.records import TrialRecord


def _measures(snapshot: Snapshot, models: list[Result], with_latency: bool) -> dict[str, Cost]:
    names = ["flops", "params", "latency"] if snapshot.latencies else ["flops", "params"]
    measures = {name: cost_named(snapshot, name) for name in names}
    if with_latency:
        if "latency" not in measures or any(measures["latency"].of(model.record) is None for model in models):
            raise InputError("--max-latency needs a timing of every complete model; run `ablate latency` first")
        notify(f"Judged by: {measures['latency'].name}.")
    return measures


def _remark_on(snapshot: Snapshot, best: Result, fitting: list[Result]) -> None:
    if snapshot.manifest.kind == "ablation":
        notify(f"The best arm is {best.name}" + (f", which {words}." if (words := trouble(best.sample)) else "."))
        for other in fitting:
            if other.status != "complete" and other.score > best.score:
                notify(f"{other.name} has a higher mean, and is passed over: it {trouble(other.sample)}.")
    if no_better_than_guessing(snapshot, best, len(fitting)):
        guess = guessing_score(snapshot.manifest.on(best.record.dataset))
        notify(f"It is no better than guessing, which scores {percent(guess, 2)}.")
    if (confusion := confusion_of(snapshot, best.trials)) and confusion.never_predicted:
        notify(f"On validation it never predicts the class {listed(confusion.never_predicted)}.")


def choose(snapshot: Snapshot, limits: Mapping[str, float], like: TrialRecord | None = None) -> TrialRecord:
    """The best model that fits, as the report picks it. Of an ablation's best arm, the best seed.

    Scores on different data sets are never compared. `like` keeps the choice to that trial's data set.
    """
    results = [result for result in results_of(snapshot) if not like or result.record.dataset == like.dataset]
    if not (models := [model for model in results if model.status == "complete"]):
        raise InputError("every arm has a diverged or failed seed; name a complete trial with --trial")
    measures = _measures(snapshot, models, "latency" in limits)

    def excess(model: Result) -> float:
        return max(((measures[name].of(model.record) or 0) / limit for name, limit in limits.items()), default=0)

    if not (fitting := [model for model in models if excess(model) <= 1]):
        closest = min(models, key=lambda model: (excess(model), -model.score)).record
        words = {"flops": f"{closest.flops:,} FLOPs", "params": f"{closest.params:,} parameters"}
        needs = " and ".join(words.get(name) or measures[name].text(measures[name].of(closest)) for name in limits)
        raise InputError(f"no complete model fits; the closest is trial {closest.trial}, at {needs}")
    cost = measures[next(iter(limits))] if limits else study_cost(snapshot)
    bests = {model.record.dataset: model for _, model in choices(cost, fitting)}  # a front's last is its best
    if len({result.record.dataset for result in results}) > 1:
        lines = [_offer(snapshot, best) for best in sorted(bests.values(), key=lambda model: model.id)]
        problem = "this run has several data sets, whose scores cannot be compared. Name the best of one:"
        raise InputError("\n  ".join([problem, *lines]))
    (best,) = bests.values()
    _remark_on(snapshot, best, [result for result in results if excess(result) <= 1])
    return _best_seed(snapshot, best)


def _best_seed(snapshot: Snapshot, model: Result) -> TrialRecord:
    complete = (trial for trial in model.trials if trial.status == "complete")
    return max(complete, key=lambda trial: trial.scores[snapshot.manifest.metric])


def _offer(snapshot: Snapshot, best: Result) -> str:
    data = ", ".join(f"{key}: {setting(value)}" for key, value in best.factors.items() if key.startswith("data."))
    return f"--trial {_best_seed(snapshot, best).trial} for {data} ({best.name}, {percent(best.score, 2)})"
