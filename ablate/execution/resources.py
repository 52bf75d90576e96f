"""What each trial gets, given the machines there are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import joblib

from ablate.batch_job import cpu_grants
from ablate.data.dataset import resident_bytes, resident_splits
from ablate.errors import InvalidSettings
from ablate.execution.memory_use import THIN_TRIAL_BYTES, WORKER_BYTES, cpu_bytes, too_large, training_bytes
from ablate.memory import total_bytes
from ablate.plan.candidate import Candidate
from ablate.study.sections import MOST_TRIALS_PER_WORKER, ResourcesSpec
from ablate.study.study import Study

if TYPE_CHECKING:
    from ablate.data.dataset import Dataset

MAX_LOADERS = 12
MOST_AUTO_CROWD = 16  # beyond this the one thread that feeds them is the limit
FILLING_FLOPS = 3.8e9  # in a batch, for each of a card's multiprocessors: such a trial keeps the card busy by itself


@dataclass(frozen=True)
class Resources:
    """What one trial gets. The first four describe its workers, and are the same for all trials of a launch."""

    processes: int = 1
    threads: int = 1
    loaders: int = 0
    gpus: int = 0
    crowd: int = 1  # how many trials like it one worker trains at once
    graphs: bool = False
    keeps_pixels: bool = True  # on a card, where they fit
    micro_batches: int = 1
    scoring_batch: int = 0  # where that is to be larger than twice a pass

    @property
    def cpus(self) -> int:
        return self.threads + self.loaders

    @property
    def load(self) -> float:
        return 1 / self.crowd


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int = 0
    gpu_memory: int | None = None  # of its smallest card; None where the GPUs are only logical
    device: str = ""
    memory: int | None = None
    multiprocessors: int | None = None  # of its smallest card


def usable_cpus() -> int:
    """It heeds a container's limit, what taskset left to this process, and what a batch system granted."""
    return min([int(joblib.cpu_count()), *cpu_grants()])


def this_machine() -> Machine:
    import torch  # only now, as Ray is started before it loads

    from ablate.training.device import best_device, device_name, usable_gpus

    cards = [torch.cuda.get_device_properties(index) for index in range(usable_gpus())]
    memory = min((card.total_memory for card in cards), default=None)
    multiprocessors = min((card.multi_processor_count for card in cards), default=None)
    return Machine(usable_cpus(), len(cards), memory, device_name(best_device()), total_bytes(), multiprocessors)


def _uses_cards(spec: ResourcesSpec, machines: Sequence[Machine]) -> bool:
    if spec.gpus_per_trial == "auto":
        return spec.workers_per_trial == 1 and any(machine.gpus for machine in machines)
    return bool(spec.gpus_per_trial)


def memory_limit(spec: ResourcesSpec, machines: Sequence[Machine]) -> int | None:
    """The most bytes that a training process can have, of a card or else of a machine. None if it is not known."""
    if not _uses_cards(spec, machines):
        together = math.ceil(spec.workers_per_trial / len(machines))
        return max((machine.memory // together for machine in machines if machine.memory), default=None)
    return spec.gpu_memory or max((machine.gpu_memory for machine in machines if machine.gpu_memory), default=None)


def why_it_cannot_fit(spec: ResourcesSpec, machines: Sequence[Machine], candidate: Candidate) -> str | None:
    limit = memory_limit(spec, machines)
    if (reason := too_large(candidate, limit)) or not limit or _uses_cards(spec, machines):
        return reason
    if candidate.counts.batch_norm and (needed := cpu_bytes(candidate, spec.workers_per_trial)) > limit:
        return (
            f"a batch takes about {needed / 1e9:,.1f} GB, and a trial can have {limit / 1e9:,.1f} GB. "
            "BatchNorm cannot take it in parts, so lower train.batch_size"
        )
    return None


def require_fit(study: Study, machines: Sequence[Machine], candidates: Sequence[Candidate]) -> None:
    found = (why_it_cannot_fit(study.spec.resources, machines, candidate) for candidate in candidates)
    if not (reasons := list(filter(None, found))):
        return
    if study.spec.search and len(reasons) < len(candidates):
        advice = "leave the largest models out with search.max_params"
    else:
        advice = "to check it for another machine's card, set resources.gpus_per_trial and resources.gpu_memory"
    raise study.document.error([("model", f"{reasons[0]}; {advice}")])


def worker_count(resources: Resources, machines: Sequence[Machine]) -> int:
    """How many such processes the machines hold. A card has one."""
    return sum(min(m.cpus // resources.cpus, m.gpus if resources.gpus else m.cpus) for m in machines)


def slots(resources: Resources, machines: Sequence[Machine]) -> int:
    """How many such trials run at once."""
    return worker_count(resources, machines) // resources.processes * resources.crowd


def host_bytes(candidate: Candidate, resources: Resources) -> float:
    """What all of a trial's processes need of the machines' own memory to train."""
    parts = resources.processes * resources.micro_batches
    return THIN_TRIAL_BYTES if resources.gpus else resources.processes * cpu_bytes(candidate, parts, resources.load)


def gaining_crowd(candidate: Candidate, multiprocessors: int) -> int:
    """How many such trials it takes to keep a card busy. A small step's kernels each use a part of it, and their
    number grows more slowly than the step's work."""
    work = max(candidate.flops, 1) * candidate.train.batch_size
    return min(max(round(math.sqrt(FILLING_FLOPS * multiprocessors / work)), 1), MOST_AUTO_CROWD)


class ResourcePolicy:
    def __init__(
        self,
        spec: ResourcesSpec,
        machines: Sequence[Machine],
        datasets: Sequence["Dataset"],
        expected: Sequence[Candidate],
    ) -> None:
        """`expected` is a sample of the models to come. Raises InvalidSettings if a trial could never be placed."""
        self.spec, self.machines, self._datasets = spec, machines, datasets
        self.dataset = dataset = max(datasets, key=lambda each: (each.needs_loaders, len(each.train)))  # the hardest
        self._memory_limit = memory_limit(spec, machines)
        card = spec.gpu_memory or min((m.gpu_memory for m in machines if m.gpu_memory), default=0)
        self._free_on_card = card - WORKER_BYTES
        cards, asked, processes = sum(machine.gpus for machine in machines), spec.gpus_per_trial, spec.processes
        gpus = int(_uses_cards(spec, machines))
        loaders, graphs = self._loaders(gpus) if dataset.needs_loaders else 0, spec.graphs == "auto" and processes == 1
        self.typical = Resources(processes, spec.cpus_per_trial, loaders, gpus, graphs=graphs)
        if asked != "auto" and asked > cards:
            raise InvalidSettings([("resources.gpus_per_trial", f"asks for {asked:g} GPUs, and there are {cards}")])
        if not slots(self.typical, machines):
            key = "workers_per_trial" if spec.workers_per_trial > 1 else "cpus_per_trial"
            most, needed = max(machine.cpus for machine in machines), self.typical.cpus
            words = f"a trial needs {processes} × {needed} CPUs" if processes > 1 else f"a trial needs {needed} CPUs"
            raise InvalidSettings([(f"resources.{key}", f"{words}, and the largest machine has {most}")])
        self.typical = replace(self.typical, crowd=max(map(self._crowd, expected), default=1))

    def _loaders(self, gpus: int) -> int:
        if self.spec.loader_workers != "auto":
            return int(self.spec.loader_workers)
        if not gpus:  # decoding is little work beside training on a CPU
            spare = max(machine.cpus for machine in self.machines) // self.spec.workers_per_trial
            return int(spare > self.spec.cpus_per_trial)
        per_card = min((machine.cpus // machine.gpus for machine in self.machines if machine.gpus), default=0)
        return max(0, min(MAX_LOADERS, per_card - self.spec.cpus_per_trial))

    @property
    def decodes_once(self) -> bool:
        """Whether the training images are streamed, and a card will keep them."""
        dataset = self.dataset
        return (
            bool(self.typical.gpus)
            and dataset.streamed
            and dataset.train in resident_splits(dataset, self._free_on_card)
        )

    def _crowd(self, candidate: Candidate) -> int:
        if self.spec.trials_per_worker != "auto":
            return int(self.spec.trials_per_worker)
        if not self.typical.gpus:
            return 1
        if (share := self.spec.gpus_per_trial) != "auto":
            return min(max(math.floor(1 / share + 1e-9), 1), MOST_TRIALS_PER_WORKER)
        dataset, free = self.dataset, self._free_on_card
        if (dataset.streamed and not self.decodes_once) or (
            dataset.crops_originals and candidate.train.crop == "resized"
        ):
            return 1  # the loaders are the limit, and one trial has them all
        # Each fold has a copy of all the images, which a data set with folds counts twice.
        held = sum(resident_bytes(each, free) * max(len(each.folds) / 2, 1) for each in self._datasets)
        fitting = int((free - held) // training_bytes(candidate))
        sizes = (machine.multiprocessors for machine in self.machines if machine.multiprocessors)
        return max(min([fitting, MOST_AUTO_CROWD, *(gaining_crowd(candidate, size) for size in sizes)]), 1)

    def resources_for(self, candidate: Candidate) -> Resources:
        resources = replace(self.typical, crowd=self._crowd(candidate))
        if resources.gpus:
            return replace(resources, scoring_batch=candidate.counts.gpu_scoring_batch)
        # A card that is full raises an error, and the trial is retried. A machine that is full may kill anything.
        limit = resources.processes * (self._memory_limit or math.inf)
        while host_bytes(candidate, resources) > limit and (larger := _in_more_passes(resources, candidate)):
            resources = larger
        return resources

    def holds(self, nbytes: float) -> bool:
        """Whether the machines have this much memory between them."""
        return nbytes <= sum(machine.memory or math.inf for machine in self.machines)


def policy_for(
    study: Study, machines: Sequence[Machine], datasets: Sequence["Dataset"], expected: Sequence[Candidate]
) -> ResourcePolicy:
    """Raises, with the line of the study file, if a trial asks for more than there is."""
    require_fit(study, machines, expected)
    try:
        return ResourcePolicy(study.spec.resources, machines, datasets, expected)
    except InvalidSettings as error:
        raise study.document.error(error.problems) from None


def with_more_room(resources: Resources, candidate: Candidate) -> tuple[Resources, str] | None:
    """After running out of memory, and in words. Passes come last, as only they change more than the rounding."""
    if resources.crowd > 1:
        return replace(resources, crowd=1), "its worker to itself"
    if resources.gpus and resources.keeps_pixels:
        lean = replace(resources, graphs=False, keeps_pixels=False, scoring_batch=0)
        return lean, "no graph, and no copy of the data on the card"
    larger = _in_more_passes(resources, candidate)
    return (larger, f"each batch in {larger.micro_batches} passes") if larger else None


def _in_more_passes(resources: Resources, candidate: Candidate) -> Resources | None:
    if candidate.counts.batch_norm or resources.micro_batches * resources.processes >= candidate.train.batch_size:
        return None
    return replace(resources, micro_batches=2 * resources.micro_batches)
