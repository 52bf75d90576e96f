"""Whether a study may add its trials to an existing run."""

from typing import Any

from ablate.analysis.formatting import setting
from ablate.errors import InputError
from ablate.registry import BLOCKS, SHIFTS
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Manifest, TrialRecord
from ablate.study.reading import ALTERNATIVES, flatten
from ablate.study.study import Study

# Filled in from other keys, so they follow a factor unless the file sets them.
DERIVED = ("model.heads", "model.embed_norm", "model.norm_eps")


def require_comparable(folder: RunFolder, old: Snapshot, new: Manifest, study: Study) -> None:
    if changes := _changes(old, new, study):
        lines = [f"{folder.path} holds trials that new ones could not be compared with:", *(f"  {c}" for c in changes)]
        raise InputError("\n".join([*lines, "Undo the change, or start afresh in another folder with --out."]))


def _has_result(record: TrialRecord) -> bool:
    return bool(record.curve) or record.status == "diverged"


def _uses_plugin(record: TrialRecord) -> bool:
    entries = [entry for stage in record.stages for entry in (BLOCKS.get(stage.block), SHIFTS.get(stage.shift))]
    return not all(entry and entry.built_in for entry in entries)


def outdated(old: Snapshot, new: Manifest) -> list[TrialRecord]:
    """Records with no result, whose settings or costs the user may have mended since. They are planned anew."""
    empty = [record for record in old.records if not _has_result(record)]
    if len(empty) == len(old.records):
        return empty
    return list(filter(_uses_plugin, empty)) if old.manifest.plugins != new.plugins else []


def _changes(snapshot: Snapshot, new: Manifest, study: Study) -> list[str]:
    old = snapshot.manifest
    if not any(map(_has_result, snapshot.records)):
        return []
    if old.kind != new.kind:
        return [f"it is {'a search' if old.kind == 'search' else 'an ablation'}, and this study is not"]
    changes = data_changes(old, new.study["data"], new.data.fingerprint)
    if old.data.streamed != new.data.streamed and any(r.train["crop"] == "resized" for r in snapshot.records):
        changes.append("data.cache_bytes: resized crops of streamed files differ from those of cached images")
    users = list(filter(_uses_plugin, snapshot.records))
    if not users or any(map(_has_result, users)):  # a plugin that never got through an epoch may be mended
        for name, digest in old.plugins.items():
            if digest not in new.plugins.values():
                changes.append(f"plugins: {name} {'has other code now' if name in new.plugins else 'is gone'}")
    changes += [
        f"model.weights: {name} has changed" for name, was in old.weights.items() if new.weights.get(name, was) != was
    ]
    if old.kind == "search" and (was := old.study["search"]["seed"]) != (now := new.study["search"]["seed"]):
        changes.append(f"search.seed: was {was}, now {now}")
    return changes + _setting_changes(old, new, study)


def data_changes(old: Manifest, section: dict[str, Any], fingerprint: str) -> list[str]:
    if old.data.fingerprint == fingerprint:
        return []
    before = old.study["data"]
    keys = [key for key in section if key in before and before[key] != section[key]]
    named = [f"data.{key}: was {setting(before[key])}, now {setting(section[key])}" for key in keys]
    return named or [f"data: the images or labels in {section['source']} have changed"]


def _setting_changes(old: Manifest, new: Manifest, study: Study) -> list[str]:
    """A setting may differ between trials only where a column of the table shows it."""
    before, after = (dict(flatten({part: m.study[part] for part in ("model", "train")})) for m in (old, new))
    factors = {factor.key: factor for factor in study.space.factors}
    shown = {*old.factors, *study.factors}
    shown |= {f"{key.partition('.')[0]}.{ALTERNATIVES.get(key.partition('.')[2])}" for key in shown}
    shown |= (
        set(DERIVED) - dict(flatten(study.document.content)).keys() if shown & {"model.depths", "model.pool"} else set()
    )
    new_in_recipe = {
        key for key in factors if key.startswith("train.") and key not in old.factors and study.spec.search
    }
    changes = []
    for key in {**before, **after}:
        was, now = before.get(key), after.get(key)
        if key not in shown and was != now:
            changes.append(f"{key}: was {setting(was)}, now {setting(now)}")
        elif key in new_in_recipe and factors[key].locate(was) is None:
            changes.append(f"{key}: was {setting(was)}, which the new space ({factors[key]}) leaves out")
    return changes
