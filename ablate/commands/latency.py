"""`ablate latency`: time a run's models on this device, one at a time."""

import time
from pathlib import Path

import torch

from ablate.analysis.metrics import metric_of
from ablate.commands.results import read_run, rewrite, show_table
from ablate.commands.trained import complete_trials, trained_model
from ablate.console import notify, show
from ablate.errors import InputError
from ablate.execution.memory_use import if_out_of_memory
from ablate.execution.stopwatch import latency_on
from ablate.formatting import FLOPS_MEANING, percent, quantity
from ablate.store.folder import RunFolder
from ablate.training.device import configure_process, device_called
from ablate.training.timing import timing_of


def chosen_device(name: str | None) -> torch.device:
    try:
        return device_called(name)
    except ValueError as error:
        raise InputError(f"--device {name}: {error}") from None


def measure_run(path: Path, batch_size: int, threads: int, device_asked: str | None) -> None:
    folder, device = RunFolder(path), chosen_device(device_asked)
    snapshot = read_run(path)
    data, metric, timings, rows = snapshot.manifest.data, metric_of(snapshot.manifest), {}, []
    records = list({record.key: record for record in reversed(complete_trials(folder, snapshot))}.values())
    configure_process(threads)
    with folder.locked():  # beside the run's own training, a timing would mean nothing
        images = torch.randn(batch_size, data.channels, *data.image_size, device=device)
        for index, record in enumerate(sorted(records, key=lambda record: record.flops), 1):
            notify(f"[{index}/{len(records)}] {record.name}")
            with if_out_of_memory(f"{record.name} does not fit in memory at batch {batch_size}"):
                timing = timing_of(trained_model(folder, snapshot.manifest, record).to(device), images)
            timings[record.key] = timing
            figures = [f"{timing.median_ms:.3f}", f"{timing.p95_ms:.3f}", f"{timing.images_per_second:,.0f}"]
            rows.append([record.name, percent(record.scores[metric.name]), quantity(record.flops), *figures])
        latency = latency_on(device, batch_size, threads, snapshot.latencies)
        folder.write_latency(latency.with_timings(timings, time.time()))
        report = rewrite(path)
    show(f"Latency on {latency.device}, batch {batch_size}, threads {threads}, fp32")
    show_table(["Trial", metric.title, "FLOPs", "Median ms", "95th percentile ms", "Images/s"], rows, range(1, 6))
    show(f"\n{FLOPS_MEANING}\nReport: {report}")
