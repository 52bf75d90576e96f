"""What to train next in an ablation."""

from collections.abc import Iterable
from typing import Any

from ablate.analysis.arms import arm_contrasts
from ablate.analysis.effects import effect_contrasts
from ablate.analysis.metrics import guessing_score
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.verdicts import more_seeds
from ablate.plan.arms import PlannedArm
from ablate.schedulers.scheduler import ListScheduler, Task, TrialRequest
from ablate.schedulers.tuning import Tuning
from ablate.store.folder import Snapshot
from ablate.store.predictions import PredictionFiles
from ablate.store.records import Arm, Manifest, TrialRecord


class AblationScheduler(ListScheduler):
    """Seed by seed, so that an unfinished ablation is still balanced. With `tune`, the learning rates come first.

    What `tune: auto` and `seeds: auto` add is decided only when all that was asked for has ended. So it depends on the
    records alone, and not on the order in which trials end or on where a launch was interrupted.
    """

    def __init__(
        self,
        records: Iterable[TrialRecord],
        arms: list[PlannedArm],
        manifest: Manifest,
        predictions: PredictionFiles,
    ) -> None:
        super().__init__(records)
        ablation = arms[0].planner.study.spec.ablation
        assert ablation
        self._planned, self._manifest, self._predictions = arms, manifest, predictions
        self._rules = rules_of(manifest)
        self._looks = self._rules.looks or [ablation.seeds]
        self._seeds = dict.fromkeys((arm.name for arm in arms), self._looks[0])
        # Arms that compute the same function share one tuning, or noise could give them different rates.
        firsts = {arm.candidate.function_key: arm for arm in reversed(arms)}
        self._tunings = {
            key: Tuning(firsts[key], self._record_of, guessing_score(manifest.on(firsts[key].candidate.dataset)) or 0)
            for key in dict.fromkeys(arm.candidate.function_key for arm in arms)
        }
        self._remade = [r for r in self.records.values() if r.phase == "main" and r.was_complete and not r.ended]
        self.expected = [arm.candidate for arm in arms]
        self._replan()

    @property
    def _is_tuning(self) -> bool:
        return any(tuning.under_way for tuning in self._tunings.values())

    def _replan(self) -> None:
        while not self._is_tuning and any(tuning.further() for tuning in self._tunings.values()):
            for tuning in self._tunings.values():
                tuning.requests |= tuning.further()
        self._ask()
        while self._all_ended() and self._add_seeds():
            self._ask()

    def _ask(self) -> None:
        settled = list(map(self._at_best_rate, self._planned))
        self._arms = [stored for _, stored in settled]
        ready = [arm for arm, stored in settled if not stored.pending]
        tuning = [request for tuning in self._tunings.values() for request in tuning.requests.values()]
        compared = (
            TrialRequest(arm.candidate, seed, "main", {"arm": arm.name})
            for seed in range(max(self._seeds.values()))
            for arm in ready
            if seed < self._seeds[arm.name]
        )
        # A seed that counts though it is no longer asked for, and whose files are lost.
        again = (
            TrialRequest(arm.candidate, record.seed, "main", {"arm": arm.name})
            for record in self._remade
            for arm in ready
            if record.key == arm.candidate.key
        )
        self._request([*tuning, *compared, *again])
        if self._is_tuning:
            self.total += len({arm.key for arm in self._arms if arm.pending}) * self._looks[0]

    def _at_best_rate(self, arm: PlannedArm) -> tuple[PlannedArm, Arm]:
        """The arm at its best learning rate or, until that is known, as it is; and its entry in the manifest."""
        tuning = self._tunings[arm.candidate.function_key]
        goes_on = tuning.under_way or tuning.further()
        pending = tuning.failure or ("its learning rate is still being tuned" if goes_on else None)
        if not pending and (rate := tuning.best()):
            arm = arm.at_lr(rate)
        facts = {"seeds": self._seeds[arm.name], "rates_tried": sorted(tuning.requests)}
        return arm, arm.stored(pending).model_copy(update=facts)

    def _all_ended(self) -> bool:
        return sum(record.ended for record in self.trials()) == self.total

    def _add_seeds(self) -> bool:
        """Take the arms of each open question to the next look."""
        manifest = self._manifest.model_copy(update={"arms": self._arms, "outside": []})
        asked = {arm.key: max(a.seeds for a in self._arms if a.key == arm.key) for arm in self._arms}
        records = [record for record in self.trials() if record.seed < asked.get(record.key, 0)]
        snapshot = Snapshot(manifest, records, predictions=self._predictions)
        families = (list(family(snapshot).values()) for family in (arm_contrasts, effect_contrasts))
        more = more_seeds(self._seeds, families, self._rules)
        self._seeds |= more
        return bool(more)

    def next_task(self) -> Task | None:
        if self._waiting and self._waiting[0].phase == "main" and self._is_tuning:
            return None  # so that the trials' numbers do not depend on which tuning ends first
        return super().next_task()

    def observe(self, record: TrialRecord) -> None:
        super().observe(record)
        # Not after every tuning trial: planning goes through all the arms, and nothing new starts until the last.
        if (record.phase == "tune" and not self._is_tuning) or (self._rules.looks and self._all_ended()):
            self._replan()

    def plan(self) -> dict[str, Any]:
        """A seed that has a result counts even if `seeds` is lowered: dropping it could turn a verdict."""
        asked = {record.trial for record in self.trials()}
        outside = [
            r.trial
            for r in self.records.values()
            if r.trial not in asked
            and (r.phase == "tune" or (r.phase == "main" and not r.was_complete and r.status != "diverged"))
        ]
        return {"arms": self._arms, "seeds": list(range(max(self._seeds.values()))), "outside": sorted(outside)}
