"""What to train next in an ablation or a confirmation. Deciding is kept apart from running."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ablate.plan.arms import PlannedArm
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.store.records import Phase, TrialRecord
from ablate.store.store import Ledger

TUNING_SEED = 999_999
FIRST_CONFIRMATION_SEED = 1_000_000


class Agenda(ABC):
    phases: tuple[Phase, ...] = ("main",)
    total = 0  # trials in these phases when all is done, as far as is known
    expected: Sequence[Candidate] = ()  # a sample of the models to come

    @abstractmethod
    def propose(self) -> TrialRecord | None:
        """A new trial, or None if there is none until a running one ends."""

    def observe(self, record: TrialRecord) -> None:
        """A trial has ended."""
        return

    def reason_to_stop(self, record: TrialRecord) -> str | None:
        """Asked after each epoch but the last."""
        return None


@dataclass(frozen=True)
class Wanted:
    candidate: Candidate
    seed: int
    phase: Phase
    arm: str | None = None


class FixedAgenda(Agenda):
    """A list of trials, less those that the run already has."""

    def __init__(self, ledger: Ledger, phases: tuple[Phase, ...], wanted: Iterable[Wanted]) -> None:
        self.ledger, self.phases, self.total = ledger, phases, len(ledger.of_phase(*phases))
        self._known = {(record.key, record.seed) for record in ledger.of_phase(*phases)}
        self._waiting: list[Wanted] = []
        self.add(wanted)
        self.expected = [item.candidate for item in self._waiting]

    def add(self, wanted: Iterable[Wanted]) -> None:
        for item in wanted:
            if (item.candidate.key, item.seed) not in self._known:
                self._known.add((item.candidate.key, item.seed))
                self._waiting.append(item)
                self.total += 1

    def propose(self) -> TrialRecord | None:
        if not self._waiting:
            return None
        item = self._waiting.pop(0)
        return item.candidate.record(self.ledger.next_number(), item.seed, item.phase, arm=item.arm)


class AblationAgenda(FixedAgenda):
    """Seed by seed, so that an unfinished ablation is still balanced. With `tune`, the learning rates come first."""

    def __init__(self, ledger: Ledger, planner: Planner, arms: list[PlannedArm]) -> None:
        ablation = planner.study.spec.ablation
        assert ablation
        self.planner, self.arms, self.seeds = planner, arms, list(range(ablation.seeds))
        # Arms that compute the same function share one tuning, or noise could give them different rates.
        first = {arm.candidate.function_key: arm for arm in reversed(arms)}
        self._grids = {
            key: [arm.at_lr(planner, lr) for lr in ablation.tune or ()] for key, arm in reversed(first.items())
        }
        trying = [arm for grid in self._grids.values() for arm in grid]
        super().__init__(ledger, ("main", "tune"), (Wanted(a.candidate, TUNING_SEED, "tune", a.name) for a in trying))
        self.expected = [arm.candidate for arm in arms]
        self._to_compare = len({arm.candidate.key for arm in arms}) * len(self.seeds)
        self._comparing = False
        self.total += self._to_compare
        self._compare_once_tuned()
        if not self._comparing:
            ledger.amend_manifest(arms=[arm.stored() for arm in arms], seeds=self.seeds)

    def observe(self, record: TrialRecord) -> None:
        self._compare_once_tuned()

    def _compare_once_tuned(self) -> None:
        if self._comparing:
            return
        scores = {r.key: r.accuracy or 0.0 for r in self.ledger.of_phase("tune") if r.status != "running"}
        if any(arm.candidate.key not in scores for grid in self._grids.values() for arm in grid):
            return
        arms = []
        for arm in self.arms:
            grid = self._grids[arm.candidate.function_key]
            best = max(grid, key=lambda tried: (scores[tried.candidate.key], -tried.candidate.train.lr), default=None)
            arms.append(arm.at_lr(self.planner, best.candidate.train.lr) if best else arm)
        self._comparing, self.total = True, self.total - self._to_compare
        self.ledger.amend_manifest(arms=[arm.stored() for arm in arms], seeds=self.seeds)
        self.add(Wanted(arm.candidate, seed, "main", arm.name) for seed in self.seeds for arm in arms)
