"""A study's duration on this machine, from a few real steps. It does not start Ray."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, pairwise
from statistics import fmean, median

from ablate.data.dataset import Dataset
from ablate.execution.memory_use import if_out_of_memory
from ablate.execution.resources import ResourcePolicy, host_bytes, policy_for, slots, this_machine
from ablate.models.kernel_switch import kernels_allowed
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.training.batches.batches import Batches
from ablate.training.device import configure_process
from ablate.training.graph import EAGER_STEPS
from ablate.training.lanes import Lane, new_lane
from ablate.training.trainer import Execution, Trainer

MODELS = 6
STEPS = 8
SECONDS_PER_MODEL = 3


def _pace(steps: Iterator[object], lane: Lane) -> float:
    """The median seconds of a step, without the first, which is slow."""
    times = []
    for _ in islice(steps, STEPS):
        while not lane.is_idle():
            pass
        times.append(time.perf_counter())
        if len(times) > 1 and times[-1] - times[0] > SECONDS_PER_MODEL:
            break
    return median(later - earlier for earlier, later in pairwise(times))


def _epoch_seconds(
    planner: Planner, candidate: Candidate, batches: Batches, policy: ResourcePolicy, lane: Lane
) -> float:
    recipe, val, given = candidate.train, batches.dataset.val, policy.resources_for(candidate)
    execution = Execution(given.processes * given.micro_batches, "never", given.graphs, given.scoring_batch, lane)
    with lane.entered(), kernels_allowed(policy.spec.kernels == "auto"):
        teacher = planner.teachers.get(recipe.teacher or "")
        trainer = Trainer(candidate.architecture, recipe, 0, batches, execution, None, teacher)
        steps = (step for _ in count() for step in trainer.steps())
        if given.gpus and given.graphs:
            deque(islice(steps, EAGER_STEPS), maxlen=0)
        step = _pace(steps, lane)
        scoring = _pace((logits for _ in count() for logits in trainer.logits_by_batch(val)), lane)
    lane.clear()
    return step * trainer.steps_per_epoch + scoring * math.ceil(len(val) / trainer.scoring_batch_size)


def estimate_seconds(planner: Planner, dataset: Dataset, candidates: list[Candidate], trials: int) -> float:
    machine, study = this_machine(), planner.study
    policy = policy_for(study, [machine], [dataset], candidates)
    resources = policy.typical
    configure_process(resources.threads)
    batches = Batches(
        dataset.fold(0 if dataset.folds else None), "cuda" if resources.gpus else "cpu", workers=resources.loaders
    )
    lane = new_lane(batches.device)
    ranked = sorted(candidates, key=lambda candidate: candidate.counts.flops * candidate.train.epochs)
    taken = min(MODELS, len(ranked))
    sample = [ranked[int((index + 0.5) * len(ranked) / taken)] for index in range(taken)]
    with if_out_of_memory("a batch does not fit in memory, so it cannot be timed; lower train.batch_size"):
        each = fmean(c.train.epochs * _epoch_seconds(planner, c, batches, policy, lane) for c in sample)
    # Trials that share a worker slow each other by an unknown amount, so they are counted as taking turns.
    alone = replace(resources, crowd=1)
    at_once = min(slots(alone, [machine]), study.spec.resources.max_concurrent or trials)
    needed = fmean(host_bytes(candidate, policy.resources_for(candidate)) for candidate in sample)
    while at_once > 1 and not policy.holds(at_once * needed):
        at_once -= 1
    budget = study.spec.search.budget if study.spec.search else None
    return min(each / resources.processes * math.ceil(trials / at_once), (budget or math.inf) / at_once)
