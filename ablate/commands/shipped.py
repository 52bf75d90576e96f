"""`ablate list` and `ablate init`."""

from pathlib import Path

from ablate.console import notify, show
from ablate.errors import InputError, suggest
from ablate.registry import ACTS, BLOCKS, DOWNSAMPLES, METRICS, MLPS, NORMS, SHIFTS, STEMS, normalise
from ablate.study.data import NAMED_SOURCES, OWN_SOURCES
from ablate.study.presets import PRESETS
from ablate.study.reading import read_document
from ablate.study.sections import SAMPLERS

PACKAGE = Path(__file__).parents[1]


def shipped_studies() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    folder = PACKAGE / "search_spaces" if (PACKAGE / "search_spaces").is_dir() else PACKAGE.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def show_list() -> None:
    presets = {
        name: f"{p['block']}, width {p['embed_dim']}, depths {list(p['depths'])}, window {p['window_size']}, "
        f"{p['first_heads']} heads in the first stage"
        for name, p in PRESETS.items()
    }
    parts = {
        "Blocks": BLOCKS,
        "Shifts": SHIFTS,
        "Norms": NORMS,
        "MLPs": MLPS,
        "Stems": STEMS,
        "Downsampling": DOWNSAMPLES,
    }
    groups = {
        "Models": {"timm: NAME": "Any of timm.list_models().", "factory: FILE.py:NAME": "A class of your own."},
        **{heading: {name: entry.summary for name, entry in kind.items()} for heading, kind in parts.items()},
        "Activations": {", ".join(ACTS): ""},
        "Presets": presets,
        "Metrics": {name: entry.summary for name, entry in METRICS.items()},
        "Samplers": SAMPLERS,
        "Data sources": NAMED_SOURCES | OWN_SOURCES,
        "Studies, for `ablate init NAME`": {
            name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in shipped_studies().items()
        },
    }
    for heading, entries in groups.items():
        show("\n".join([heading, *(f"  {name:<22}{summary}" for name, summary in entries.items()), ""]))


def copy_study(name: str) -> None:
    studies, name = shipped_studies(), normalise(name).removesuffix(".yaml")
    if name not in studies:
        raise InputError(f"no study named {name!r} ships with ablate; {suggest(name, studies)}")
    study = studies[name]
    files = [study, *(study.parent / plugin for plugin in read_document(study).content.get("plugins", ()))]
    if taken := [file.name for file in files if Path(file.name).exists()]:
        raise InputError(f"{taken[0]} exists already, and is left alone")
    try:
        for file in files:
            Path(file.name).write_text(file.read_text("utf-8").replace("search_spaces/", ""), "utf-8")
            show(file.name)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error
    notify(f"Run it with: ablate run {study.name}")
