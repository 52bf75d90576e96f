"""What to train next in a search, and for how long. See docs/sampler.md."""

import math
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.samplers.cost_aware.chooser import Allowance, Chooser
from ablate.samplers.cost_aware.encoding import Encoding, Vector
from ablate.samplers.cost_aware.history import Outcome, Tried
from ablate.samplers.cost_aware.pool import Pool
from ablate.samplers.cost_aware.sampler import one_thread
from ablate.schedulers.models import Models
from ablate.schedulers.pace import Pace, epoch_seconds
from ablate.schedulers.prices import MARGIN, Prices, Stopwatch
from ablate.schedulers.proposals import Proposals
from ablate.schedulers.scheduler import Scheduler, Task
from ablate.store.records import TrialRecord
from ablate.study.sections import USUAL_TRIALS, SearchSpec

RUNGS = (1 / 10, 1 / 3)  # the shares of its epochs after which a trial can be paused
LEAST_CHANCE = 0.05  # of reaching the front, for a paused trial to go on where there is no budget to weigh it against
MOST_PAUSED = 64  # each keeps a checkpoint
FIRST_TIMED, TIMED_TOGETHER = 24, 8  # models whose latency is measured at the start, and in each later batch
GOOD_ENOUGH = 0.7  # of the best worth: a model that is timed already spares the wait for all running trials to end

OUTCOMES = {
    "complete": Outcome.SCORED,
    "running": Outcome.PENDING,
    "paused": Outcome.PAUSED,
    "stopped": Outcome.STOPPED,
}


class SearchScheduler(Scheduler):
    """Each task starts a new model or continues a paused trial, whichever has the highest worth.

    Worth is the expected gain of the front, per second if there is a budget. An infinite worth means "this one first".
    A task runs until the trial's next rung: an epoch at which it can pause, or its last.
    """

    def __init__(
        self,
        records: Iterable[TrialRecord],
        search: SearchSpec,
        models: Models,
        metric: str,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """Raises InvalidSettings if no model is fast enough."""
        super().__init__(records)
        self._search, self._models, self._metric = search, models, metric
        self._encoding = encoding = Encoding(models.distributions)
        self._at = lru_cache(maxsize=30_000)(self._candidate)
        self._prices = Prices(search, encoding, self._at, stopwatch)
        self._taken = {record.key for record in self.records.values() if record.phase == "main"}
        self._points = {trial: encoding.point(placed.point) for trial, placed in models.placed.items()}
        self._time_a_sample()
        self._points = {t: point for t, point in self._points.items() if self._prices.fits(self.records[t], margin=1)}
        self.expected = [placed.candidate for placed in models.known]

        untaken = sum(candidate.key not in self._taken for candidate in self.expected)
        available = len(self._points) + untaken if models.all_known else math.inf
        self._most_trials = min(search.most_trials, available)
        longest = max(candidate.train.epochs for candidate in self.expected)
        shares = {max(round(share * longest), 1): share for share in RUNGS} if search.pauses else {}
        self._shares = [share for epochs, share in shares.items() if epochs < longest]
        listed = [encoding.point(placed.point) for placed in models.known] if models.all_known else []
        pool = Pool(encoding, self._flops_at, lambda params: self._at(encoding.point(params)).key, listed)
        self._chooser = Chooser(encoding, pool, len(self._shares) + 1, self._prices)
        self._proposals = None if search.sampler == "cost_aware" else Proposals(search, models)
        self._proposed: deque[Vector] = deque()

        self._history: dict[int, Tried] = {}
        self._running: dict[int, int] = {}  # the epoch that each task runs until
        self._unfinished = deque(record for record in self.trials() if record.status == "running")
        self._chances: dict[int, float] = {}  # of paused trials
        self._choice: list[int | Vector | None] = []  # holds the next one, once it is made
        self._has_learnt = False
        for record in self.trials():
            self._note(record)
        self.total = self._expected_total()

    def _candidate(self, point: Vector) -> Candidate:
        candidate = self._models.at(self._encoding.params(point))
        # A stored trial stays in the study when an edit to its code takes it out of the limits.
        return candidate or next(self._models.placed[t].candidate for t, p in self._points.items() if p == point)

    def _flops_at(self, params: dict[str, Any]) -> float | None:
        return max(candidate.flops, 1) if (candidate := self._models.at(params)) else None

    def _time_a_sample(self) -> None:
        cheapest = sorted(self._models.known, key=lambda placed: placed.candidate.flops)[:TIMED_TOGETHER]
        sample = [*cheapest, *self._models.known[:FIRST_TIMED]]
        self._prices.time([*self._points.values(), *(self._encoding.point(placed.point) for placed in sample)])
        if not self._points and not any(self._prices.fits(placed.candidate) for placed in sample):
            fastest = min(self._prices.latency(placed.candidate) for placed in sample)
            why = f"the fastest found takes {fastest:.3g} ms, and {1 - MARGIN:.0%} of the limit is kept in hand"
            raise InvalidSettings([("search.max_latency", f"no model fits; {why}")])

    def trials(self) -> list[TrialRecord]:
        return [self.records[trial] for trial in self._points]

    def plan(self) -> dict[str, Any]:
        outside = [t for t, record in self.records.items() if record.phase == "main" and t not in self._points]
        factors = {trial: placed.candidate.factors for trial, placed in self._models.placed.items()}
        moved = {trial: now for trial, now in factors.items() if now != self.records[trial].factors}
        return {"outside": sorted(outside), "moved": moved}

    def has_work(self) -> bool:
        return bool(self._unfinished) or self._next_choice() is not None

    def next_task(self) -> Task | None:
        if self._unfinished:
            return self._hand_out(self._unfinished.popleft())
        if (choice := self._next_choice()) is None:
            return None
        if isinstance(choice, int):
            return self._hand_out(self.records[choice])
        record = self._new_record(self._at(choice), self._search.seed)
        self._taken.add(record.key)
        self._points[record.trial] = choice
        if self._proposed:
            self._proposed.popleft()
        return self._hand_out(record)

    def _hand_out(self, record: TrialRecord) -> Task:
        *rungs, last = self._rungs(record.train["epochs"])
        self._learn()
        ahead = [] if self._chooser.wants_whole_trials else [epoch for epoch in rungs if epoch > len(record.curve)]
        until = min([*ahead, last])
        if self._needs_a_pace:
            until = rungs[0] if rungs else 1
        self._running[record.trial] = until
        self._note(record.model_copy(update={"status": "running"}))
        self.total = self._expected_total()
        return Task(record, until)

    def observe(self, record: TrialRecord) -> None:
        super().observe(record)
        self._running.pop(record.trial, None)
        self._note(record)
        self.total = self._expected_total()

    def given_up(self) -> list[tuple[TrialRecord, str]]:
        paused = [t for t, tried in self._history.items() if tried.outcome is Outcome.PAUSED]
        hopeless = sorted(paused, key=lambda trial: self._chances.get(trial, 1))[: max(len(paused) - MOST_PAUSED, 0)]
        return [(self.records[t], f"{MOST_PAUSED} paused trials were likelier to reach the front") for t in hopeless]

    def _rungs(self, epochs: int) -> list[int]:
        return [*(max(round(share * epochs), 1) for share in self._shares), epochs]

    def _note(self, record: TrialRecord) -> None:
        """Enter a trial's present state in the history, which puts the last choice out of date."""
        outcome = OUTCOMES.get(record.status, Outcome.FAILED)
        scores = [epoch.scores[self._metric] for epoch in record.curve] if self._shares else []
        rungs = self._rungs(record.train["epochs"])
        if outcome is Outcome.SCORED:
            accuracies = [*(scores[:epoch][-1] for epoch in rungs[:-1]), record.scores[self._metric]]
        else:
            accuracies = [scores[epoch - 1] for epoch in rungs[:-1] if epoch <= len(scores)]
        point, log_flops = self._points[record.trial], math.log(max(record.flops, 1))
        kept = () if outcome is Outcome.FAILED else tuple(accuracies)
        self._history[record.trial] = Tried(point, outcome, kept, log_flops, True, record.key)
        self._choice, self._has_learnt = [], False
        if self._proposals and record.ended:
            values = [record.scores[self._metric], self._prices.of(record)] if record.status == "complete" else None
            self._proposals.tell(record, self._encoding.params(point), values)

    def _expected_total(self) -> int:
        started, spent = len(self._points), sum(record.seconds for record in self.trials())
        if not self._search.budget:
            return max(int(self._most_trials), started)
        return max(
            int(min(started * self._search.budget / spent if spent else USUAL_TRIALS, self._most_trials)), started
        )

    @property
    def _needs_a_pace(self) -> bool:
        """Nothing can be weighed against the budget until one short task has shown how long an epoch takes."""
        return bool(self._search.budget) and not any(record.curve for record in self.trials())

    def _present_allowance(self) -> Allowance | None:
        if not (budget := self._search.budget) or self._needs_a_pace:
            return None
        pace = Pace(self._encoding, {p: self.records[t] for t, p in self._points.items() if self.records[t].curve})

        def efforts(points: np.ndarray, log_flops: np.ndarray) -> np.ndarray:
            rungs = np.array([self._rungs(self._at(point).train.epochs) for point in map(tuple, points.tolist())])
            return pace(points, np.exp(log_flops))[:, None] * rungs

        spent = sum(record.seconds for record in self.trials())
        for trial, until in self._running.items():
            record = self.records[trial]
            spent += pace(np.array([self._points[trial]]), np.array([record.flops]))[0] * (until - len(record.curve))
        return Allowance(budget - spent, budget, efforts)

    def _learn(self) -> None:
        if not self._has_learnt:
            self._has_learnt, self._allowance = True, self._present_allowance()
            state = [self._search.seed, len(self._taken), sum(len(t.accuracies) for t in self._history.values())]
            self._chooser.learn(list(self._history.values()), np.random.default_rng(state), self._allowance)

    def _next_choice(self) -> int | Vector | None:
        """A paused trial or a new point. None if there is nothing, at least until a task ends."""
        while not self._choice:
            with one_thread():
                self._choose()
        return self._choice[0]

    def _choose(self) -> None:
        """Make the choice, or else time the models that it depends on."""
        if self._needs_a_pace and self._running:
            self._choice = [None]
            return
        self._learn()
        options: dict[int | Vector, float] = {**self._paused_worths()}
        if len(self._points) < self._most_trials and math.inf not in options.values() and not self._keeps_failing():
            options.update(self._proposal(self._proposals) if self._proposals else self._best_points())
        options = options or self._last_resort()
        ranked = sorted(options, key=options.__getitem__, reverse=True)
        untimed = [point for point in ranked if isinstance(point, tuple) and self._prices.needs_timing(point)]
        choice = next((option for option in ranked if option not in untimed), None)
        will_do = choice is not None and (choice == ranked[0] or options[choice] >= GOOD_ENOUGH * options[ranked[0]])
        if will_do or not untimed:
            self._choice = [choice]
        elif self._running:  # which would distort the timing
            self._choice = [None]
        else:
            self._prices.time([*untimed[:TIMED_TOGETHER], *self._proposed])
            self._has_learnt = False

    def _keeps_failing(self) -> bool:
        """A trial that ends before its first epoch spends nothing, so a budget alone would never end the search."""
        latest = [tried.outcome for tried in self._history.values()][-USUAL_TRIALS:]
        return not self._search.trials and latest == [Outcome.FAILED] * USUAL_TRIALS

    def _last_resort(self) -> dict[Any, float]:
        """A search that would end with no model finishes its quickest, even beyond the budget."""
        outcomes = {trial: tried.outcome for trial, tried in self._history.items()}
        paused = [self.records[trial] for trial, outcome in outcomes.items() if outcome is Outcome.PAUSED]
        if not paused or {Outcome.SCORED, Outcome.PENDING} & set(outcomes.values()):
            return {}
        return {min(paused, key=lambda r: epoch_seconds(r) * (r.train["epochs"] - len(r.curve))).trial: math.inf}

    def _paused_worths(self) -> dict[Any, float]:
        """Of the trials that may go on. Where it cannot be weighed against a new model's, a likely one comes first."""
        trial_at = {point: trial for trial, point in self._points.items()}
        paused = {trial_at[point]: prospect for point, prospect in self._chooser.paused().items()}
        self._chances = {trial: prospect.chance for trial, prospect in paused.items()}
        worths = {trial: prospect.worth for trial, prospect in paused.items() if not math.isnan(prospect.worth)}
        if self._allowance and not self._proposals:
            return worths
        likely = [trial for trial in worths if self._chances[trial] >= LEAST_CHANCE or not self._shares]
        return {max(likely, key=worths.__getitem__): math.inf} if likely else {}

    def _best_points(self) -> dict[Any, float]:
        climb = self._chooser.new_points(self._encoding.point({}), self._taken, self._prices.timed)
        return climb.leaders(4 * TIMED_TOGETHER if self._search.is_timed else 1)

    def _proposal(self, proposals: Proposals) -> dict[Any, float]:
        """The next point of one of Optuna's samplers. They are asked for in batches, to be timed together."""
        while self._proposed and not self._admits(self._proposed[0]):
            self._taken.add(key := self._at(self._proposed.popleft()).key)
            proposals.reject(key)
        batch = TIMED_TOGETHER if self._search.is_timed else 1
        for _ in range(0 if self._proposed else batch):
            if (params := proposals.propose(self._taken, lambda p: self._admits(self._encoding.point(p)))) is None:
                break
            self._proposed.append(self._encoding.point(params))
        return {self._proposed[0]: 1.0} if self._proposed else {}

    def _admits(self, point: Vector) -> bool:
        """Whether a new model is within the limit on latency, and there is time to finish it."""
        points, log_flops = np.array([point]), np.log([max(self._at(point).flops, 1)])
        if not self._prices.admits(points, log_flops)[0]:
            return False
        return not self._allowance or bool(self._allowance.efforts(points, log_flops)[0, -1] <= self._allowance.left)
