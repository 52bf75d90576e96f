"""Whether the code behind a run's trials is still what they were trained with.

A signature can show that two networks differ, but never that they are the same. So an edit needs the user's word.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.models.family import Architecture
from ablate.plan.loading import own_plugins
from ablate.plan.planner import Planner
from ablate.plan.resuming import refuse
from ablate.registry import REFERENCES
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Manifest, Signature, TrialRecord, VouchedEdit
from ablate.study.study import references_in
from ablate.training.signature import difference, signature_of
from ablate.usercode.fingerprint import Fingerprint, changed_names, fingerprint, training_fingerprint
from ablate.usercode.owners import is_users_module
from ablate.usercode.plugins import code_digest, find_plugin, load_plugins, loaded_sources
from ablate.usercode.references import GIVEN, default_arguments


def network_change(
    record: TrialRecord, architecture: Architecture, sign: Callable[[Architecture], Signature] = signature_of
) -> str | None:
    """How the network that a trial's settings build today differs from the one that was trained, if it does."""
    if not architecture.uses_outside_code:
        return None
    try:
        counts = architecture.count()
        part = record.signature and difference(record.signature, sign(architecture))
    except Exception as error:
        return f"it fails with {type(error).__name__}: {error}"
    for what, was, now in (("parameters", record.params, counts.params), ("FLOPs", record.flops, counts.flops)):
        if was != now:
            return f"it had {was:,} {what}, and has {now:,}"
    return f"its {part} differ" if part else None


def _named(record: TrialRecord) -> str:
    return f"the arm {record.arm}" if record.arm else f"trial {record.name}"


def network_changes(planner: Planner, records: Iterable[TrialRecord]) -> list[str]:
    changes: dict[str, str] = {}
    sign = cache(signature_of)
    for record in records:
        name = _named(record)
        architecture = planner.architecture_of(record) if record.has_result and name not in changes else None
        if architecture and (change := network_change(record, architecture, sign)):
            changes[name] = f"the code behind {name} has changed: {change}"
    return list(changes.values())


def with_signatures(folder: RunFolder, snapshot: Snapshot, planner: Planner) -> list[TrialRecord]:
    """The records, where those that lack their signature get it from the run's own copies of the plugins."""
    manifest = snapshot.manifest

    def lacks(record: TrialRecord) -> bool:
        architecture = planner.architecture_of(record) if record.has_result and not record.signature else None
        return bool(architecture and architecture.uses_outside_code)

    if not (unsigned := list(filter(lacks, snapshot.records))):
        return snapshot.records
    present, then = {plugin.name: plugin for plugin in planner.study.plugins}, []
    for name, digest in manifest.plugins.items():
        if (copy := folder.plugins / name).is_file():  # with today's helpers, as format 1 kept no copy of those
            was = replace(present[name], code=copy.read_bytes()) if name in present else find_plugin(name, copy.parent)
            then.append(was)
        elif name in present:
            if code_digest(present[name].code) != digest:
                refuse(folder, [f"plugins: {name} has other code now"])
            then.append(present[name])
    signed, sign = {}, cache(signature_of)
    try:
        load_plugins([*then, *(plugin for plugin in planner.study.plugins if plugin.reference)])
        for record in filter(lacks, unsigned):
            candidate = planner.recorded(record)
            known = {
                "signature": sign(candidate.architecture),
                "code": code_of(planner, record),
                "model": candidate.architecture.settings(candidate.model),
            }
            signed[record.trial] = record.model_copy(update=known)
    finally:
        load_plugins(planner.study.plugins)
    return [signed.get(record.trial, record) for record in snapshot.records]


@lru_cache(maxsize=256)
def _fingerprint(entry_points: tuple[Callable[..., Any], ...], given: tuple[str, ...], revision: int) -> Fingerprint:
    """`revision` is only part of the cache's key."""
    return fingerprint(entry_points, loaded_sources(), given)


@lru_cache(maxsize=256)
def _training_fingerprint(reference: str, revision: int) -> Fingerprint:
    entry = REFERENCES[reference]
    module, name = entry.origin or ("", "")
    scope = getattr(sys.modules.get(module), "__dict__", {}) if is_users_module(module) else {}
    return training_fingerprint(entry.factory, scope, name.partition(".")[0], loaded_sources())


def code_of(planner: Planner, record: TrialRecord) -> Fingerprint | None:
    """Of the code that is loaded now."""
    return code_behind(planner.architecture_of(record), record)


def code_behind(architecture: Architecture | None, record: TrialRecord) -> Fingerprint | None:
    """The model's, and what the recipe refers to. Even a built-in model has some, as a plugin may replace its calls."""
    if not architecture:
        return None
    factory = record.model.get("factory")  # whose defaults are in the record, so that another one is another model
    given = (*GIVEN, *default_arguments(factory)) if factory else ()
    code = _fingerprint(architecture.entry_points, given, REFERENCES.revision)
    for key, reference in references_in({}, record.train).items():
        if reference in REFERENCES:  # or else the study no longer holds this trial
            own = _training_fingerprint(reference, REFERENCES.revision)
            code = code | {f"{name} (in {key})": digest for name, digest in own.items()}
    return code


def with_fingerprints(
    folder: RunFolder, manifest: Manifest, records: list[TrialRecord], planner: Planner
) -> list[TrialRecord]:
    """The records, where those that lack their `code` get it from the run's copies before an edit replaces these."""
    lacking = [record for record in records if record.has_result and record.signature and record.code is None]
    files = {folder.plugins / name: code for plugin in planner.study.plugins for name, code in plugin.files.items()}
    kept = {*manifest.helpers, *(name for name in manifest.plugins if (folder.plugins / name).is_file())}
    if not lacking or all(
        not (copy := folder.plugins / name).is_file() or copy.read_bytes() == files.get(copy) for name in kept
    ):
        return records
    try:
        load_plugins(own_plugins(folder, manifest))
        known = {record.trial: record.model_copy(update={"code": code_of(planner, record)}) for record in lacking}
    finally:
        load_plugins(planner.study.plugins)
    return [known.get(record.trial, record) for record in records]


def _edited_names(was: Fingerprint, now: Fingerprint, vouched: list[VouchedEdit]) -> list[str]:
    """Since the nearest of the versions that the user has declared equal to `was`."""
    equal = [was]
    for code in equal:  # it grows
        for edit in vouched:
            if code in (edit.was, edit.now):
                equal += [other for other in (edit.was, edit.now) if other not in equal]
    return min((changed_names(code, now) for code in reversed(equal)), key=len)


def accept_edits(
    folder: RunFolder, manifest: Manifest, planner: Planner, records: Iterable[TrialRecord], same_model: bool
) -> Manifest:
    return accepted(
        folder, manifest, [(r, code_of(planner, r)) for r in records if r.has_result and r.code], same_model
    )


def accepted(
    folder: RunFolder, manifest: Manifest, trials: list[tuple[TrialRecord, Fingerprint | None]], same_model: bool
) -> Manifest:
    """The manifest with the edits that the user now vouches for. Raises if there are edits, and no such word."""
    edits, lines = [], []
    for record, now in trials:
        if not record.code or not now or (edit := VouchedEdit(was=record.code, now=now)) in edits:
            continue
        if names := _edited_names(edit.was, edit.now, manifest.vouched):
            edits.append(edit)
            lines.append(f"  the code behind {_named(record)} has changed: {listed(names, 8)}")
    lines = list(dict.fromkeys(lines))
    if edits and not same_model:
        advice = (
            "Undo the edit, or start afresh in another folder with --out. If the model trains and predicts exactly as "
            "before, say so once with --same-model (in Python, same_model=True)."
        )
        raise InputError("\n".join([f"{folder.path} holds trials that were trained with other code:", *lines, advice]))
    if edits:
        notify("\n".join(["Taken for the same model, on your word:", *lines]))
    return manifest.model_copy(update={"vouched": [*manifest.vouched, *edits]})
