"""A run's trained models, rebuilt from its folder."""

from torch import nn

from ablate.analysis.trials import in_study
from ablate.errors import InputError
from ablate.models.export.folder import FORMAT_VERSION, Config, Preprocessing, rebuild
from ablate.models.families import resolve
from ablate.models.family import Architecture, DataShape
from ablate.plan.code_changes import accepted, code_behind, network_change
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.integrity import checked_weights
from ablate.store.records import Manifest, TrialRecord
from ablate.study.model import recorded_model
from ablate.usercode.factories import find_factories
from ablate.usercode.plugins import Plugin, find_plugin, load_plugins


def own_plugins(folder: RunFolder, manifest: Manifest) -> list[Plugin]:
    """The run's copies of its plugins and factories."""
    plugins = [find_plugin(source, folder.plugins) for source in folder.plugin_sources(manifest)]
    return plugins + find_factories(manifest.factories, [folder.plugins], manifest.factories)


def complete_trials(folder: RunFolder, snapshot: Snapshot) -> list[TrialRecord]:
    """Also loads the plugins that they need."""
    if not (records := [record for record in in_study(snapshot) if record.status == "complete"]):
        raise InputError(f"{folder.path} has no complete trial")
    load_plugins(own_plugins(folder, snapshot.manifest))
    return records


def _architecture(manifest: Manifest, record: TrialRecord) -> Architecture:
    data = manifest.data
    return resolve(recorded_model(record.model), DataShape(data.image_size, data.channels, len(data.classes)))


def config_of(manifest: Manifest, record: TrialRecord) -> Config:
    architecture = _architecture(manifest, record)
    origin = record.model_dump(include={"trial", "accuracy", "flops", "params", "seed", "train"})
    origin |= {
        "metric": manifest.metric,
        "score": record.scores[manifest.metric],
        "trained_on_val": manifest.trained_on_val,
    }
    preprocessing = manifest.data.model_dump() | {"input_size": architecture.input_size}
    preprocessing["needs_transform"] = bool(manifest.study["data"].get("factory")) and not manifest.plain_images
    if record.model["normalise"] != "data":
        preprocessing |= record.model["normalise"]
    factory = record.model.get("factory")
    return Config(
        format_version=FORMAT_VERSION,
        model=architecture.portable(record.model),
        classes=manifest.data.classes,
        preprocessing=Preprocessing(**preprocessing),
        plugins=list(manifest.plugins) if architecture.uses_outside_code else [],
        factories={factory: manifest.factories.get(factory, factory.rpartition(":")[0])} if factory else {},
        signature=record.signature.model_dump() if record.signature else None,
        origin=origin | {"study": manifest.name, "data_fingerprint": manifest.data.fingerprint},
    )


def require_same_code(folder: RunFolder, manifest: Manifest, record: TrialRecord, same_model: bool) -> None:
    """The run's copies cannot change, but an installed module or a notebook can."""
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
    _require_same_network(record, _architecture(manifest, record))
    return rebuild(config_of(manifest, record), checked_weights(folder, record))
