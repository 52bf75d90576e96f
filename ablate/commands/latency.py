"""`ablate latency`: time a run's models on this device, one at a time."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.commands.export import complete_trials
from ablate.commands.results import read_run, rewrite, show_table
from ablate.console import notify, show
from ablate.errors import InputError
from ablate.formatting import FLOPS_MEANING, percent, quantity
from ablate.plan.loading import own_plugins
from ablate.store.folder import RunFolder
from ablate.usercode.plugins import load_plugins

if TYPE_CHECKING:
    import torch


def chosen_device(name: str | None) -> "torch.device":
    from ablate.training.device import device_called

    try:
        return device_called(name)
    except ValueError as error:
        raise InputError(f"--device {name}: {error}") from None


def measure_run(path: Path, batch_size: int, threads: int, device_asked: str | None) -> None:
    folder, snapshot = RunFolder(path), read_run(path)
    records = list({record.key: record for record in reversed(complete_trials(folder, snapshot))}.values())
    device = chosen_device(device_asked)
    import torch  # only now, so that bad input is refused at once

    from ablate.analysis.metrics import metric_of
    from ablate.commands.trained import trained_model
    from ablate.execution.memory_use import if_out_of_memory
    from ablate.execution.stopwatch import latency_on
    from ablate.training.device import configure_process
    from ablate.training.timing import timing_of

    load_plugins(own_plugins(folder, snapshot.manifest))
    metric, timings, rows = metric_of(snapshot.manifest), {}, []
    configure_process(threads)
    with folder.locked():  # beside the run's own training, a timing would mean nothing
        for index, record in enumerate(sorted(records, key=lambda record: record.flops), 1):
            notify(f"[{index}/{len(records)}] {record.name}")
            data = snapshot.manifest.on(record.dataset).data
            images = torch.randn(batch_size, data.channels, *data.image_size, device=device)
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
