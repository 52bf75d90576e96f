"""One task over several processes, through Ray Train."""

import socket
import threading
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Empty, Queue

from ablate.execution.events import FAILURES, Event, failure
from ablate.execution.ray.remote import WorkerSetup, open_worker
from ablate.execution.resources import Resources
from ablate.schedulers.scheduler import Task

COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the others wait while one process compiles, or uploads a checkpoint
HEARTBEAT_SECONDS = 10


class _SharingCards(Backend):
    share_cuda_visible_devices = True  # NCCL needs each process to see the others' cards


class _OwnProcessGroup(ray.train.torch.TorchConfig):
    """Ray Train would start torch's rendezvous store on all interfaces."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharingCards


def _join_process_group(backend: str, rank: int, size: int) -> None:
    """The store listens on the address that Ray uses for the node: in a local run, loopback."""
    address = None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = host, listener.getsockname()[1]
        store = dist.TCPStore(
            *address,
            size,
            is_master=True,
            timeout=COLLECTIVE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    host, port = broadcast_from_rank_zero(address)
    if rank > 0:
        store = dist.TCPStore(host, port, size, timeout=COLLECTIVE_TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)


def _process(config: dict[str, Any]) -> None:
    rank, setup, resources = ray.train.get_context().get_world_rank(), config["setup"], config["resources"]
    on_gpu, task, news = resources.gpus and torch.cuda.is_available(), config["task"], config["news"]
    if on_gpu:
        torch.cuda.set_device(ray.train.torch.get_device())
    _join_process_group("nccl" if on_gpu else "gloo", rank, resources.processes)
    try:
        worker = open_worker(setup, rank)
        worker.join(task, resources)
    except Exception as error:
        return news.put([failure(task.record.trial, error)])
    events: list[Event] = []
    while not any(event.is_last for event in events):
        events = worker.advance(min(HEARTBEAT_SECONDS, setup.hang_timeout / 4))
        worker.require_progress(setup.hang_timeout)
        if rank == 0 or any(event.kind in FAILURES for event in events):
            news.put(events)


def train_in_parallel(setup: WorkerSetup, task: Task, resources: Resources) -> Iterator[list[Event]]:
    """The first process's events, until the driver ends the task, which ends this actor and all it started."""
    news, storage = Queue(actor_options={"num_cpus": 0}), ray.get(setup.context).storage
    trainer = ray.train.torch.TorchTrainer(
        _process,
        train_loop_config={"setup": setup, "task": task, "resources": resources, "news": news},
        torch_config=_OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.processes,
            use_gpu=bool(resources.gpus),
            resources_per_worker={"CPU": resources.cpus} | ({"GPU": 1} if resources.gpus else {}),
        ),
        run_config=ray.train.RunConfig(
            name=f"{task.record.name}-{uuid.uuid4().hex[:8]}",
            storage_path=f"{storage.root}/ray",
            storage_filesystem=storage.filesystem,
        ),
    )

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:
            news.put([failure(task.record.trial, error)])

    threading.Thread(target=fit, daemon=True).start()
    yield news.get()  # its processes may have had to wait for room
    while True:
        try:
            yield news.get(timeout=setup.hang_timeout)
        except Empty:
            yield [Event(task.record.trial, "crashed", message=f"timed out: no step for {setup.hang_timeout:g} s")]
