"""`ablate retrain`: train the chosen model for shipping, as a run of one trial, and export it beside that run."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.commands.export import Budgets, chosen_trial, complete_trials
from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import counted
from ablate.models.export.runtime import require_onnx
from ablate.plan.loading import study_of_run
from ablate.registry import spelt_as
from ablate.store.files import require_writable
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Manifest, TrialRecord
from ablate.study.data import GIVEN_IN_PYTHON
from ablate.study.model import FAMILY_KEYS
from ablate.study.presets import preset_of
from ablate.study.reading import flatten, read_document, value_at
from ablate.study.recipes import AUGMENTATION_KEYS
from ablate.study.train import OPTIMIZERS
from ablate.usercode.plugins import load_plugins

if TYPE_CHECKING:
    from ablate.execution.executor import Executor
    from ablate.execution.outputs import WriteReport

LONGER = 3  # times the epochs of the trial, unless they are set
MOST_EPOCHS = 10_000
SETTABLE = ("data.", "model.", "train.", "resources.", "logging", "search.seed")
OF_THE_OPTIMISER = ("train.lr", "train.weight_decay", "train.head_lr_factor")
OF_THE_AUGMENTATION = tuple(f"train.{key}" for key in AUGMENTATION_KEYS)
# A record holds what each default came to. For a key that is set anew, these are the defaults that follow it.
FOLLOWERS = {
    "train.optimizer": OF_THE_OPTIMISER,
    "train.augment": OF_THE_AUGMENTATION,
    "train.loss": ("train.label_smoothing", "train.class_weights"),
    "train.teacher": ("train.teacher_factory",),
    "model.weights": ("model.normalise", "model.keep_head"),
    "model.pretrained": ("model.normalise", "model.keep_head", "model.weights"),
    "model.pool": ("model.embed_norm", "model.norm_eps"),
    "model.depths": ("model.heads",),
    **dict.fromkeys(["data.source", "data.factory"], ("train.class_weights", "model.keep_head")),
    "data.channels": ("model.normalise",),
}


def _sections(manifest: Manifest, record: TrialRecord) -> dict[str, Any]:
    return {
        "name": f"{manifest.name[:180]}-retrained",
        "model": record.model,
        "train": record.train | {"epochs": min(LONGER * record.train["epochs"], MOST_EPOCHS)},
        "search": {"trials": 1, "sampler": "random", "seed": record.seed, "early_stopping": False},
    }


def _derived_anew(sections: Mapping[str, Any], assignments: Sequence[str], source: RunFolder) -> set[str]:
    """The trial's settings that only followed from what the assignments change."""
    document = read_document(sections)
    document.apply(assignments)
    old, new = (
        dict(flatten({part: each[part] for part in ("model", "train")})) for each in (sections, document.content)
    )
    new["train.optimizer"] = spelt_as(str(new.get("train.optimizer")), OPTIMIZERS) or new.get("train.optimizer")
    changed = {key for key in FOLLOWERS if new.get(key) != old.get(key)}
    changed |= (FOLLOWERS.keys() & document.overridden) - old.keys()  # those of `data`
    if old["train.augment"] == "auto" and document.overridden.isdisjoint(OF_THE_AUGMENTATION):
        changed.add("train.augment")  # for the new length
    followers = {follower for key in changed for follower in FOLLOWERS[key]}
    if new.get("model.preset") != old.get("model.preset"):
        presets = preset_of(sections["model"]) | preset_of(document.content["model"])
        followers |= {f"model.{key}" for key in (*presets, "heads", "embed_norm", "norm_eps")}
    file, factors = read_document(source.study_file).content, source.manifest().factors

    def was_chosen(key: str) -> bool:
        """A rate that was searched or tuned was for the trial's own optimiser."""
        if key in OF_THE_OPTIMISER:
            return key not in factors and value_at(file, key) is not None and float(value_at(file, key)) == old[key]
        return key in factors or value_at(file, key) not in (None, "auto")

    followers = {key for key in followers if not was_chosen(key)}
    if "model.pretrained" in changed and "model.weights" in followers - document.overridden:
        new["model.weights"] = None
    if len({bool(each.get("model.weights") or each.get("model.pretrained")) for each in (old, new)}) > 1:
        followers |= {key for key in ("train.optimizer", *OF_THE_OPTIMISER) if not was_chosen(key)}
    arguments = {"train.optimizer_args"} if "train.optimizer" in changed else set()
    return (followers & old.keys() | arguments) - document.overridden


def _with_best_as_teacher(
    source: RunFolder, snapshot: Snapshot, student: TrialRecord, assignments: Sequence[str], same_model: bool
) -> list[str]:
    """`train.teacher=best` becomes an export of the best model on the student's data, kept in the run's folder."""
    others = [text for text in assignments if "".join(text.split()).replace('"', "") != "train.teacher=best"]
    if len(others) == len(assignments):
        return others
    from ablate.commands.choosing import choose
    from ablate.commands.trained import require_same_code, write_export

    record = choose(snapshot, {}, like=student)
    require_same_code(source, snapshot.manifest, record, same_model)
    notify(f"The teacher is trial {record.trial}.")
    write_export(source, snapshot, record, folder := source.path / f"teacher-{record.trial:03d}", onnx=False)
    settings = {"train.teacher": str(folder), "train.teacher_factory": record.model.get("factory")}
    return [*others, *(f"{key}={json.dumps(value)}" for key, value in settings.items())]


def retrain(
    path: Path,
    out: Path,
    *,
    trial: int | None,
    budgets: Budgets,
    assignments: Sequence[str],
    all_data: bool,
    onnx: bool,
    make_executor: "Callable[[], Executor]",
    write_report: "WriteReport",
    same_model: bool,
    datasets: Mapping[str, Any] | None = None,
) -> Path:
    if others := [text for text in assignments if not text.strip().startswith(SETTABLE)]:
        raise InputError(f"--set {others[0]}: retraining can set {', '.join(key.rstrip('.') for key in SETTABLE)}")
    if others := [text for text in assignments if text.partition("=")[0].strip().removeprefix("model.") in FAMILY_KEYS]:
        raise InputError(f"--set {others[0]}: retraining keeps the model's family; train another in a study of its own")
    if onnx:
        require_onnx()
    source, folder = RunFolder(path), RunFolder(out)
    require_writable(folder.path)
    snapshot, record = chosen_trial(source, trial, budgets)
    sections, old = _sections(snapshot.manifest, record), folder.manifest() if folder.is_run() else None
    if old and (old.name != sections["name"] or old.factors):
        raise InputError(f"{out} is the run of another study, so it is left alone. Choose another --out.")
    had_folds = bool(record.folds) and not any(text.strip().startswith("data.folds") for text in assignments)
    if had_folds:
        notify("The study was cross-validated. One model is now trained on the images of all its folds.")
        assignments = ["data.folds=null", *assignments]
    if all_data or had_folds:
        assignments = [*assignments, "data.train_on_val=true"]
    assignments = _with_best_as_teacher(source, snapshot, record, assignments, same_model)
    anew = _derived_anew(sections, assignments, source)
    for part in ("model", "train"):
        sections[part] = {key: value for key, value in sections[part].items() if f"{part}.{key}" not in anew}
    study = study_of_run(source, assignments, sections, old.defaults if old else None, record.dataset)
    from ablate.commands.trained import (  # only now, so that bad input is refused at once
        require_exportable,
        require_same_code,
        write_export,
    )
    from ablate.execution.run import run_into

    require_same_code(source, snapshot.manifest, record, same_model)
    load_plugins(study.plugins)
    if (train := study.spec.train).optimizer != record.train["optimizer"]:
        notify(f"With {train.optimizer}, train.lr is {train.lr:g} and train.weight_decay is {train.weight_decay:g}.")
    if (fraction := study.spec.data.fraction) < 1:
        notify(f"The study has data.fraction: {fraction:g}. To train on the rest too, add --set data.fraction=1.")
    data = "training and validation together" if study.spec.data.train_on_val else "the training split"
    length = f"{counted(study.spec.train.epochs, 'epoch')} (it had {record.train['epochs']})"
    notify(f"Retraining trial {record.trial} ({record.name}) for {length}, on {data}.")
    run_into(
        study,
        folder,
        make_executor(),
        write_report,
        retry_failed=True,
        datasets=datasets if study.spec.data.factory == GIVEN_IN_PYTHON else None,
        same_model=same_model,
        check=require_exportable if onnx else None,
    )
    result = folder.read()
    write_export(folder, result, complete_trials(folder, result)[0], folder.path, onnx)
    return folder.path
