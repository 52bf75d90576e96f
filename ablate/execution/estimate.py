"""A study's duration on this machine, from a few real steps. It does not start Ray."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice, pairwise
from statistics import fmean, median

import torch

from ablate.data.batches import Batches
from ablate.data.dataset import Dataset
from ablate.errors import RunFailed
from ablate.execution.resources import policy_for, slots, this_machine
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.training.device import configure_process
from ablate.training.trainer import Execution, Trainer

MODELS = 6
STEPS = 8
SECONDS_PER_MODEL = 3


def _pace(steps: Iterator[object], wait: Callable[[], None]) -> float:
    """The median seconds of a step, without the first, which is slow."""
    times = []
    for _ in islice(steps, STEPS):
        wait()
        times.append(time.perf_counter())
        if len(times) > 1 and times[-1] - times[0] > SECONDS_PER_MODEL:
            break
    return median(later - earlier for earlier, later in pairwise(times))


def _epoch_seconds(candidate: Candidate, batches: Batches, micro_batches: int) -> float:
    recipe, dataset = candidate.train, batches.dataset
    trainer = Trainer(candidate.architecture, recipe, 0, batches, Execution(micro_batches, compile="never"))
    wait = torch.cuda.synchronize if batches.device.type == "cuda" else lambda: None
    step = _pace((trainer.step(*batch) for epoch in count() for batch in batches.train(recipe, 0, epoch)), wait)
    scoring = _pace((logits for _ in count() for logits in trainer.logits_by_batch(dataset.val)), wait)
    return step * trainer.steps_per_epoch + scoring * math.ceil(len(dataset.val) / trainer.scoring_batch_size)


def estimate_seconds(planner: Planner, dataset: Dataset, candidates: list[Candidate], trials: int) -> float:
    machine, study = this_machine(), planner.study
    resources = policy_for(study, [machine], dataset.streamed, candidates, trials).typical
    configure_process(resources.threads)
    batches = Batches(dataset, "cuda" if resources.gpus else "cpu", workers=resources.loaders)
    ranked = sorted(candidates, key=lambda candidate: candidate.counts.flops * candidate.train.epochs)
    taken = min(MODELS, len(ranked))
    sample = [ranked[int((index + 0.5) * len(ranked) / taken)] for index in range(taken)]
    try:
        each = fmean(c.train.epochs * _epoch_seconds(c, batches, resources.processes) for c in sample)
    except torch.OutOfMemoryError:
        raise RunFailed("a batch does not fit in memory, so it cannot be timed; a run would split it") from None
    # Trials that share a card slow each other by an unknown amount, so they are counted as taking turns.
    alone = replace(resources, gpus=math.ceil(resources.gpus))
    at_once = min(slots(alone, [machine]), study.spec.resources.max_concurrent or trials)
    budget = study.spec.search.budget if study.spec.search else None
    return min(each / resources.processes * math.ceil(trials / at_once), (budget or math.inf) / at_once)
