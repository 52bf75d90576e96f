"""What each trial reserves, given the machines there are."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import joblib
import torch

from ablate.errors import InvalidSettings
from ablate.execution.memory_use import cpu_bytes, too_large, training_bytes
from ablate.memory import total_bytes
from ablate.plan.candidate import Candidate
from ablate.study.sections import ResourcesSpec
from ablate.study.study import Study
from ablate.training.device import best_device, device_name, usable_gpus

SHARES = (0.125, 0.25, 0.5, 1.0)  # few sizes, as an actor is reused only for a trial of the same size
MAX_LOADERS = 12


@dataclass(frozen=True)
class Resources:
    """What one trial reserves. The figures are per training process."""

    processes: int = 1
    threads: int = 1
    loaders: int = 0
    gpus: float = 0.0
    micro_batches: int = 1

    @property
    def cpus(self) -> int:
        return self.threads + self.loaders

    def fitting_in(self, share: float) -> int:
        """How many such processes fit in this much of one card."""
        return math.floor(share / self.gpus + 1e-9)


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int = 0
    gpu_memory: int | None = None  # of its smallest card; None where the GPUs are only logical
    device: str = ""
    memory: int | None = None


def this_machine() -> Machine:
    cards = [torch.cuda.get_device_properties(index).total_memory for index in range(usable_gpus())]
    cpus = joblib.cpu_count()  # heeds a container's limit, and what Slurm or taskset left to this process
    return Machine(cpus, len(cards), min(cards, default=None), device_name(best_device()), total_bytes())


def _uses_cards(spec: ResourcesSpec, machines: Sequence[Machine]) -> bool:
    return any(machine.gpus for machine in machines) if spec.gpus_per_trial == "auto" else bool(spec.gpus_per_trial)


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


def _share_among(count: int) -> float:
    """The share with which so many trials fill a card. Ray counts in steps of 0.0001."""
    return 10_000 // count / 10_000


def slots(resources: Resources, machines: Sequence[Machine]) -> int:
    """How many such trials run at once."""

    def processes(machine: Machine) -> int:
        by_gpu = machine.gpus * resources.fitting_in(1) if resources.gpus else machine.cpus
        return min(machine.cpus // resources.cpus, by_gpu)

    return sum(map(processes, machines)) // resources.processes


def host_bytes(candidate: Candidate, resources: Resources) -> float:
    """What all of a trial's processes need of the machines' own memory to train, which on cards is left out."""
    parts = resources.processes * resources.micro_batches
    return 0 if resources.gpus else resources.processes * cpu_bytes(candidate, parts)


def leaves_cards_unfilled(resources: Resources, machines: Sequence[Machine]) -> bool:
    """Whether the CPUs run out before such trials have filled the cards."""
    cards = sum(machine.gpus for machine in machines)
    return 0 < resources.gpus < 1 and slots(resources, machines) < cards * resources.fitting_in(1)


class ResourcePolicy:
    def __init__(
        self,
        spec: ResourcesSpec,
        machines: Sequence[Machine],
        streamed: bool,
        expected: Sequence[Candidate],
        trials: int,
    ) -> None:
        """`expected` is a sample of the models to come. Raises InvalidSettings if a trial could never be placed."""
        self.spec, self.machines = spec, machines
        self.card = spec.gpu_memory or min((m.gpu_memory for m in machines if m.gpu_memory), default=None)
        self._memory_limit = memory_limit(spec, machines)
        cards, asked = sum(machine.gpus for machine in machines), spec.gpus_per_trial
        self.packs = asked == "auto" and cards > 0 and spec.workers_per_trial == 1
        gpus = 1.0 if self.packs else 0.0 if asked == "auto" else min(asked, 1.0)
        processes = spec.workers_per_trial if asked == "auto" or asked <= 1 else int(asked)
        self.typical = Resources(processes, spec.cpus_per_trial, self._loaders(gpus) if streamed else 0, gpus)
        if asked != "auto" and asked > cards:
            raise InvalidSettings([("resources.gpus_per_trial", f"asks for {asked:g} GPUs, and there are {cards}")])
        if not slots(self.typical, machines):
            key = "workers_per_trial" if spec.workers_per_trial > 1 else "cpus_per_trial"
            most, needed = max(machine.cpus for machine in machines), self.typical.cpus
            words = f"a trial needs {processes} × {needed} CPUs" if processes > 1 else f"a trial needs {needed} CPUs"
            raise InvalidSettings([(f"resources.{key}", f"{words}, and the largest machine has {most}")])
        if self.packs:
            # No smaller a share than it takes to run all that can run.
            at_once = min(trials, spec.max_concurrent or trials, slots(replace(self.typical, gpus=SHARES[0]), machines))
            smallest = _share_among(max(math.ceil(at_once / cards), 1))
            self.typical = replace(self.typical, gpus=max([smallest, *map(self._share, expected)]))

    def _loaders(self, gpus: float) -> int:
        if self.spec.loader_workers != "auto":
            return int(self.spec.loader_workers)
        if not gpus:  # decoding is little work beside training on a CPU
            spare = max(machine.cpus for machine in self.machines) // self.spec.workers_per_trial
            return int(spare > self.spec.cpus_per_trial)
        per_card = min((machine.cpus // machine.gpus for machine in self.machines if machine.gpus), default=0)
        return max(0, min(MAX_LOADERS, int(per_card * gpus) - self.spec.cpus_per_trial))

    def _share(self, candidate: Candidate) -> float:
        return next((share for share in SHARES if training_bytes(candidate) <= share * (self.card or 0)), 1.0)

    def resources_for(self, candidate: Candidate) -> Resources:
        resources = self.typical
        if self.packs:
            return replace(resources, gpus=max(resources.gpus, self._share(candidate)))
        # A card that is full raises an error, and the trial is retried. A machine that is full may kill anything.
        limit = resources.processes * (self._memory_limit or math.inf)
        while host_bytes(candidate, resources) > limit and (larger := enlarged(resources, candidate)):
            resources = larger
        return resources

    def holds(self, nbytes: float) -> bool:
        """Whether the machines have this much memory between them."""
        return nbytes <= sum(machine.memory or math.inf for machine in self.machines)

    def spread(self, held: Sequence[tuple[str | None, Resources]], new: Sequence[Resources]) -> list[Resources]:
        """`new`, with shares that leave no card idle. `held` has the other tasks, and the cards of those that run.

        Ray fills one card before it starts the next, and cannot be told which to take. So the tasks that are meant for
        an idle card ask for all of it between them.
        """
        if not self.packs:
            return list(new)
        # A task that needs more than most keeps its share, and is counted with those that are yet to start.
        usual = [at for at, resources in enumerate(new) if resources.gpus <= self.typical.gpus]
        used: dict[str | None, float] = defaultdict(float)
        for card, resources in [*held, *((None, r) for at, r in enumerate(new) if at not in usual)]:
            used[card] += resources.gpus
        unplaced = used.pop(None, 0)
        idle = sum(machine.gpus for machine in self.machines) - len(used) - math.ceil(unplaced)
        gaps = sum(self.typical.fitting_in(1 - share) for share in [*used.values(), unplaced % 1 or 1])
        for_idle = usual[-max(idle, len(usual) - gaps) :]  # the last, as the gaps must be filled first
        if idle <= 0 or not for_idle:
            return list(new)
        each, extra = divmod(len(for_idle), idle)
        tenants = [each + 1] * extra + [each] * (idle - extra)
        shares = dict(zip(for_idle, (_share_among(count) for count in tenants for _ in range(count)), strict=True))
        return [replace(resources, gpus=max(resources.gpus, shares.get(at, 0))) for at, resources in enumerate(new)]


def policy_for(
    study: Study, machines: Sequence[Machine], streamed: bool, expected: Sequence[Candidate], trials: int
) -> ResourcePolicy:
    """Raises, with the line of the study file, if a trial asks for more than there is."""
    require_fit(study, machines, expected)
    try:
        return ResourcePolicy(study.spec.resources, machines, streamed, expected, trials)
    except InvalidSettings as error:
        raise study.document.error(error.problems) from None


def enlarged(resources: Resources, candidate: Candidate) -> Resources | None:
    """After running out of memory: a clearly larger share of the card, or else smaller passes at the same batch."""
    if 0 < resources.gpus < 1:
        return replace(resources, gpus=next((share for share in SHARES if share >= 1.4 * resources.gpus), 1.0))
    if not candidate.counts.batch_norm and resources.micro_batches * resources.processes < candidate.train.batch_size:
        return replace(resources, micro_batches=2 * resources.micro_batches)
    return None
