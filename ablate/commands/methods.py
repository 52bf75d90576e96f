"""`ablate methods`: the appendix from which someone else can repeat a study."""

import re
from dataclasses import replace
from pathlib import Path

from ablate.commands.export import complete_trials
from ablate.commands.results import read_run
from ablate.report.privacy import without_paths
from ablate.report.tables.formats import table_markdown
from ablate.report.tables.latex import label_for, listing_latex, table_latex
from ablate.store.folder import RunFolder
from ablate.study.reading import read_document, to_yaml

OF_THE_MACHINE = ("resources", "logging")
REPEATING = "To repeat the study, give this file to ablate run. The tables say what its defaults came to."


def methods_text(path: Path, format: str) -> str:
    folder, snapshot = RunFolder(path), read_run(path)
    complete_trials(folder, snapshot)
    from ablate.report.methods import methods_tables

    file = {key: part for key, part in read_document(folder.study_file).content.items() if key not in OF_THE_MACHINE}
    manifest = snapshot.manifest
    if "plugins" in file:  # as they lie beside the study, and not in the run folder
        file["plugins"] = list(manifest.plugins)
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
