"""What each trial reserves, given the machines there are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import joblib
import torch

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.study.sections import ResourcesSpec
from ablate.study.study import Study
from ablate.training.device import best_device, device_name, usable_gpus

SHARES = (0.125, 0.25, 0.5, 1.0)  # few sizes, as an actor is reused only for a trial of the same size
PROCESS_BYTES = 1_500_000_000  # CUDA's context and workspaces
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


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int = 0
    gpu_memory: int | None = None  # of its smallest card; None where the GPUs are only logical
    device: str = ""


def this_machine() -> Machine:
    cards = [torch.cuda.get_device_properties(index).total_memory for index in range(usable_gpus())]
    cpus = joblib.cpu_count()  # heeds a container's limit, and what Slurm or taskset left to this process
    return Machine(cpus, len(cards), min(cards, default=None), device_name(best_device()))


def training_bytes(candidate: Candidate) -> int:
    """Weights, gradients and two moments, and a batch's activations at fp32, which leaves room for temporaries."""
    return PROCESS_BYTES + 16 * candidate.counts.params + 4 * candidate.counts.activations * candidate.train.batch_size


def slots(resources: Resources, machines: Sequence[Machine]) -> int:
    """How many such trials run at once."""

    def processes(machine: Machine) -> int:
        by_gpu = machine.gpus * math.floor(1 / resources.gpus + 1e-9) if resources.gpus else machine.cpus
        return min(machine.cpus // resources.cpus, by_gpu)

    return sum(map(processes, machines)) // resources.processes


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
            # No smaller a share than it takes to run all that can run, so that trials spread over the cards.
            at_once = min(trials, spec.max_concurrent or trials, slots(replace(self.typical, gpus=SHARES[0]), machines))
            spread = max(share for share in SHARES if cards / share >= at_once)
            self.typical = replace(self.typical, gpus=max([spread, *map(self._share, expected)]))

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
        return (
            replace(self.typical, gpus=max(self.typical.gpus, self._share(candidate))) if self.packs else self.typical
        )


def policy_for(
    study: Study, machines: Sequence[Machine], streamed: bool, expected: Sequence[Candidate], trials: int
) -> ResourcePolicy:
    """Raises, with the line of the study file, if a trial asks for more than there is."""
    try:
        return ResourcePolicy(study.spec.resources, machines, streamed, expected, trials)
    except InvalidSettings as error:
        raise study.document.error(error.problems) from None


def enlarged(resources: Resources, most_passes: int) -> Resources | None:
    """After running out of memory: more of the card, or else smaller passes at the same effective batch."""
    if 0 < resources.gpus < 1:
        return replace(resources, gpus=min(2 * resources.gpus, 1.0))
    if resources.micro_batches * resources.processes < most_passes:
        return replace(resources, micro_batches=2 * resources.micro_batches)
    return None
