"""What to train next in a search, and for how long. See docs/sampler.md."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.samplers.cost_aware.acquisition import FINALISTS, Acquisition, Budget
from ablate.samplers.cost_aware.candidates import CandidatePool, Identified
from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.history import Batch, History, TrialState
from ablate.samplers.cost_aware.sampler import one_thread
from ablate.schedulers.cost_axis import COUNTS, EPOCHS, FLOPS, MARGIN, CostAxis, LatencyMeter
from ablate.schedulers.epoch_times import EpochTimes, epoch_seconds
from ablate.schedulers.models import Models
from ablate.schedulers.proposals import Proposals
from ablate.schedulers.scheduler import Scheduler, Task
from ablate.store.records import TrialRecord
from ablate.study.sections import USUAL_TRIALS, SearchSpec

RUNGS = (1 / 10, 1 / 3)  # the shares of its epochs after which a trial can be paused
MILESTONES = (*RUNGS, 2 / 3)  # and those at which a running trial is looked at, where none pauses
LEAST_CHANCE = 0.05  # of reaching the front, for a paused trial to go on where there is no budget to weigh it against
MOST_PAUSED = 64  # each keeps a checkpoint
FIRST_TIMED, TIMED_TOGETHER = 24, 8  # models whose latency is measured at the start, and in each later batch
GOOD_ENOUGH = 0.7  # of the best value: a model that is timed already spares the wait for all running trials to end


class SearchScheduler(Scheduler):
    """Each task starts a new model or continues a paused trial, whichever has the highest value.

    Value is the expected gain of the front, per second if there is a budget. An infinite value means "this one first".
    A task runs until the trial's next rung: an epoch at which it can pause, or its last. Only the constructor
    and `trials` loop over all the trials, so a pick takes no longer in a long study.
    """

    def __init__(
        self,
        records: Iterable[TrialRecord],
        search: SearchSpec,
        models: Models,
        metric: str,
        meter: LatencyMeter | None = None,
    ) -> None:
        """Raises InvalidSettings if no model is fast enough."""
        super().__init__(records)
        self._search, self._models, self._metric = search, models, metric
        self._encoding = encoding = Encoding(models.distributions)
        self._axis = CostAxis(search, encoding, self._at, meter)
        self._points = {trial: encoding.point(placed.point) for trial, placed in models.placed.items()}
        self._time_a_sample()
        self._points = {t: point for t, point in self._points.items() if self._axis.fits(self.records[t], margin=1)}
        self.expected = [placed.candidate for placed in models.known]
        outside = [t for t, record in self.records.items() if record.phase == "main" and t not in self._points]
        factors = {trial: placed.candidate.factors for trial, placed in models.placed.items()}
        moved = {trial: now for trial, now in factors.items() if now != self.records[trial].factors}
        self._plan = {"outside": sorted(outside), "moved": moved}

        self._pool = CandidatePool(encoding, self._count, self._axis.log_costs, len(COUNTS), models.all_known)
        self._pool.taken |= {record.key for record in self.records.values() if record.phase == "main"}
        for placed in reversed(models.known):  # the pool prefers the latest, and the first are timed
            self._pool.enter(encoding.point(placed.point), self._identified(placed.candidate))
        untaken = sum(candidate.key not in self._pool.taken for candidate in self.expected)
        available = len(self._points) + untaken if models.all_known else math.inf
        self._most_trials = min(search.most_trials, available)
        longest = max(candidate.train.epochs for candidate in self.expected)
        shares = {max(round(share * longest), 1): share for share in RUNGS} if search.pauses else {}
        self._shares = [share for epochs, share in shares.items() if epochs < longest]
        self._milestones = self._shares or MILESTONES
        self._acquisition = Acquisition(encoding, self._pool, len(self._shares) + 1)
        self._proposals = None if search.sampler == "cost_aware" else Proposals(search, models)
        self._proposed: deque[Vector] = deque()

        self._history = History(len(encoding.free), len(COUNTS), len(self._milestones) + 1)
        self._epoch_times, self._spent = EpochTimes(encoding), sum(record.seconds for record in self.trials())
        self._running: dict[int, int] = {}  # the epoch that each task runs until
        self._unfinished = deque(record for record in self.trials() if record.status == "running")
        self._chances: dict[int, float] = {}  # of paused trials
        self._choice: list[int | Vector | None] = []  # holds the next one, once it is made
        self._is_up_to_date, self.total = False, self._expected_total()
        for record in self.trials():
            self._note(record)

    def _at(self, point: Vector) -> Candidate:
        candidate = self._models.at(self._encoding.params(point))
        assert candidate
        return candidate

    def _count(self, point: Vector) -> Identified | None:
        return self._identified(model) if (model := self._models.at(self._encoding.params(point))) else None

    def _identified(self, model: Candidate) -> Identified:
        counts = [max(model.flops, 1), max(model.params, 1), model.train.epochs]
        return Identified(model.key, counts, self._axis.counts_fit(model.flops, model.params))

    def _time_a_sample(self) -> None:
        cheapest = sorted(self._models.known, key=lambda placed: placed.candidate.flops)[:TIMED_TOGETHER]
        sample = [*cheapest, *self._models.known[:FIRST_TIMED]]
        self._axis.time([*self._points.values(), *(self._encoding.point(placed.point) for placed in sample)])
        if not self._points and not any(self._axis.fits(placed.candidate) for placed in sample):
            fastest = min(self._axis.latency(placed.candidate) for placed in sample)
            why = f"the fastest found takes {fastest:.3g} ms, and {1 - MARGIN:.0%} of the limit is kept in hand"
            raise InvalidSettings([("search.max_latency", f"no model fits; {why}")])

    def trials(self) -> list[TrialRecord]:
        return [self.records[trial] for trial in self._points]

    def plan(self) -> dict[str, Any]:
        return self._plan

    def has_work(self) -> bool:
        """A task that seems to be running is one that the time limit kept from starting."""
        return bool(self._unfinished or self._running) or self._next_choice() is not None

    def next_task(self) -> Task | None:
        if self._unfinished:
            return self._hand_out(self._unfinished.popleft())
        if (choice := self._next_choice()) is None:
            return None
        if isinstance(choice, int):
            return self._hand_out(self.records[choice])
        record = self._new_record(self._at(choice), self._search.seed)
        self._pool.take(record.key)
        self._points[record.trial] = choice
        if self._proposed:
            self._proposed.popleft()
        return self._hand_out(record)

    def _hand_out(self, record: TrialRecord) -> Task:
        *rungs, until = _epochs_at(self._shares, record.train["epochs"]).tolist()
        self._update()
        if self._needs_an_epoch_time:
            until = rungs[0] if rungs else 1
        elif rungs and not self._acquisition.wants_whole_trials:
            until = min((epoch for epoch in rungs if epoch > len(record.curve)), default=until)
        self._running[record.trial] = until
        self._note(record.model_copy(update={"status": "running"}))
        return Task(record, until)

    def hear_epoch(self, record: TrialRecord) -> None:
        """It is used from the next change of a trial's state on, so that epochs alone set off no new fit."""
        if record.trial in self._running:
            self._enter_in_history(record)

    def observe(self, record: TrialRecord) -> None:
        self._spent += record.seconds - self.records[record.trial].seconds
        super().observe(record)
        self._running.pop(record.trial, None)
        self._note(record)

    def given_up(self) -> list[tuple[TrialRecord, str]]:
        paused = self._in_state(TrialState.PAUSED)
        hopeless = sorted(paused, key=lambda trial: self._chances.get(trial, 1))[: max(len(paused) - MOST_PAUSED, 0)]
        return [(self.records[t], f"{MOST_PAUSED} paused trials were likelier to reach the front") for t in hopeless]

    def _in_state(self, *states: TrialState) -> list[int]:
        return self._history.trials.numbers[self._history.trials.rows(*states)].tolist()

    def _note(self, record: TrialRecord) -> None:
        """Take in a trial's new state, which puts the last choice out of date."""
        self._enter_in_history(record)
        self._choice, self._is_up_to_date, self.total = [], False, self._expected_total()
        if record.curve:
            self._epoch_times.note(self._points[record.trial], record)
        if self._proposals and record.ended:
            values = [record.scores[self._metric], self._axis.cost(record)] if record.status == "complete" else None
            self._proposals.tell(record, self._encoding.params(self._points[record.trial]), values)

    def _enter_in_history(self, record: TrialRecord) -> None:
        state, epochs = TrialState.__members__.get(record.status.upper(), TrialState.FAILED), record.train["epochs"]
        scores = [epoch.scores[self._metric] for epoch in record.curve if self._metric in epoch.scores]
        milestones = _epochs_at(self._milestones, epochs)[:-1]
        accuracies = [scores[epoch - 1] for epoch in milestones if epoch <= len(scores) and state != TrialState.FAILED]
        if state is TrialState.COMPLETE:
            accuracies += [record.scores[self._metric]] * (len(milestones) + 1 - len(accuracies))
        log_counts = np.log([[max(record.flops, 1), max(record.params, 1), epochs]])
        model = Batch(np.array([self._points[record.trial]]), log_counts, np.log([self._axis.cost(record)]))
        self._history.note(record.trial, model, state, accuracies)

    def _expected_total(self) -> int:
        started, expected = len(self._points), self._most_trials
        if self._search.budget:
            expected = min(started * self._search.budget / self._spent if self._spent else USUAL_TRIALS, expected)
        return max(int(expected), started)

    @property
    def _needs_an_epoch_time(self) -> bool:
        """Nothing can be weighed against the budget until one short task has shown how long an epoch takes."""
        return bool(self._search.budget) and not self._epoch_times.measured

    def _seconds_to_rungs(self, models: Batch) -> np.ndarray:
        counts = np.exp(models.log_counts)
        epochs = _epochs_at(self._shares, counts[:, EPOCHS].round().clip(1))
        return self._epoch_times.predict(models.points, counts[:, FLOPS])[:, None] * epochs

    def _present_budget(self) -> Budget | None:
        if not (total := self._search.budget) or self._needs_an_epoch_time:
            return None
        self._epoch_times.fit()
        left = total - self._spent
        if running := [self.records[trial] for trial in self._running]:
            points, flops = np.array([self._points[r.trial] for r in running]), np.array([r.flops for r in running])
            left -= self._epoch_times.predict(points, flops) @ [self._running[r.trial] - len(r.curve) for r in running]
        return Budget(left, total, self._seconds_to_rungs)

    def _update(self) -> None:
        if self._is_up_to_date:
            return
        self._is_up_to_date, self._budget = True, self._present_budget()
        if not self._proposals or self._shares or self._in_state(TrialState.PAUSED):
            seen = np.isfinite(self._history.trials.curves).sum()
            self._rng = np.random.default_rng([self._search.seed, len(self._pool.taken), seen])
            self._acquisition.update(self._history.most_telling(self._rng), self._budget)

    def _next_choice(self) -> int | Vector | None:
        """A paused trial or a new point. None if there is nothing, at least until a task ends."""
        while not self._choice:
            with one_thread():
                self._choose()
        return self._choice[0]

    def _choose(self) -> None:
        """Make the choice, or else time the models that it depends on."""
        if self._needs_an_epoch_time and self._running:
            self._choice = [None]
            return
        self._update()
        options: dict[int | Vector, float] = self._paused_values()
        if len(self._points) < self._most_trials and math.inf not in options.values() and not self._keeps_failing():
            options |= self._new_values()
        options = options or self._last_resort()
        ranked = sorted(options, key=options.__getitem__, reverse=True)
        untimed = [point for point in ranked if isinstance(point, tuple) and self._axis.needs_timing(point)]
        choice = next((option for option in ranked if option not in untimed), None)
        will_do = choice is not None and (choice == ranked[0] or options[choice] >= GOOD_ENOUGH * options[ranked[0]])
        if will_do or not untimed:
            self._choice = [choice]
        elif self._running:  # which would distort the timing
            self._choice = [None]
        else:
            self._axis.time([*untimed[:TIMED_TOGETHER], *self._proposed])
            self._is_up_to_date = False

    def _keeps_failing(self) -> bool:
        """A trial that ends before its first epoch spends nothing, so a budget alone would never end the search."""
        latest = self._history.trials.states[-USUAL_TRIALS:]
        return not self._search.trials and (latest == TrialState.FAILED).sum() == USUAL_TRIALS

    def _last_resort(self) -> dict[Any, float]:
        """A search that would end with no model finishes its quickest, even beyond the budget."""
        paused = [self.records[trial] for trial in self._in_state(TrialState.PAUSED)]
        if not paused or self._in_state(TrialState.COMPLETE, TrialState.RUNNING):
            return {}
        return {min(paused, key=lambda r: epoch_seconds(r) * (r.train["epochs"] - len(r.curve))).trial: math.inf}

    def _paused_values(self) -> dict[Any, float]:
        """Of the trials that may go on. Where it cannot be weighed against a new model's, a likely one comes first."""
        paused = self._acquisition.paused() if self._in_state(TrialState.PAUSED) else {}
        self._chances = {trial: chance for trial, (_, chance) in paused.items()}
        values = {trial: value for trial, (value, _) in paused.items() if not math.isnan(value)}
        if self._budget and not self._proposals:
            return values
        likely = [trial for trial in values if self._chances[trial] >= LEAST_CHANCE or not self._shares]
        return {max(likely, key=values.__getitem__): math.inf} if likely else {}

    def _new_values(self) -> dict[Any, float]:
        if self._proposals:
            return self._proposal(self._proposals)
        finalists = TIMED_TOGETHER if self._search.is_timed else FINALISTS
        return self._acquisition.new_models(self._encoding.free, self._rng, finalists)

    def _proposal(self, proposals: Proposals) -> dict[Any, float]:
        """The next point of one of Optuna's samplers. They are asked for in batches, to be timed together."""
        while self._proposed and not self._admits(self._proposed[0]):
            self._pool.take(key := self._at(self._proposed.popleft()).key)
            proposals.reject(key)
        batch = TIMED_TOGETHER if self._search.is_timed else 1
        for _ in range(0 if self._proposed else batch):
            if (params := proposals.propose(self._pool.taken, lambda p: self._admits(self._encoding.point(p)))) is None:
                break
            self._proposed.append(self._encoding.point(params))
        return {self._proposed[0]: 1.0} if self._proposed else {}

    def _admits(self, point: Vector) -> bool:
        """Whether a new model is within the limits, and there is time to finish it."""
        if not self._pool.count(point) or np.isnan((model := self._pool.batch([point])).log_costs[0]):
            return False
        return not self._budget or bool(self._budget.seconds(model)[0, -1] <= self._budget.left)


def _epochs_at(shares: Sequence[float], epochs: int | np.ndarray) -> np.ndarray:
    """The epoch at each share of a training, and then its last: [..., shares + 1]."""
    return np.maximum(np.multiply.outer(epochs, [*shares, 1]).round(), 1).astype(int)
