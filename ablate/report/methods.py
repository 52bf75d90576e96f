"""A paper's appendix: all that it takes to repeat a study, as tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ablate.analysis.trials import in_study, unjoined
from ablate.formatting import FLOPS_MEANING, counted, duration, listed, quantity
from ablate.report.tables.table import Table
from ablate.store.folder import Snapshot
from ablate.store.records import DataSummary, Fold, Manifest, Phase, TrialRecord
from ablate.study.reading import flatten

PHASES: dict[Phase, str] = {"main": "The study", "tune": "Tuning", "confirm": "Confirmation"}
OF_THE_MACHINE = ("root", "cache_bytes")  # keys of `data` that change no result


def _exact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(title: str, rows: Iterable[tuple[str, Any]], headings: tuple[str, str] = ("Setting", "Value")) -> Table:
    table, pairs = Table(title), [(name, value) for name, value in rows if value not in (None, "", [], {})]
    table.add_column(headings[0], (name for name, _ in pairs), numeric=False)
    table.add_column(headings[1], (_exact(value) for _, value in pairs), numeric=False)
    return table


def _seeds(records: Iterable[TrialRecord]) -> str:
    seeds = sorted({record.seed for record in records})
    is_a_run = len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1
    return f"{seeds[0]} to {seeds[-1]}" if is_a_run else ", ".join(map(str, seeds))


def _design(snapshot: Snapshot) -> Table:
    manifest = snapshot.manifest
    section = {key: value for key, value in manifest.study[manifest.kind].items() if key != "arms"}
    rows = [("metric", f"{manifest.metric}, on validation after the last epoch")]
    rows += [(f"{manifest.kind}.{key}", value) for key, value in section.items()]
    rows += flatten(manifest.study.get("space") or {}, "space.")
    rows += [(f"Seeds: {name.lower()}", _seeds(in_study(snapshot, phase))) for phase, name in PHASES.items()]
    return _table(f"The {manifest.kind} {manifest.name}", rows)


def _data(manifest: Manifest) -> Table:
    data, settings = manifest.data, manifest.study["data"]
    parts: Sequence[Fold | DataSummary] = [*data.folds] or [data]
    rows: list[tuple[str, Any]] = [
        ("Classes", f"{len(data.classes):,}: {listed(data.classes, 20)}"),
        ("Training images", listed((f"{part.train_images:,}" for part in parts), 20)),
        ("Validation images", listed((f"{part.val_images:,}" for part in parts), 20)),
        ("Grouped by", data.group),
        ("Input", "×".join(map(str, (data.channels, *data.image_size))) + f"; {data.resize}"),
        ("Mean", [part.mean for part in data.folds] or data.mean),
        ("Standard deviation", [part.std for part in data.folds] or data.std),
        ("Fingerprint", data.fingerprint),
    ]
    if test := manifest.test_splits.get(manifest.test_fingerprint or ""):
        rows.append(("Test split's fingerprint", test.images))
    unused = (*OF_THE_MACHINE, "source") if settings.get("factory") else OF_THE_MACHINE
    for key, value in settings.items():
        if key not in unused:
            rows.append((f"data.{key}", {k: v for k, v in value.items() if v} if isinstance(value, dict) else value))
    varied = (key.removeprefix("data.") for key in manifest.factors if key.startswith("data."))
    levels = (f"{key}={_exact(settings[key])}" for key in varied if key not in ("source", "factory"))
    table = _table(", ".join([f"Data: {data.source}", *levels]), rows)
    table.add_note("A fingerprint is a hash of the images and their labels")
    if data.folds:
        table.add_note("Counts and statistics are given fold by fold")
    return table


def _models(snapshot: Snapshot) -> list[Table]:
    """What all the models and recipes share, and then how each departs from that."""
    records = list({record.key: record for record in reversed(in_study(snapshot))}.values())[::-1]
    settings = [dict(flatten({"model": record.model, "train": record.train})) for record in records]
    shared = {key: value for key, value in settings[0].items() if all(each.get(key) == value for each in settings)}
    own = Table("Each model's other settings")
    own.add_column("Model", (record.arm or f"Trial {record.trial}" for record in records), numeric=False)
    own.add_column("FLOPs", (quantity(record.flops) for record in records))
    own.add_column("Params", (quantity(record.params) for record in records))
    own.add_column("Settings", (_pairs(each, shared) for each in settings), numeric=False)
    own.add_note(FLOPS_MEANING)
    return [_table("Settings of every model", shared.items()), own]


def _pairs(settings: Mapping[str, Any], shared: Mapping[str, Any]) -> str:
    return "; ".join(f"{key}: {_exact(value)}" for key, value in settings.items() if key not in shared)


def _tuning(manifest: Manifest) -> Table:
    tuned = [arm for arm in manifest.arms if arm.tuned_lr]
    table = Table("Learning rates, chosen on validation with a seed of their own")
    table.add_column("Arm", (arm.name for arm in tuned), numeric=False)
    table.add_column("Tried", (", ".join(map(_exact, arm.rates_tried)) for arm in tuned), numeric=False)
    table.add_column("Chosen", (_exact(arm.tuned_lr) for arm in tuned))
    return table


def _compute(snapshot: Snapshot) -> Table:
    rows, shown = [], set()
    for phase, name in PHASES.items():
        if trials := unjoined(in_study(snapshot, phase)):
            rows.append((name, _effort(trials)))
            shown |= {trial.trial for trial in trials}
    if others := [record for record in snapshot.records if record.trial not in shown]:
        rows.append(("Trials that the study no longer holds", _effort(others)))
    for launch in snapshot.manifest.launches:
        rows.append(("Hardware", launch.device))
        rows.append(("Software", ", ".join(f"{name} {version}" for name, version in launch.versions.items())))
    manifest = snapshot.manifest
    digests = manifest.plugins | manifest.helpers | manifest.weights
    rows += [(f"SHA-256 of {name}", digest) for name, digest in digests.items()]
    table = _table("Compute, versions and code", dict.fromkeys(rows), ("What", "Used"))
    table.add_note("Times are those of the epochs, summed over the trials")
    return table


def _effort(trials: list[TrialRecord]) -> str:
    complete, seconds = sum(trial.status == "complete" for trial in trials), sum(trial.seconds for trial in trials)
    return f"{counted(len(trials), 'trial')} ({complete:,} complete), {duration(seconds)}"


def methods_tables(snapshot: Snapshot) -> list[Table]:
    manifest = snapshot.manifest
    datasets = dict.fromkeys(record.dataset for record in in_study(snapshot))
    tables = [_design(snapshot), *(_data(manifest.on(dataset)) for dataset in datasets), *_models(snapshot)]
    return [table for table in (*tables, _tuning(manifest), _compute(snapshot)) if table.rows]
