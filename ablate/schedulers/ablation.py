"""What to train next in an ablation."""

from collections.abc import Iterable
from typing import Any

from ablate.plan.arms import PlannedArm
from ablate.plan.planner import Planner
from ablate.schedulers.scheduler import ListScheduler, Request, Task
from ablate.store.records import Arm, TrialRecord

TUNING_SEED = 999_999


class AblationScheduler(ListScheduler):
    """Seed by seed, so that an unfinished ablation is still balanced. With `tune`, the learning rates come first."""

    def __init__(self, records: Iterable[TrialRecord], planner: Planner, arms: list[PlannedArm], metric: str) -> None:
        super().__init__(records)
        ablation = planner.study.spec.ablation
        assert ablation
        self._planner, self._planned, self._metric = planner, arms, metric
        self._seeds = list(range(ablation.seeds))
        # Arms that compute the same function share one tuning, or noise could give them different rates.
        self._grids: dict[str, list[Request]] = {}
        for arm in arms:
            tried = (arm.at_lr(planner, lr).candidate for lr in ablation.tune or ())
            grid = [Request(candidate, TUNING_SEED, "tune", {"arm": arm.name}) for candidate in tried]
            self._grids.setdefault(arm.candidate.function_key, grid)
        self.expected = [arm.candidate for arm in arms]
        self._replan()

    def _replan(self) -> None:
        settled = list(map(self._at_best_rate, self._planned))
        self._arms: list[Arm] = [arm.stored(pending) for arm, pending in settled]
        tuning = [request for grid in self._grids.values() for request in grid]
        ready = [arm for arm, pending in settled if not pending]
        self._request(
            [*tuning, *(Request(a.candidate, seed, "main", {"arm": a.name}) for seed in self._seeds for a in ready)]
        )
        self._is_tuning = not all(record and record.ended for record in map(self._record_of, tuning))
        if self._is_tuning:
            self.total += len({arm.key for arm in self._arms if arm.pending}) * len(self._seeds)

    def _at_best_rate(self, arm: PlannedArm) -> tuple[PlannedArm, str | None]:
        """Or else as it is, with what it waits for."""
        tried = [self._record_of(request) for request in self._grids[arm.candidate.function_key]]
        ended = [record for record in tried if record and record.ended]
        if failed := [record for record in ended if record.status == "failed"]:  # it says nothing about its rate
            return arm, f"its tuning trial {failed[0].trial} failed ({failed[0].reason}); run again with --retry-failed"
        if len(ended) < len(tried):
            return arm, "its learning rate is still being tuned"
        best = max(ended, key=lambda record: (record.scores.get(self._metric, -1), -record.train["lr"]), default=None)
        return arm.at_lr(self._planner, best.train["lr"]) if best else arm, None

    def next_task(self) -> Task | None:
        if self._is_tuning and self._waiting and self._waiting[0].phase == "main":
            return None  # so that the trials' numbers do not depend on which tuning ends first
        return super().next_task()

    def observe(self, record: TrialRecord) -> None:
        super().observe(record)
        if record.phase == "tune":
            self._replan()

    def plan(self) -> dict[str, Any]:
        """A seed that has a result counts even if `seeds` is lowered: dropping it could turn a verdict."""
        asked = {record.trial for record in self.trials()}
        outside = [
            r.trial
            for r in self.records.values()
            if r.trial not in asked
            and (r.phase == "tune" or (r.phase == "main" and r.status not in ("complete", "diverged")))
        ]
        return {"arms": self._arms, "seeds": self._seeds, "outside": sorted(outside)}
