"""Opening a run for a study: which stored trials it takes over, and what is written before training."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ablate.console import notify
from ablate.data.sources.transforms import gives_plain_images
from ablate.errors import InputError
from ablate.plan import code_changes, resuming
from ablate.plan.datasets import OpenData
from ablate.plan.loading import is_own_copy
from ablate.plan.planner import Planner
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.folds import as_fold
from ablate.store.integrity import has_lost_files
from ablate.store.predictions import SplitLabels
from ablate.store.records import DataSummary, Fold, Manifest, TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.defaults import defaults_to_record
from ablate.study.reading import to_yaml
from ablate.usercode.plugins import code_digest


def new_manifest(opened: OpenData) -> Manifest:
    """As if this data set were the study's only one."""
    study, dataset = opened.study, opened.dataset
    facts = ("fingerprint", "classes", "mean", "std", "resize", "group", "streamed")
    data = dataset.preparation.model_dump() | {name: getattr(dataset, name) for name in facts}
    data["folds"] = [{name: getattr(fold, name) for name in Fold.model_fields} for fold in dataset.folds]
    data |= {
        "train_images": dataset.folds[0].train_images if dataset.folds else len(dataset.train),
        "val_images": len(dataset.val),
    }
    data["val_counts"] = np.bincount(dataset.val.labels, minlength=len(dataset.classes)).tolist()
    return Manifest(
        name=study.spec.name,
        kind="search" if study.spec.search else "ablation",
        id=uuid.uuid4().hex[:12],
        study=study.filled_in(),
        study_as_given={key: part for key, part in study.document.content.items() if key != "plugins"},
        study_file=str(path.resolve()) if (path := study.document.path) else None,
        study_folder=str(study.folder),
        defaults=dict(defaults_to_record() if study.run_defaults is None else study.run_defaults),
        metric=study.metric,
        factors=study.factors,
        data=DataSummary(source=study.spec.data.origin, **data),
        plugins={plugin.name: code_digest(plugin.code) for plugin in study.plugins if not plugin.reference},
        factories=study.factories,
        plain_images=gives_plain_images(opened.user_datasets, study.spec.data),
        helpers={h.relative_path: code_digest(h.code) for plugin in study.plugins for h in plugin.helpers},
    )


def reopened(record: TrialRecord) -> TrialRecord:
    """A failed trial as one to go on with. Its file changes only once a scheduler takes it up."""
    again = {"status": "running", "reason": None, "finished": None}
    return record.model_copy(update=again) if record.status == "failed" else record


def to_train_again(record: TrialRecord) -> TrialRecord:
    scores: dict[str, object] = {"scores": {}, "test_scores": {}, "other_test_scores": {}}
    return record.model_copy(update={"status": "running", "finished": None} | scores)


def with_lost_reopened(
    folder: RunFolder, manifest: Manifest, records: list[TrialRecord], labels: dict[str, SplitLabels]
) -> list[TrialRecord]:
    """A complete trial that has lost a file is trained again. It keeps its curve, so that no search pauses it."""
    return [to_train_again(r) if has_lost_files(folder, manifest, r, labels) else r for r in records]


def rebuilt(folder: RunFolder, new: Manifest) -> Snapshot:
    """A run that has lost its manifest, with the study's in its place. Its labels show which data it was trained on."""
    views = [new, *map(new.on, new.datasets)]
    if not (known := next((view for view in views if folder.predictions.has_labels(view.data.fingerprint)), None)):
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
    return folder.read(manifest=known.model_copy(update=code))  # a record that names no data set is of this one


def stored_trials(
    folder: RunFolder, old: Snapshot, new: Manifest, planners: Sequence[Planner], retry_failed: bool
) -> list[TrialRecord]:
    """The records to schedule from. Raises if the study's trials could not be compared with them."""
    if not any(record.has_result for record in old.records):
        return []  # nothing is lost by starting afresh, whatever the user has fixed since
    resuming.refuse(folder, resuming.study_changes(old, new, planners))
    records, planner_of = old.records, {planner.dataset: planner for planner in planners}
    for planner in planners:
        records = code_changes.with_signatures(folder, replace(old, records=records), planner)
        records = code_changes.with_fingerprints(folder, old.manifest, records, planner)
        planner.adopt(records, old.manifest.weights)
    # Where nothing has ever ended but in failure, the cause was not the trials' own.
    retry = retry_failed or all(record.status == "failed" for record in records if record.ended)
    edited = (old.manifest.plugins, old.manifest.helpers) != (new.plugins, new.helpers)

    def taken_over(record: TrialRecord) -> TrialRecord:
        if record.phase == "confirm" or not (planner := planner_of.get(record.dataset)):
            return record
        record = reopened(record) if retry else record
        architecture = None if record.has_result else planner.architecture_of(record)
        if architecture and architecture.uses_outside_code and (edited or not record.ended):
            with suppress(InputError):  # its code may have been fixed, so it is counted anew
                anew = planner.recorded(record).record(record.trial, record.seed, record.phase, arm=record.arm)
                return anew if record.fold is None else as_fold(anew, record.fold, record.trial)
        return record

    return list(map(taken_over, records))


def _store_dataset_ids(folder: RunFolder, old: Snapshot) -> None:
    """While the manifest's own data set is still that of the records which name none."""
    unnamed = {record.trial for record in folder.records().values() if record and not record.dataset}
    if unnamed:
        folder.write_manifest(old.manifest)
    for record in old.records:
        if record.trial in unnamed:
            folder.write_record(record)


def write_run(
    folder: RunFolder, old: Snapshot | None, manifest: Manifest, records: list[TrialRecord], planners: Sequence[Planner]
) -> RunWriter:
    """The caller holds the folder's lock."""
    study = planners[0].study
    own_copy = is_own_copy(folder, study.document)
    weights = {name: digest for planner in planners for name, digest in planner.digests.items()}
    kept: dict[str, object] = {"weights": weights, "location": folder.location()}
    if old:
        kept |= {name: getattr(old.manifest, name) for name in ("id", "location", "launches", "vouched")}
        if own_copy:
            kept["study_file"] = old.manifest.study_file
        if records:
            kept["weights"] = old.manifest.weights | weights
        if old.manifest.datasets:
            _store_dataset_ids(folder, old)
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
