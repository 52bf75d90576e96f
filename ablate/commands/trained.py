"""A run's trained models, rebuilt from its folder."""

from ablate.analysis.trials import in_phase
from ablate.errors import InputError
from ablate.models.exported import FORMAT_VERSION, Config, Preprocessing, rebuild
from ablate.models.windowed.backbone import Backbone
from ablate.registry import BLOCKS, SHIFTS
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Manifest, TrialRecord
from ablate.study.plugins import find_plugin, load_plugins


def complete_trials(folder: RunFolder, snapshot: Snapshot) -> list[TrialRecord]:
    """Also loads the plugins that they need."""
    if not (records := [record for record in in_phase(snapshot) if record.status == "complete"]):
        raise InputError(f"{folder.path} has no complete trial")
    load_plugins([find_plugin(source, folder.path) for source in folder.plugin_sources(snapshot.manifest)])
    return records


def config_of(manifest: Manifest, record: TrialRecord) -> Config:
    # A plugin that only other trials use must not be needed to load this one.
    used = [entry for stage in record.stages for entry in (BLOCKS[stage.block], SHIFTS[stage.shift])]
    declared = {name for entry in used for name in entry.options}
    model = record.model | {
        "weights": None,
        "options": {k: v for k, v in record.model["options"].items() if k in declared},
    }
    if all(stage.shift == "none" for stage in record.stages):
        model["shift"] = "none"
    origin = record.model_dump(include={"trial", "accuracy", "flops", "params", "seed", "train"})
    return Config(
        format_version=FORMAT_VERSION,
        model=model,
        classes=manifest.data.classes,
        preprocessing=Preprocessing(**manifest.data.model_dump()),
        plugins=[] if all(entry.built_in for entry in used) else list(manifest.plugins),
        origin=origin | {"study": manifest.name, "data_fingerprint": manifest.data.fingerprint},
    )


def trained_model(folder: RunFolder, manifest: Manifest, record: TrialRecord) -> Backbone:
    return rebuild(config_of(manifest, record), folder.weights_file(record.trial))
