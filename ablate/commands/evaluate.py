"""`ablate evaluate`: stored weights, scored on other labelled images. All that can be is refused before torch loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.analysis.trials import complete_trial, unjoined
from ablate.commands.export import complete_trials
from ablate.commands.latency import chosen_device
from ablate.commands.predict import require_code, untrusted
from ablate.commands.results import read_run
from ablate.console import notify
from ablate.data.dataset import Split
from ablate.data.groups import group_column
from ablate.data.images.preparation import Preparation
from ablate.data.loading import decoded
from ablate.data.names import name_key
from ablate.data.other_tests import images_to_score
from ablate.data.sources.factory import factory_datasets
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import LabelledImages, silent
from ablate.data.splits import relabelled
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.models.export.config import CONFIG, Config, Preprocessing, read_config
from ablate.plan.loading import load_study
from ablate.report.tables.formats import table_csv, table_markdown
from ablate.report.tables.latex import label_for, table_latex
from ablate.report.tables.table import Table
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.integrity import checked_weights
from ablate.store.records import DataSummary, Manifest, TrialRecord
from ablate.usercode.references import is_reference

if TYPE_CHECKING:
    import torch

EXPORT_ALPHA = 0.05  # a run has its own
# The keys of `data` that say how to read a source. A run's own values of the first kind hold for any other.
INHERITED = ("exclude", "group", "group_paths", "labels", "parquet_splits", "shards", "layout", "root", "cache_bytes")
READING_KEYS = ("columns", "images", *INHERITED)
Loader = Callable[[], tuple["torch.nn.Module", Config]]


@dataclass(frozen=True)
class StoredModel:
    """A row of the table: an export, a trial or an arm."""

    name: str
    facts: dict[str, Any]  # the row's first values
    classes: list[str]
    preparation: Preparation
    needs_transform: bool  # it was trained on images that the user's `Dataset` may have changed
    seeds: list[list[Loader]]  # for each, one network a fold


@dataclass(frozen=True)
class Subject:
    """What RUN_OR_MODEL holds."""

    name: str
    models: list[StoredModel]
    metric: str
    alpha: float
    reading: dict[str, Any]  # keys of `data`


def evaluation_text(
    model: Path,
    source: str,
    trials: Sequence[int],
    overrides: Sequence[str],
    device: str | None,
    trust_code: bool,
    format: str,
) -> str:
    table = evaluation(model, source, trials, overrides, device, trust_code)
    if format == "csv":
        for note in table.notes:
            notify(note)
        return table_csv(table)
    return table_markdown(table) if format == "markdown" else table_latex(table, label_for(table.title), None)


def evaluation(
    model: Path, source: str, trials: Sequence[int], overrides: Sequence[str], device: str | None, trust_code: bool
) -> Table:
    for text in overrides:
        if text.partition("=")[0].strip().split(".")[:2] not in [["data", key] for key in READING_KEYS]:
            keys = listed([f"data.{key}" for key in READING_KEYS], len(READING_KEYS))
            raise InputError(
                f"--set {text}: images are prepared as the model's were. To read SOURCE, set any of {keys}"
            )
    path = model.expanduser()
    subject = _run(path, trials, trust_code) if RunFolder(path).is_run() else _export(path, trials, trust_code)
    splits, left_out = _images(subject, source, overrides)
    from ablate.commands.rescoring import scores_table  # only now, so that bad input is refused at once

    title = f"{subject.name} on {Path(source).name or source}"
    table = scores_table(title, splits, subject.metric, subject.alpha, chosen_device(device))
    if left_out:
        table.add_note(f"Left out, as they lack some of these classes: {listed(left_out)}")
    return table


def _preparation(data: DataSummary | Preprocessing) -> Preparation:
    return Preparation(**data.model_dump(include=set(Preparation.model_fields)))


def _export(path: Path, trials: Sequence[int], trust_code: bool) -> Subject:
    if not (path / CONFIG).exists():
        raise InputError(f"{path} is neither a run folder nor an export")
    config = read_config(path)
    if trials:
        raise InputError(f"--trial is for a run, and {path} is an export of one model")
    require_code(config, trust_code)

    def load() -> tuple["torch.nn.Module", Config]:
        from ablate.training.predictor import load_model

        return load_model(path, trust_code=trust_code), config

    name, steps = path.resolve().name, config.preprocessing
    facts = {"model": name} | {cost: config.origin[cost] for cost in ("flops", "params") if cost in config.origin}
    model = StoredModel(name, facts, config.classes, _preparation(steps), steps.needs_transform, [[load]])
    return Subject(name, [model], config.origin.get("metric", "accuracy"), EXPORT_ALPHA, {})


def _run(path: Path, trials: Sequence[int], trust_code: bool) -> Subject:
    folder, snapshot = RunFolder(path), read_run(path)
    manifest = snapshot.manifest
    if (path / CONFIG).exists() and (manifest.plugins or manifest.factories) and not trust_code:
        code = {"plugins": list(manifest.plugins), "factories": manifest.factories}
        raise untrusted(read_config(path).model_copy(update=code))  # what `retrain` wrote is passed on as an export
    complete_trials(folder, snapshot)
    models = [_stored_model(folder, manifest, *row) for row in _chosen(snapshot, trials)]
    from ablate.analysis.stats.looks import rules_of

    data = manifest.study["data"]
    reading = {key: data[key] for key in INHERITED if key in data}
    reading["columns"] = {role: data.get("columns", {}).get(role) for role in ("path", "label")}
    return Subject(manifest.name, models, manifest.metric, rules_of(manifest).alpha, reading)


def _chosen(snapshot: Snapshot, trials: Sequence[int]) -> list[tuple[str, dict[str, Any], list[TrialRecord]]]:
    """Each row's name, what identifies it in a CSV, and its complete seeds."""
    records = [complete_trial(snapshot, trial) for trial in trials]
    from ablate.analysis.front import front_trials  # these are slow to import
    from ablate.analysis.results import results_of

    if records or snapshot.manifest.kind == "search":
        records = records or front_trials(snapshot)
        return [(f"Trial {r.trial}", {"trial": r.trial}, [r]) for r in {r.trial: r for r in records}.values()]
    arms = [(arm, [r for r in arm.trials if r.status == "complete"]) for arm in results_of(snapshot)]
    for arm, complete in arms:
        if len(complete) < len(arm.trials):
            notify(f"Only {len(complete)} of the {len(arm.trials)} seeds of {arm.name} are complete, and are scored.")
    return [(arm.name, {"arm": arm.name}, complete) for arm, complete in arms if complete]


def _stored_model(
    folder: RunFolder, whole: Manifest, name: str, facts: dict[str, Any], records: list[TrialRecord]
) -> StoredModel:
    manifest = whole.on((first := records[0]).dataset)

    def load(part: TrialRecord) -> tuple["torch.nn.Module", Config]:
        from ablate.commands.trained import config_of, require_same_code, trained_model

        require_same_code(folder, manifest, part, same_model=False)
        return trained_model(folder, manifest, part), config_of(manifest, part)

    for part in unjoined(records):
        checked_weights(folder, part)
    return StoredModel(
        name,
        facts | {"flops": first.flops, "params": first.params},
        manifest.data.classes,
        _preparation(manifest.data),
        bool(manifest.study["data"].get("factory")) and not manifest.plain_images,
        [[partial(load, part) for part in record.parts] for record in records],
    )


def _images(
    subject: Subject, source: str, overrides: Sequence[str]
) -> tuple[list[tuple[StoredModel, Split]], list[str]]:
    """Each model that knows the source's classes, with the images as it sees them; and the names of the others."""
    is_factory = is_reference(source)
    if not is_factory and any(model.needs_transform for model in subject.models):
        raise InputError(
            "this model was trained on what your Dataset gave, which may differ from an image's file. As SOURCE, give "
            "a function that returns such a Dataset of the new images, as for data.factory: my_data.py:make"
        )
    study = load_study({"data": subject.reading | {"factory" if is_factory else "source": source}}, overrides)
    spec = study.spec.data
    with open_source(spec, notify, factory_datasets(study)) as opened:
        part = images_to_score(opened, spec)
        group = _group(part, spec.group, inherited=spec.group == subject.reading.get("group"))
        # In a run of several data sets, some models may know other classes. If all do, the first says which.
        able = [model for model in subject.models if set(part.classes) <= set(model.classes)] or subject.models
        kinds = {(tuple(model.classes), model.preparation) for model in able}
        splits = {
            (classes, how): decoded(relabelled(part, list(classes), "test"), spec, how, group, notify)
            for classes, how in kinds
        }
    left_out = [model.name for model in subject.models if model not in able]
    return [(model, splits[tuple(model.classes), model.preparation]) for model in able], left_out


def _group(part: LabelledImages, setting: str, inherited: bool) -> str | None:
    """A column that grouped the run's images need not be in another source."""
    if inherited and name_key(setting) not in ("none", *map(name_key, part.columns)):
        setting = "auto"
    return group_column(part, setting, silent)
