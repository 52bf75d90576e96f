"""A run's trained models, rebuilt from its folder and written out as exports."""

import tempfile
from pathlib import Path, PurePath

import safetensors.torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ablate.analysis.costs import study_latency
from ablate.analysis.metrics import metric_of
from ablate.console import notify
from ablate.errors import InputError, RunFailed
from ablate.formatting import FLOPS_MEANING, SEEN_IN_TRAINING, listed, percent, quantity
from ablate.models.export.config import CONFIG, FORMAT_VERSION, OF_THE_PROGRAM, ONNX, WEIGHTS, Config, Preprocessing
from ablate.models.export.folder import rebuild
from ablate.models.export.onnx import as_if_trained, temporary_onnx, write_onnx
from ablate.models.families import resolve
from ablate.models.family import Architecture, DataShape
from ablate.plan.candidate import Candidate
from ablate.plan.code_changes import accepted, code_behind, network_change
from ablate.plan.loading import own_plugins
from ablate.report.privacy import HIDDEN, IS_PATH
from ablate.store.files import write_together
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.integrity import checked_weights
from ablate.store.records import Manifest, TrialRecord
from ablate.study.model import recorded_model
from ablate.study.study import references_in
from ablate.usercode.plugins import PROGRAM, load_plugins
from ablate.usercode.references import register_from_program


def shape_of(manifest: Manifest, record: TrialRecord) -> DataShape:
    data = manifest.on(record.dataset).data
    return DataShape(data.image_size, data.channels, len(data.classes))


def _architecture(manifest: Manifest, record: TrialRecord) -> Architecture:
    register_from_program(references_in(record.model, {}).values())
    return resolve(recorded_model(record.model), shape_of(manifest, record))


def config_of(manifest: Manifest, record: TrialRecord) -> Config:
    """Of a stored trial: with folds, one of them."""
    manifest, architecture = manifest.on(record.dataset), _architecture(manifest, record)
    origin = record.model_dump(include={"trial", "accuracy", "flops", "params", "seed", "train"})
    origin |= {
        "metric": manifest.metric,
        "score": record.scores[manifest.metric],
        "trained_on_val": manifest.trained_on_val,
    }
    preprocessing = manifest.data.model_dump() | {"input_size": architecture.input_size}
    preprocessing["needs_transform"] = bool(manifest.study["data"].get("factory")) and not manifest.plain_images
    if record.fold is not None:
        origin["fold"] = record.fold
        preprocessing |= manifest.data.folds[record.fold].model_dump(include={"mean", "std"})
    if record.model["normalise"] != "data":
        preprocessing |= record.model["normalise"]
    references = references_in(record.model, {}).values()  # not the recipe's, which predicting does without
    return Config(
        format_version=FORMAT_VERSION,
        model=architecture.portable(record.model),
        classes=manifest.data.classes,
        preprocessing=Preprocessing(**preprocessing),
        plugins=list(manifest.plugins) if architecture.uses_outside_code else [],
        factories={each: manifest.factories.get(each, each.rpartition(":")[0]) for each in references},
        signature=record.signature.model_dump() if record.signature else None,
        origin=origin | {"study": manifest.name, "data_fingerprint": manifest.data.fingerprint},
    )


def require_same_code(folder: RunFolder, manifest: Manifest, record: TrialRecord, same_model: bool) -> None:
    """Loads the run's code. Its copies cannot change, but an installed module or a notebook can."""
    load_plugins(own_plugins(folder, manifest))
    architecture = _architecture(manifest, record)
    _require_same_network(record, architecture)
    trials = [(record, code_behind(architecture, record))]
    if (vouched := accepted(folder, manifest, trials, same_model).vouched) != manifest.vouched:
        with folder.locked():
            folder.write_manifest(folder.manifest().model_copy(update={"vouched": vouched}))


def _require_same_network(record: TrialRecord, architecture: Architecture) -> None:
    if change := network_change(record, architecture):
        raise InputError(f"the code behind trial {record.name} has changed since it was trained: {change}")


def trained_model(folder: RunFolder, manifest: Manifest, record: TrialRecord) -> nn.Module:
    record = record.parts[0]
    _require_same_network(record, _architecture(manifest, record))
    return rebuild(config_of(manifest, record), checked_weights(folder, record))


def _without_folders(config: Config) -> Config:
    """A factory's path would show its author's folders. The export has it as a module, so it can go by that name."""
    config = config.model_copy(update={"origin": tree_map_only(str, _last_part, config.origin)})
    reference = config.model.get("factory")
    if not reference or not IS_PATH.fullmatch(reference):
        return config
    module = config.factories[reference]
    portable = f"{module}:{reference.rpartition(':')[2]}"
    return config.model_copy(update={"model": config.model | {"factory": portable}, "factories": {portable: module}})


def _last_part(text: str) -> str:
    return HIDDEN + PurePath(text).name if IS_PATH.fullmatch(text) else text


def require_exportable(candidate: Candidate) -> None:
    """Before any time is spent on training it."""
    architecture = candidate.architecture
    with as_if_trained(architecture) as net, temporary_onnx(net, architecture.shape, architecture.describe().label):
        pass


def _onnx_files(net: nn.Module, shape: DataShape, description: str) -> dict[str, bytes]:
    """By name. A very large model has its weights in a second file."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            difference = write_onnx(net, shape, Path(scratch) / ONNX, description)
            notify(f"onnxruntime agrees with PyTorch within {difference:.1e}.")
            return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    except OSError as error:
        raise RunFailed(f"cannot write a temporary file: {error.strerror}") from error


def write_export(folder: RunFolder, snapshot: Snapshot, record: TrialRecord, out: Path, onnx: bool) -> None:
    """Of a seed's folds it ships the one whose number `record` has."""
    whole, record = record, next(part for part in record.parts if part.trial == record.trial)
    config, net = config_of(snapshot.manifest, record), trained_model(folder, snapshot.manifest, record)
    description = _without_folders(config).model_dump_json(indent=1)
    state = {name: tensor.contiguous().clone() for name, tensor in net.state_dict().items()}
    files = {WEIGHTS: safetensors.torch.save(state)}
    if onnx:
        files |= _onnx_files(net, shape_of(snapshot.manifest, record), description)
    for plugin in own_plugins(folder, snapshot.manifest):
        if plugin.name in (*config.plugins, *config.factories):
            files |= plugin.files
    files[CONFIG] = description.encode()  # last, as it marks the folder as an export
    has_same_weights = (out / WEIGHTS).is_file() and (out / WEIGHTS).read_bytes() == files[WEIGHTS]
    write_together({out / name: content for name, content in files.items()})
    if not onnx and not has_same_weights:
        (out / ONNX).unlink(missing_ok=True)  # of an earlier retraining into this folder
    arguments = tree_leaves(config.model.get("args"))
    if paths := [argument for argument in arguments if isinstance(argument, str) and IS_PATH.fullmatch(argument)]:
        notify(f"{CONFIG} shows {listed(paths)}, as the model is built with that under `model.args`.")
    if PROGRAM in config.factories.values():
        notify(f"The model's class {OF_THE_PROGRAM}")
    if config.preprocessing.needs_transform:
        notify("The export does not hold what your Dataset does to an image, so `predict` will ask for --transform.")
    size = f"{quantity(record.flops)} FLOPs, {quantity(record.params)} parameters"
    score = f"{percent(config.origin['score'], 2)} {metric_of(snapshot.manifest).noun} on validation"
    notify(f"Trial {record.trial} ({record.name}): {score}, {size}.")
    if (latency := study_latency(snapshot)) and (milliseconds := latency.of(record)):
        notify(f"{latency.name}: {latency.text(milliseconds)}.")
        if onnx != (snapshot.manifest.latency_runtime == "onnx"):
            notify(f"That does not hold for {ONNX}." if onnx else "For the file that was timed, add --onnx.")
    if whole.folds:
        mean = percent(whole.scores[snapshot.manifest.metric], 2)
        notify(
            f"This is the model of fold {record.fold}, which never saw that fold's images. The {len(whole.folds)} "
            f"folds score {mean} on average, which is the figure to report. `ablate retrain` trains on all the images."
        )
    if snapshot.manifest.datasets:
        notify(f"It was trained on {snapshot.manifest.on(record.dataset).data.source}.")
    if snapshot.manifest.trained_on_val:
        notify(SEEN_IN_TRAINING)
    notify(FLOPS_MEANING)
