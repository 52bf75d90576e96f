"""`ablate methods`: the appendix from which someone else can repeat a study."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.commands.export import complete_trials
from ablate.commands.results import read_run
from ablate.report.privacy import without_paths
from ablate.report.tables.formats import table_markdown
from ablate.report.tables.latex import label_for, listing_latex, table_latex
from ablate.store.folder import RunFolder
from ablate.store.records import Manifest
from ablate.study.defaults import present_defaults, with_run_defaults
from ablate.study.reading import read_document, to_yaml, value_at, with_value

OF_THE_MACHINE = ("resources", "logging")
REPEATING = "To repeat the study, give this file to ablate run. The tables say what its defaults came to."


def _study_file(folder: RunFolder, manifest: Manifest) -> dict[str, Any]:
    """As it was last launched, with those of the run's defaults that a new run would not get."""
    given = manifest.study_as_given or read_document(folder.study_file).content
    file = {key: part for key, part in given.items() if key not in OF_THE_MACHINE}
    if manifest.plugins:  # as they lie beside the study, and not in the run folder
        file["plugins"] = list(manifest.plugins)
    file["data"] = {key: value for key, value in file.get("data", {}).items() if key != "root"}
    then, now = (with_run_defaults(file, defaults) for defaults in (manifest.defaults, None))
    for key, present in present_defaults().items():
        was = value_at(then, key)
        if was not in (None, value_at(now, key)) and (was != present or value_at(now, key) is not None):
            file = with_value(file, key, was)
    return file


def methods_text(path: Path, format: str) -> str:
    folder, snapshot = RunFolder(path), read_run(path)
    complete_trials(folder, snapshot)
    from ablate.report.methods import methods_tables

    manifest, file = snapshot.manifest, _study_file(folder, snapshot.manifest)
    # Among the settings, so that its paths are hidden as theirs are.
    manifest = manifest.model_copy(update={"study": manifest.study | {"file": file}})
    snapshot = without_paths(replace(snapshot, manifest=manifest))
    tables, listing = methods_tables(snapshot), to_yaml(snapshot.manifest.study["file"])
    if format == "latex":
        label = label_for(manifest.name)
        parts = [table_latex(table, f"{label}:methods{number}") for number, table in enumerate(tables, 1)]
        return "\n".join([*parts, REPEATING, "", listing_latex(listing)])
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", listing))])
    return "\n".join([*map(table_markdown, tables), REPEATING, "", f"{fence}yaml\n{listing}{fence}\n"])
