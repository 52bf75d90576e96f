"""A run without this machine's paths, for what leaves it: a report, a figure or a table for a paper."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import PurePath
from typing import Any

from ablate.formatting import distinct_tail
from ablate.store.folder import Snapshot
from ablate.store.records import DataPart, Manifest, Stored, TrialRecord

HIDDEN = "…/"  # stands for the folders that are left out
ROOT = r"(?:~?/|[A-Za-z]:[\\/]|(?:s3|gs|file)://)"
IS_PATH = re.compile(rf"{ROOT}.*\w/?|(?:\.\./)+.+")
FOLDERS = re.compile(rf"""(?<=['"]){ROOT}[^'"\n]+[/\\]|(?<![\w/.…:)\]<>]){ROOT}(?:[^\s/\\'",]+[/\\])+""")
MANIFEST_FIELDS = ("study", "plugins", "helpers", "weights")
TEXT_FIELDS = (
    "name",
    "against",
    "variant",
    "condition",
    "pending",
    "reason",
    "arm",
    "factors",
    "model",
    "train",
    "traits",
    "source",
    "settings",
)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)


def _short_forms(paths: set[str], study_folder: str) -> dict[str, str]:
    """From the study's folder where they lie in it, or else as many last parts as tell them apart."""
    forms = {}
    for path in paths:
        if PurePath(study_folder).parent.name and PurePath(path).is_relative_to(study_folder):
            forms[path] = PurePath(path).relative_to(study_folder).as_posix()
        else:
            forms[path] = HIDDEN + distinct_tail(path, paths)
    return forms


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {rewrite(key): _rewritten(part, rewrite) for key, part in value.items()}
    if isinstance(value, list):
        return [_rewritten(part, rewrite) for part in value]
    return rewrite(value) if isinstance(value, str) else value


def without_paths(snapshot: Snapshot) -> Snapshot:
    manifest = snapshot.manifest
    settings: list[Any] = [manifest.study, *(part.settings for part in manifest.datasets.values())]
    holders: list[Manifest | DataPart] = [manifest, *manifest.datasets.values()]
    for part in holders:
        settings += [part.data.source, *(split.source for split in part.test_splits.values())]
    settings += [[arm.condition, arm.factors] for arm in manifest.arms]
    settings += [[record.model, record.train] for record in snapshot.records]
    forms = _short_forms(set(filter(IS_PATH.fullmatch, set(_strings(settings)))), manifest.study_folder)

    @cache
    def rewrite(text: str) -> str:
        """Known paths first, as they may have spaces. An error's message can name any other."""
        for path in sorted(forms, key=len, reverse=True):
            text = text.replace(path, forms[path])
        return FOLDERS.sub(HIDDEN, text)

    def cleaned(stored: Stored, fields: tuple[str, ...] = TEXT_FIELDS) -> Any:
        values = {name: value for name, value in vars(stored).items() if name in fields}
        return stored.model_copy(update=_rewritten(values, rewrite))

    def cleaned_record(record: TrialRecord) -> TrialRecord:
        """Its name is made from its arm or its model, with a path's slashes changed, so `rewrite` would miss that."""
        clean: TrialRecord = cleaned(record)
        if (clean.arm, clean.model) == (record.arm, record.model):
            return clean
        return clean.model_copy(update={"name": f"Trial {record.trial}"})

    def sources(part: Manifest | DataPart) -> dict[str, Any]:
        return {"data": cleaned(part.data), "test_splits": {n: cleaned(split) for n, split in part.test_splits.items()}}

    parts = sources(manifest) | {"arms": list(map(cleaned, manifest.arms))}
    parts["datasets"] = {n: cleaned(part).model_copy(update=sources(part)) for n, part in manifest.datasets.items()}
    parts["moved"] = {trial: _rewritten(factors, rewrite) for trial, factors in manifest.moved.items()}
    manifest = cleaned(manifest, MANIFEST_FIELDS).model_copy(update=parts)
    return replace(snapshot, manifest=manifest, records=list(map(cleaned_record, snapshot.records)))
