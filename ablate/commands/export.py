"""`ablate export`: choose a model by budget, and write it out."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import safetensors.torch

from ablate.analysis.formatting import FLOPS_MEANING, percent, quantity
from ablate.commands.results import read_run
from ablate.commands.trained import complete_trials, config_of, trained_model
from ablate.console import notify, show
from ablate.errors import InputError, RunFailed
from ablate.models.exported import CONFIG, ONNX, WEIGHTS
from ablate.models.onnx_export import require_onnx, write_onnx
from ablate.spec.values import parse_quantity
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import TrialRecord


def _limit(measure: str, text: str) -> float:
    try:
        limit = float(text.lower().removesuffix("ms") if measure == "latency" else parse_quantity(text))
    except ValueError:
        limit = math.nan
    if not limit > 0:
        example = "milliseconds, such as 2.5" if measure == "latency" else "a number such as 3000000, 3M or 4.5G"
        raise InputError(f"--max-{measure} {text}: expected {example}")
    return limit


def _costs(snapshot: Snapshot, records: list[TrialRecord], with_latency: bool) -> dict[int, dict[str, float]]:
    costs = {record.trial: {"flops": float(record.flops), "params": float(record.params)} for record in records}
    if with_latency:
        if not snapshot.latencies or any(record.key not in snapshot.latencies[-1].timings for record in records):
            raise InputError("--max-latency needs a timing of every complete model; run `ablate latency` first")
        latency = snapshot.latencies[-1]
        notify(f"Latency is the median on {latency.device}, at batch {latency.batch_size}.")
        for record in records:
            costs[record.trial]["latency"] = latency.timings[record.key].median_ms
    return costs


def choose(snapshot: Snapshot, records: list[TrialRecord], limits: Mapping[str, float]) -> TrialRecord:
    """The most accurate model that fits: by its mean where it has several seeds, and then its best seed."""
    costs = _costs(snapshot, records, "latency" in limits)

    def excess(record: TrialRecord) -> float:
        return max((costs[record.trial][measure] / limit for measure, limit in limits.items()), default=0)

    if not (fitting := [record for record in records if excess(record) <= 1]):
        closest = min(records, key=lambda record: (excess(record), -(record.accuracy or 0)))
        cost = costs[closest.trial]
        words = {"flops": f"{closest.flops:,} FLOPs", "params": f"{closest.params:,} parameters"}
        needs = " and ".join(words.get(measure) or f"{cost['latency']:.3f} ms" for measure in limits)
        raise InputError(f"no complete model fits; the closest is trial {closest.trial}, at {needs}")
    seeds = defaultdict(list)
    for record in fitting:
        seeds[record.key].append(record.accuracy or 0)
    return max(fitting, key=lambda record: (fmean(seeds[record.key]), -record.flops, record.accuracy))


def export_run(path: Path, out: Path, trial: int | None, budgets: Mapping[str, str | None], onnx: bool) -> None:
    limits = {measure: _limit(measure, text) for measure, text in budgets.items() if text is not None}
    if trial is not None and limits:
        raise InputError("give --trial or a budget, not both")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder, so it is left alone")
    if onnx:
        require_onnx()
    folder, snapshot = RunFolder(path), read_run(path)
    records = complete_trials(folder, snapshot)
    if trial is not None and not (records := [record for record in records if record.trial == trial]):
        status = next((f"is {r.status}" for r in snapshot.records if r.trial == trial and r.phase == "main"), None)
        raise InputError(f"trial {trial} {status or 'is not among the trials'}; only a complete one can be exported")
    record = choose(snapshot, records, limits)
    config, net = config_of(snapshot.manifest, record), trained_model(folder, snapshot.manifest, record)
    with tempfile.TemporaryDirectory() as scratch:  # so that a failed check leaves nothing in `out`
        files, description = Path(scratch), config.model_dump_json(indent=1)
        (files / WEIGHTS).write_bytes(safetensors.torch.save({k: v.clone() for k, v in net.state_dict().items()}))
        if onnx:
            notify(f"onnxruntime agrees with PyTorch within {write_onnx(net, files / ONNX):.1e}.")
        for plugin in filter(Path.is_file, (folder.plugins / name for name in config.plugins)):
            shutil.copy(plugin, files)
        try:
            out.mkdir(parents=True, exist_ok=True)
            for file in files.iterdir():
                shutil.copy(file, out)
            (out / CONFIG).write_text(description, "utf-8")
        except OSError as error:
            raise RunFailed(f"cannot write {out}: {error.strerror}") from error
    costs = f"{quantity(record.flops)} FLOPs, {quantity(record.params)} parameters"
    notify(
        f"Trial {record.trial} ({record.name}): {percent(record.accuracy, 2)} on validation, {costs}.\n{FLOPS_MEANING}"
    )
    show(str(out))
