"""`ablate latency`: time a run's models on this device, one at a time."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.commands.export import complete_trials
from ablate.commands.results import read_run, rewrite, show_table
from ablate.console import notify, show
from ablate.errors import InputError, suggest
from ablate.formatting import FLOPS_MEANING, RUNTIME_NAMES, percent, quantity
from ablate.models.export.runtime import require_onnx
from ablate.plan.loading import own_plugins
from ablate.store.folder import RunFolder
from ablate.store.records import Latency
from ablate.usercode.plugins import load_plugins

if TYPE_CHECKING:
    import torch

CONDITIONS = {"runtime", "device", "batch_size", "threads"}


def chosen_device(name: str | None) -> "torch.device":
    from ablate.training.device import device_called

    try:
        return device_called(name)
    except ValueError as error:
        raise InputError(f"--device {name}: {error}") from None


def require_cpu(device: str | None) -> None:
    if (device or "cpu").lower() != "cpu":
        raise InputError(f"--device {device}: ablate runs an ONNX file on the CPU alone")


@dataclass(frozen=True)
class Measurement:
    latency: Latency
    score_title: str
    rows: list[dict[str, Any]]  # one for each model, by its FLOPs
    report: Path


def measure_run(
    path: Path, batch_size: int, threads: int, device_asked: str | None, runtime: str | None
) -> Measurement:
    """With no `runtime`, in the search's."""
    folder, snapshot = RunFolder(path), read_run(path)
    manifest = snapshot.manifest
    records = list({record.key: record for record in reversed(complete_trials(folder, snapshot))}.values())
    if (runtime := (runtime or manifest.latency_runtime).lower()) not in RUNTIME_NAMES:
        raise InputError(f"--runtime {runtime}: {suggest(runtime, RUNTIME_NAMES)}")
    if runtime == "onnx":
        require_onnx("--runtime onnx")
        require_cpu(device_asked)
    device = chosen_device("cpu" if runtime == "onnx" else device_asked)
    from ablate.analysis.metrics import metric_of  # only now, so that bad input is refused at once
    from ablate.commands.trained import shape_of, trained_model
    from ablate.execution.memory_use import if_out_of_memory
    from ablate.execution.stopwatch import latency_on, timing_under

    load_plugins(own_plugins(folder, manifest))
    timings, rows = {}, []
    with folder.locked():  # beside the run's own training, a timing would mean nothing
        latency = latency_on(device, batch_size, threads, runtime, snapshot.latencies)
        for index, record in enumerate(sorted(records, key=lambda record: record.flops), 1):
            notify(f"[{index}/{len(records)}] {record.name}")
            with if_out_of_memory(f"{record.name} does not fit in memory at batch {batch_size}"):
                net = trained_model(folder, manifest, record)
                timings[record.key] = timing_under(latency, device, net, shape_of(manifest, record), record.name)
            row = {"trial": record.trial, "name": record.name, "arm": record.arm}
            row |= {"score": record.scores[manifest.metric], "flops": record.flops}
            rows.append(row | dict(timings[record.key]) | latency.model_dump(include=CONDITIONS))
        folder.write_latency(latency := latency.with_timings(timings, time.time()))
        return Measurement(latency, metric_of(manifest).title, rows, rewrite(path))


def show_measurement(measurement: Measurement) -> None:
    latency = measurement.latency
    conditions = f"batch {latency.batch_size}, threads {latency.threads}, fp32, in {RUNTIME_NAMES[latency.runtime]}"
    show(f"Latency on {latency.device}, {conditions}")
    rows = [
        [
            *(row["name"], percent(row["score"]), quantity(row["flops"])),
            *(f"{row['median_ms']:.3f}", f"{row['p95_ms']:.3f}", f"{row['images_per_second']:,.0f}"),
        ]
        for row in measurement.rows
    ]
    headings = ["Trial", measurement.score_title, "FLOPs", "Median ms", "95th percentile ms", "Images/s"]
    show_table(headings, rows, range(1, 6))
    show(f"\n{FLOPS_MEANING}\nReport: {measurement.report}")
