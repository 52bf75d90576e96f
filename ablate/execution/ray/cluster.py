"""Asking each node of a cluster, before training, whether it has what a trial needs."""

import uuid
from dataclasses import replace
from typing import TYPE_CHECKING

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ablate.errors import InputError, StorageError
from ablate.execution.executor import LaunchContext
from ablate.execution.resources import Machine, this_machine
from ablate.usercode.plugins import Plugin, load_plugins

if TYPE_CHECKING:
    from ablate.execution.storage import CheckpointStorage

PROBE_SECONDS = 300


def live_machines() -> dict[str, Machine]:
    """By node id. A head node with no CPUs runs no trial, and is left out."""
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {node: Machine(int(has["CPU"]), int(has.get("GPU", 0))) for node, has in offers.items() if has.get("CPU")}


def _probe(context: LaunchContext, marker: str, plugins: tuple[Plugin, ...]) -> tuple[Machine, list[str]]:
    storage, faults = context.storage, []
    if missing := [path for each in context.data.values() for path in each.dataset.missing_files()]:
        faults.append(f"lacks the data, such as {missing[0]}")
    try:
        if storage.read(marker) is None:
            faults.append(f"does not see {storage.root}; set resources.storage to a shared path or an s3:// URI")
        load_plugins(plugins)
    except (StorageError, InputError) as error:
        faults.append(str(error))
    return this_machine(), faults


def inspect_nodes(
    context: "ray.ObjectRef[LaunchContext]", storage: "CheckpointStorage", plugins: tuple[Plugin, ...]
) -> list[Machine]:
    """Also copies the data set to each node's object store, once."""
    if not (machines := live_machines()):
        raise InputError("the Ray cluster has no node with a CPU to train on")
    names = {node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})" for node in ray.nodes()}
    marker = f"probe-{uuid.uuid4().hex}"
    storage.write(marker, b"?")
    task = ray.remote(num_cpus=0, max_retries=0)(_probe)
    answers = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            context, marker, plugins
        )
        for node in machines
    }
    found, faults = [], []
    for node, answer in answers.items():
        try:
            seen, lacks = ray.get(answer, timeout=PROBE_SECONDS)
            found.append(replace(seen, cpus=machines[node].cpus, gpus=machines[node].gpus))
        except ray.exceptions.RayError as error:
            if node not in live_machines():
                continue
            lacks = [f"cannot run a trial; is ablate installed there? {str(error).strip().splitlines()[-1]}"]
        faults += [f"The node {names[node]} {fault}" for fault in lacks]
    storage.delete(marker)
    if faults:
        raise InputError("\n".join(faults))
    return found
