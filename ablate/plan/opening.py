"""Opening a run for a study: which stored trials it takes over, and what is written before training."""

import uuid
from contextlib import suppress

import numpy as np

from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.errors import InputError
from ablate.plan import code_changes, resuming
from ablate.plan.loading import is_own_copy
from ablate.plan.planner import Planner
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.integrity import has_lost_files
from ablate.store.predictions import SplitLabels
from ablate.store.records import DataSummary, Manifest, TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.defaults import defaults_to_record
from ablate.study.reading import to_yaml
from ablate.study.study import Study
from ablate.usercode.plugins import code_digest


def new_manifest(study: Study, dataset: Dataset) -> Manifest:
    facts = ("fingerprint", "classes", "mean", "std", "resize", "group", "streamed")
    data = dataset.preparation.model_dump() | {name: getattr(dataset, name) for name in facts}
    data |= {"train_images": len(dataset.train), "val_images": len(dataset.val)}
    data["val_counts"] = np.bincount(dataset.val.labels, minlength=len(dataset.classes)).tolist()
    return Manifest(
        name=study.spec.name,
        kind="search" if study.spec.search else "ablation",
        id=uuid.uuid4().hex[:12],
        study=study.filled_in(),
        study_file=str(path.resolve()) if (path := study.document.path) else None,
        study_folder=str(study.folder),
        defaults=dict(defaults_to_record() if study.run_defaults is None else study.run_defaults),
        metric=study.metric,
        factors=study.factors,
        data=DataSummary(source=study.spec.data.origin, **data),
        plugins={plugin.name: code_digest(plugin.code) for plugin in study.plugins if not plugin.reference},
        factories=study.factories,
        helpers={h.relative_path: code_digest(h.code) for plugin in study.plugins for h in plugin.helpers},
    )


def reopened(record: TrialRecord) -> TrialRecord:
    """A failed trial as one to go on with. Its file changes only once a scheduler takes it up."""
    again = {"status": "running", "reason": None, "finished": None}
    return record.model_copy(update=again) if record.status == "failed" else record


def with_lost_reopened(
    folder: RunFolder, manifest: Manifest, records: list[TrialRecord], labels: dict[str, SplitLabels]
) -> list[TrialRecord]:
    """A complete trial that has lost a file is trained again. It keeps its curve, so that no search pauses it."""
    again: dict[str, object] = {"status": "running", "finished": None, "scores": {}, "test_scores": {}}
    return [r.model_copy(update=again) if has_lost_files(folder, manifest, r, labels) else r for r in records]


def rebuilt(folder: RunFolder, new: Manifest) -> Snapshot:
    """A run that has lost its manifest, with the study's in its place. Its labels show which data it was trained on."""
    if not folder.predictions.has_labels(new.data.fingerprint):
        raise InputError(
            f"{folder.manifest_file} is damaged, and nothing in {folder.predictions.folder} shows that the trials "
            "were trained on this study's data. Give the data that they had, or start afresh with --out."
        )
    notify(f"{folder.manifest_file} is damaged, and is rebuilt from the study and the trials' records.")
    # The code that the trials had is that of the run's own copies.
    copies = {name: copy for name in (*new.plugins, *new.helpers) if (copy := folder.plugins / name).is_file()}
    code = {
        field: {name: code_digest(copies[name].read_bytes()) if name in copies else now for name, now in held.items()}
        for field, held in (("plugins", new.plugins), ("helpers", new.helpers))
    }
    return folder.read(manifest=new.model_copy(update=code))


def stored_trials(
    folder: RunFolder, old: Snapshot, new: Manifest, planner: Planner, retry_failed: bool
) -> list[TrialRecord]:
    """The records to schedule from. Raises if the study's trials could not be compared with them."""
    if not any(record.has_result for record in old.records):
        return []  # nothing is lost by starting afresh, whatever the user has fixed since
    resuming.refuse(folder, resuming.study_changes(old, new, planner.study))
    records = code_changes.with_signatures(folder, old, planner)
    records = code_changes.with_fingerprints(folder, old.manifest, records, planner)
    planner.adopt(records, old.manifest.weights)
    # Where nothing has ever ended but in failure, the cause was not the trials' own.
    retry = retry_failed or all(record.status == "failed" for record in records if record.ended)
    edited = (old.manifest.plugins, old.manifest.helpers) != (new.plugins, new.helpers)

    def taken_over(record: TrialRecord) -> TrialRecord:
        if record.phase == "confirm":
            return record
        record = reopened(record) if retry else record
        architecture = None if record.has_result else planner.architecture_of(record)
        if architecture and architecture.uses_outside_code and (edited or not record.ended):
            with suppress(InputError):  # its code may have been fixed, so it is counted anew
                return planner.recorded(record).record(record.trial, record.seed, record.phase, arm=record.arm)
        return record

    return list(map(taken_over, records))


def write_run(
    folder: RunFolder, old: Snapshot | None, manifest: Manifest, records: list[TrialRecord], planner: Planner
) -> RunWriter:
    """The caller holds the folder's lock."""
    study, own_copy = planner.study, is_own_copy(folder, planner.study.document)
    weights = planner.digests
    kept: dict[str, object] = {"weights": weights, "location": folder.location()}
    if old:
        kept |= {name: getattr(old.manifest, name) for name in ("id", "location", "launches", "vouched")}
        if own_copy:
            kept["study_file"] = old.manifest.study_file
        if records:
            kept["weights"] = old.manifest.weights | weights
        now = {record.trial: record for record in records}
        for stored in old.records:  # first, since the copies that show what they were trained with are replaced next
            if not (record := now.get(stored.trial)):
                folder.record_file(stored.trial).unlink()
            elif record != reopened(stored) and record != stored:
                folder.write_record(record)
    folder.write_manifest(manifest.model_copy(update=kept))
    for plugin in study.plugins:
        for name, code in plugin.files.items():
            write_atomically(folder.plugins / name, code)
    if not own_copy:  # else the user is editing it
        copies = [
            plugin.module or f"{folder.plugins.name}/{plugin.name}" for plugin in study.plugins if not plugin.reference
        ]
        content = {"name": study.spec.name} | study.document.content | ({"plugins": copies} if copies else {})
        write_atomically(folder.study_file, to_yaml(content))
    return RunWriter(folder)
