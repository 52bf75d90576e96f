"""From a study file to a `Study` and its run folder. It loads no torch, so a bad file is refused at once."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.errors import InputError, closest, suggest
from ablate.models.export.config import read_config
from ablate.models.families import file_problems, name_problems
from ablate.store.files import require_writable
from ablate.store.folder import LostManifest, RunFolder
from ablate.store.records import Manifest
from ablate.study.building import build_study
from ablate.study.defaults import BEFORE_IT_EXISTED, defaults_to_record
from ablate.study.problems import Problems
from ablate.study.reading import Document, StudyInput, read_document, value_at
from ablate.study.study import REFERENCE_KEYS, Study, absolute_path
from ablate.study.train import OPTIMIZERS
from ablate.usercode.plugins import Plugin, find_plugin
from ablate.usercode.references import find_references, is_reference

SETTABLE = "A confirmation can change only `resources`, `logging`, and where the data lies"
KEPT = ("name", "data", "resources", "logging")  # of a run's study; its models and recipes are in its records
CAME_WITH_DIGESTS = {
    f"data.{key}" for key in ("group_paths", "duplicates", "labels", "parquet_splits", "shards", "hub_splits")
}


def load_study(source: StudyInput, assignments: Sequence[str] = ()) -> Study:
    """A study on its own, with today's defaults."""
    return _build(_read(source, assignments), None)


def study_for_run(
    source: StudyInput, assignments: Sequence[str], out: str | Path | None, *, only_looking: bool = False
) -> tuple[Study, RunFolder]:
    """A study with the defaults that its run began with. The run is in `out`, or else in runs/<name>."""
    document = _read(source, assignments)
    name = re.sub(r"[^\w.-]+", "_", str(document.content.get("name", ""))).strip("._-")[:60] or "study"
    folder = RunFolder(Path("runs") / name if out is None else out)
    if not only_looking:
        require_writable(folder.path)
    try:
        owner = _other_owner(folder, document) if out is None and folder.is_run() else None
        defaults = folder.manifest().defaults if folder.is_run() and not owner else None
    except LostManifest:
        owner, defaults = None, _defaults_of_records(folder)
    study = _build(document, defaults)
    if owner and not only_looking:
        raise InputError(
            f"{folder.path} is the run of {owner}, and {document.path or 'this study'} is another study.\n"
            "Give it a `name` or an --out of its own. To go on with that run, name it with --out."
        )
    return study, folder


def _defaults_of_records(folder: RunFolder) -> dict[str, Any]:
    """Today's, less the settings that every trial did without."""
    records = list(filter(None, folder.records().values()))
    trials = [{"model": record.model, "train": record.train} for record in records]
    unused = {key for key, was in BEFORE_IT_EXISTED.items() if all(value_at(each, key) == was for each in trials)}
    if any(None in record.files.values() for record in records):
        unused |= CAME_WITH_DIGESTS
    return {key: value for key, value in defaults_to_record().items() if key not in unused}


def study_of_run(
    folder: RunFolder,
    assignments: Sequence[str] = (),
    sections: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    dataset: str | None = None,
) -> Study:
    """A run's data, resources, loggers and own copies of its plugins, with any other `sections`."""
    manifest = folder.manifest().on(dataset)
    content = {key: part for key, part in manifest.study.items() if key in KEPT}
    content |= {"metric": manifest.metric, "plugins": folder.plugin_sources(manifest), **(sections or {})}
    document, paths_from = _read(content, assignments), Path(manifest.study_folder)
    code_folders = [folder.plugins]
    if document.overridden & set(REFERENCE_KEYS):  # a path given with --set starts from the working directory
        code_folders.append(Path.cwd())
    return build_study(document, paths_from, code_folders, defaults, file_problems, manifest.factories)


def study_to_confirm(folder: RunFolder, assignments: Sequence[str], dataset: str | None = None) -> Study:
    if others := [text for text in assignments if not text.startswith(("data.", "resources.", "logging"))]:
        raise InputError(f"--set {others[0]}. {SETTABLE}.")
    return study_of_run(folder, assignments, dataset=dataset)


def own_plugins(folder: RunFolder, manifest: Manifest) -> list[Plugin]:
    """The run's copies of its plugins, and of the code that its settings refer to."""
    plugins = [find_plugin(source, folder.plugins) for source in folder.plugin_sources(manifest)]
    return plugins + find_references(manifest.factories, [folder.plugins], manifest.factories)


def is_own_copy(folder: RunFolder, document: Document) -> bool:
    return bool(document.path and document.path.resolve() == folder.study_file.resolve())


def _read(source: StudyInput, assignments: Sequence[str]) -> Document:
    document = read_document(source)
    document.apply(assignments)
    if document.path:
        document.content.setdefault("name", document.path.stem)
    return document


def _build(document: Document, defaults: Mapping[str, Any] | None) -> Study:
    here = document.path.parent if document.path else Path.cwd()
    if (run := RunFolder(here)).is_run() and is_own_copy(run, document):
        paths_from, factories = here, None
        with suppress(LostManifest):
            paths_from, factories = Path(run.manifest().study_folder), run.manifest().factories
        study = build_study(document, paths_from, [here, run.plugins], defaults, file_problems, factories)
    else:
        study = build_study(document, here, [here], defaults, file_problems)
    if problems := _teacher_problems(study) or name_problems(study) + _optimizer_problems(study):
        raise document.error(problems)
    return study


def _teacher_problems(study: Study) -> Problems:
    problems = []
    for key in ("train.teacher_weight", "train.teacher_temperature"):
        if key in study.factors and not study.sets("train.teacher"):
            places = [place for place, _ in study.values_of(key) if place != key]
            problems.append((next(iter(places), key), "it changes nothing without train.teacher"))
    for place, name in study.values_of("train.teacher"):
        try:
            read_config(absolute_path(study.folder, name))
        except InputError as error:
            problems.append((place, str(error)))
    return problems


def _optimizer_problems(study: Study) -> Problems:
    named = study.values_of("train.optimizer")
    for factor in study.space.factors:
        wanted = (name for condition in factor.when if condition.key == "train.optimizer" for name in condition.values)
        named += [(f"space.{factor.key}.when", name) for name in wanted]
    if not (others := [(place, name) for place, name in named if name not in OPTIMIZERS and not is_reference(name)]):
        return []
    from timm.optim import list_optimizers

    known = list(map(str, list_optimizers()))
    return [
        (place, f"unknown value {name!r}; {suggest(name, OPTIMIZERS if closest(name, OPTIMIZERS) else known)}")
        for place, name in others
        if name not in known
    ]


def _other_owner(folder: RunFolder, document: Document) -> Path | None:
    """The study file that the run belongs to, if that still exists and is not this one."""
    manifest = folder.manifest()
    if not manifest.study_file or not os.path.isfile(manifest.study_file) or is_own_copy(folder, document):  # noqa: PTH113
        return None
    places = [Path(manifest.study_file)]
    if manifest.location:  # a project that was copied whole has its own copy of the file
        places.append(folder.path.resolve() / os.path.relpath(manifest.study_file, manifest.location.path))
    return None if document.path and document.path.resolve() in map(Path.resolve, places) else places[0]
