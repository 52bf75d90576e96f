"""Whether the code behind a run's trials is still what they were trained with."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from ablate.models.family import Architecture
from ablate.plan.planner import Planner
from ablate.plan.resuming import refuse
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Signature, TrialRecord
from ablate.study.plugins import code_digest, find_plugin, load_plugins
from ablate.training.signature import difference, signature_of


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


def network_changes(planner: Planner, records: Iterable[TrialRecord]) -> list[str]:
    changes: dict[str, str] = {}
    sign = cache(signature_of)
    for record in records:
        name = f"the arm {record.arm}" if record.arm else f"trial {record.name}"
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
            then.append(
                replace(present[name], code=copy.read_bytes()) if name in present else find_plugin(name, copy.parent)
            )
        elif name in present:
            refuse(folder, [f"plugins: {name} has other code now"] * (code_digest(present[name].code) != digest))
            then.append(present[name])
    signed, sign = {}, cache(signature_of)
    try:
        load_plugins([*then, *(plugin for plugin in planner.study.plugins if plugin.factory)])
        for record in filter(lacks, unsigned):
            candidate = planner.recorded(record)
            known = {
                "signature": sign(candidate.architecture),
                "model": candidate.architecture.settings(candidate.model),
            }
            signed[record.trial] = record.model_copy(update=known)
    finally:
        load_plugins(planner.study.plugins)
    return [signed.get(record.trial, record) for record in snapshot.records]
