"""One launch: open the run folder, start Ray, and train what the agenda asks for."""

import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import ray
import torch

from ablate.analysis.formatting import counted
from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.data.splits import Split
from ablate.errors import RunFailed
from ablate.execution.executor import Context
from ablate.execution.loop import Coordinator
from ablate.execution.progress import Display
from ablate.execution.ray.cluster import inspect_nodes
from ablate.execution.ray.executor import run_trials
from ablate.execution.ray.local import environment
from ablate.execution.ray.session import ray_session
from ablate.execution.resources import Allotter, Machine, allotter_for, slots, this_machine
from ablate.execution.storage import Storage, StorageError
from ablate.plan.planner import Planner
from ablate.registry import BLOCKS, SHIFTS
from ablate.schedulers.ablation import Agenda
from ablate.store.records import Launch
from ablate.store.store import Ledger
from ablate.study.plugins import registered_elsewhere

LIBRARIES = ("ablate", "torch", "torchvision", "timm", "ray", "optuna", "numpy")
REPORT_SECONDS = 120


@dataclass(frozen=True)
class Work:
    planner: Planner
    dataset: Dataset
    address: str | None  # of the cluster to join
    write_report: Callable[[], object]
    test: Split | None = None

    def allotter(self, machines: list[Machine], agenda: Agenda | None = None) -> Allotter:
        """Raises if a trial asks for more than there is."""
        expected, trials = (agenda.expected, agenda.total) if agenda else ((), 1)
        return allotter_for(self.planner.study, machines, self.dataset.streamed, expected, trials)


def open_storage(work: Work, ledger: Ledger) -> Storage:
    if not (location := work.planner.study.spec.resources.storage):
        return Storage.at(str(ledger.folder.path), "checkpoints")
    try:
        storage = Storage.at(location, f"ablate-{ledger.manifest.id}")
        storage.write("probe", b"?")
    except (OSError, ValueError, StorageError) as error:
        raise work.planner.study.document.error([("resources.storage", f"cannot be written: {error}")]) from error
    return storage


def launch(work: Work, ledger: Ledger, agenda: Agenda) -> bool:
    """Train all that is left. Returns whether the time limit ended it. Ray is not started if nothing is left."""
    done = sum(record.status != "running" for record in ledger.of_phase(*agenda.phases))
    # Without a cluster, the S3 client too is kept from asking a metadata address for credentials.
    offline = {} if work.address or "AWS_EC2_METADATA_DISABLED" in os.environ else {"AWS_EC2_METADATA_DISABLED": "true"}
    with environment(offline):
        storage = open_storage(work, ledger)
        storage.keep_only(ledger.records.values())  # a checkpoint with no record may be of other data or code
        try:
            if done >= agenda.total:
                notify(f"All {counted(done, 'trial')} are done already.")
                return False
            if done:
                notify(f"Resuming: {done} of {agenda.total} trials are done.")
            return _train(work, ledger, agenda, storage, done)
        except RunFailed as error:
            raise RunFailed(
                f"{error}\nNo finished trial is lost: mend this, and the same command carries on."
            ) from error
        finally:
            storage.keep_only(ledger.records.values())


def _train(work: Work, ledger: Ledger, agenda: Agenda, storage: Storage, done: int) -> bool:
    study, dataset, here = work.planner.study, work.dataset, this_machine()
    if not work.address and torch.cuda.device_count() > here.gpus:
        notify("torch sees a GPU and cannot use it. Is the driver older than this build of torch needs?")
    weights = sum(tensor.nbytes for state, _ in work.planner.weights.values() for tensor in state.values())
    splits = [split for split in (dataset.train, dataset.val, work.test) if split is not None]
    shared_bytes = weights + sum(split.images.nbytes + 16 * len(split) for split in splits)
    with ray_session(work.address, here, shared_bytes) as session:
        data = ray.put(dataset)
        machines = inspect_nodes(data, storage, study.plugins) if work.address else [here]
        allotter = work.allotter(machines, agenda)
        _announce(work, ledger, allotter, session.dashboard, session.token_command)
        context = Context(
            dataset=data,
            test=None if work.test is None else ray.put(work.test),
            plugins=study.plugins,
            registered=ray.put([registered_elsewhere(registry, study.plugins) for registry in (BLOCKS, SHIFTS)]),
            storage=storage,
            cuda=any(machine.gpu_memory for machine in machines),
            compile=study.spec.resources.compile,
            heartbeat_seconds=min(10.0, study.spec.resources.hang_timeout / 4),
            home=session.home,
        )
        with Display(agenda.total, done) as display:
            coordinator = Coordinator(ledger, work.planner, agenda, allotter, storage, display)
            run_trials(coordinator, context, _now_and_then(work.write_report))
        return coordinator.out_of_time and display.done < agenda.total


def _announce(work: Work, ledger: Ledger, allotter: Allotter, dashboard: str | None, token_command: str | None) -> None:
    base, limit = allotter.base, work.planner.study.spec.resources.max_concurrent
    names = (
        m.device if base.gpus or not m.gpu_memory else "CPUs" for m in allotter.machines if m.gpus or not base.gpus
    )
    device, at_once = ", ".join(dict.fromkeys(names)), slots(base, allotter.machines)
    each = f"{base.gpus * base.processes:g} GPU" if base.gpus else counted(base.cpus * base.processes, "CPU")
    notify(f"Training on {device}: {min(at_once, limit or at_once)} at a time, with {each} each.")
    if dashboard:
        notify(f"Ray dashboard: {dashboard}\n  for its token, run: {token_command}")
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    entry = Launch(started=time.time(), versions=versions, device=device, ray_dashboard=dashboard)
    ledger.amend_manifest(launches=[*ledger.manifest.launches, entry])


def _now_and_then(action: Callable[[], object]) -> Callable[[], None]:
    last = time.monotonic()

    def tick() -> None:
        nonlocal last
        if time.monotonic() - last > REPORT_SECONDS:
            action()
            last = time.monotonic()

    return tick
