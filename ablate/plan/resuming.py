"""Whether a study may add its trials to an existing run."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ablate.analysis.trials import factor_value, hashable
from ablate.errors import InputError, InvalidSettings
from ablate.formatting import setting
from ablate.plan.planner import Planner
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Epoch, Manifest, TrialRecord
from ablate.study.defaults import present_defaults
from ablate.study.reading import ALTERNATIVES, OPEN_SECTIONS, flatten
from ablate.study.study import Study

BESIDE_THE_IMAGES = ("root", "cache_bytes", "tests")  # keys of `data` that explain no change to what is trained on


def refuse(folder: RunFolder, changes: Iterable[str]) -> None:
    if lines := [f"  {change}" for change in changes]:
        lines.insert(0, f"{folder.path} holds trials that new ones could not be compared with:")
        raise InputError("\n".join([*lines, "Undo the change, or start afresh in another folder with --out."]))


def study_changes(snapshot: Snapshot, new: Manifest, planners: Sequence[Planner]) -> list[str]:
    old, records = snapshot.manifest, [record for record in snapshot.records if record.has_result]
    if old.kind != new.kind:
        return [f"it is {'a search' if old.kind == 'search' else 'an ablation'}, and this study is not"]
    changes = list(dict.fromkeys(c for each in planners for c in _dataset_changes(old, records, new, each.dataset)))
    # What a default comes to depends on the data, so the settings are compared on a data set that has trials.
    trained_on = {record.dataset for record in records}
    study = next((planner for planner in planners if planner.dataset in trained_on), planners[0]).study
    if old.kind == "search" and (was := old.study["search"]["seed"]) != (now := new.study["search"]["seed"]):
        changes.append(f"search.seed: was {was}, now {now}")
    if any(new.metric not in epoch.scores for record in records for epoch in _deciding_epochs(record, study)):
        changes.append(f"metric: was {old.metric}, and not all epochs that count were scored by {new.metric}")
    if old.metric != new.metric and (was := old.study["train"]["class_weights"]) != study.spec.train.class_weights:
        changes.append(
            f"metric: was {old.metric}; to score these trials by {new.metric}, set train.class_weights: {was}"
        )
    return changes + _setting_changes(old, records, study)


def _dataset_changes(old: Manifest, records: list[TrialRecord], new: Manifest, dataset: str | None) -> list[str]:
    """A data set that the run lacks is a new level, unless it has the levels of one that the run has."""
    now, trained_on = new.on(dataset), dict.fromkeys(record.dataset for record in records)
    varied = [key.removeprefix("data.") for key in (*old.factors, *new.factors) if key.startswith("data.")]
    cropped = any(record.train["crop"] == "resized" for record in records)
    for was in map(old.on, [dataset] if dataset in trained_on else trained_on):
        if all(was.study["data"][key] == now.study["data"][key] for key in varied):
            return data_changes(was, now.study["data"], now.data.fingerprint, cropped)
    return []


def _deciding_epochs(record: TrialRecord, study: Study) -> list[Epoch]:
    """Those whose scores are used. Only a search that pauses trials goes by their curves."""
    if study.spec.search and study.spec.search.pauses:
        return record.curve
    return record.curve[-1:] if record.status in ("complete", "stopped", "paused") else []


def data_changes(old: Manifest, section: dict[str, Any], fingerprint: str, cropped: bool = True) -> list[str]:
    """`crop_from` changes no image of the fingerprint, and counts only for trials that are `cropped`."""
    before = old.study["data"]
    keys = [key for key in section if key in before and before[key] != section[key] and key not in BESIDE_THE_IMAGES]
    if old.data.fingerprint == fingerprint and not (keys := [key for key in keys if cropped and key == "crop_from"]):
        return []
    named = [f"data.{key}: was {setting(before[key])}, now {setting(section[key])}" for key in keys]
    return named or [f"data: the images or labels in {section['factory'] or section['source']} have changed"]


def weights_changes(old: Manifest, planner: Planner) -> list[str]:
    changed = [name for name, now in planner.digests.items() if old.weights.get(name, now) != now]
    return [
        f"{'train.teacher' if name in planner.teachers else 'model.weights'}: {name} has changed" for name in changed
    ]


def _settings(study: Mapping[str, Any]) -> dict[str, Any]:
    return dict(flatten({part: study[part] for part in ("model", "train")}))


def _setting_changes(old: Manifest, records: list[TrialRecord], study: Study) -> list[str]:
    """A new value of a fixed key would set every trial aside at once, which is more likely a slip than meant."""
    before, after = _settings(old.study), _settings(study.filled_in())
    varied = {*old.factors, *study.factors, *(key for record in records for key in record.factors)}
    # What the file gives with its factors put back, so that a key which only follows one of them is no change.
    with suppress(InvalidSettings):
        model, train = study.configure({key: before[key] for key in sorted(varied) if before.get(key) is not None})
        followed = _settings({"model": model.model_dump(mode="json"), "train": train.model_dump(mode="json")})
        after |= {key: value for key, value in followed.items() if value == before.get(key)}
    varied |= {ALTERNATIVES[key] for key in varied & ALTERNATIVES.keys()}
    changes = []
    for key in {**before, **after}:
        was, now = before.get(key, present_defaults().get(key)), after.get(key)
        if key in varied or was == now or (key.startswith(OPEN_SECTIONS) and None in (was, now)):
            continue  # an option or an argument that comes or goes may leave the network as it was
        if all(factor_value(record, key) != hashable(now) for record in records):
            changes.append(f"{key}: was {setting(was)}, now {setting(now)}")
    return changes
