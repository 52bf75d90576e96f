"""Finding an arm's learning rate, on a seed that the comparison does not use."""

from collections.abc import Callable

from ablate.errors import InvalidSettings
from ablate.plan.arms import PlannedArm
from ablate.schedulers.scheduler import TrialRequest
from ablate.store.records import TrialRecord
from ablate.study.sections import RATE_STEP

TUNING_SEED = 999_999
COLLAPSED = 0.01  # a score this near to guessing's
FURTHEST = 128  # times the arm's own rate, either way


class Tuning:
    def __init__(
        self,
        arm: PlannedArm,
        record_of: Callable[[TrialRequest], TrialRecord | None],
        guessing: float,
    ) -> None:
        ablation = arm.planner.study.spec.ablation
        assert ablation
        self._arm, self._record_of = arm, record_of
        self._guessing = guessing
        self._centre = arm.candidate.train.lr if ablation.tune == "auto" else None
        self.requests: dict[float, TrialRequest] = {}  # by rate
        for rate in ablation.first_rates(arm.candidate.train.lr):
            self.requests |= self._request(rate)

    def _request(self, rate: float) -> dict[float, TrialRequest]:
        try:
            candidate = self._arm.at_lr(rate).candidate
        except InvalidSettings:  # below `min_lr`
            return {}
        return {rate: TrialRequest(candidate, TUNING_SEED, "tune", {"arm": self._arm.name})}

    def _ended(self) -> list[TrialRecord]:
        return [record for record in map(self._record_of, self.requests.values()) if record and record.ended]

    @property
    def under_way(self) -> bool:
        return len(self._ended()) < len(self.requests)

    @property
    def failure(self) -> str | None:
        """A failed trial says nothing about its rate, so none can be chosen."""
        failed = next((record for record in self._ended() if record.status == "failed"), None)
        return (
            f"its tuning trial {failed.trial} failed ({failed.reason}); run again with --retry-failed"
            if failed
            else None
        )

    def best(self) -> float | None:
        """Of equal scores, the lowest rate; with `auto`, the one nearest its start, so that a plateau ends the walk."""

        def merit(record: TrialRecord) -> tuple[float, float]:
            rate, score = record.train["lr"], record.scores.get(self._arm.planner.study.metric)
            if self._centre and score is not None and score <= self._guessing + COLLAPSED:
                score = None  # as if it had diverged, so that the walk goes down
            if score is None or not self._centre:
                return -1 if score is None else score, -rate
            return score, -max(rate / self._centre, self._centre / rate)

        return max(self._ended(), key=merit).train["lr"] if self.requests else None

    def further(self) -> dict[float, TrialRequest]:
        """Once its trials have ended: one more rate, if `auto` has its best at an edge."""
        if not self._centre or self.failure or not (best := self.best()):
            return {}
        rate = best / RATE_STEP if best == min(self.requests) else best * RATE_STEP
        is_new = rate not in self.requests and 1 / FURTHEST <= rate / self._centre <= FURTHEST
        return self._request(rate) if is_new else {}
