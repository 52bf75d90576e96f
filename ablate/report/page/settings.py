"""A trial as a study file of its own, to paste."""

import json
import re
from pathlib import PurePath
from typing import Any

from ablate.report.privacy import HIDDEN
from ablate.store.records import Manifest, TrialRecord
from ablate.study.defaults import present_defaults

PLAIN_WORD = re.compile(r"(?!(?:true|false|null|yes|no|on|off|y|n)\Z)[a-z_][a-z0-9_]*")


def _value(value: Any) -> str:
    # JSON is YAML, and writing it is a hundred times faster than a YAML library: this runs for every trial.
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str) and PLAIN_WORD.fullmatch(value):
        return value
    return str(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _line(key: str, value: Any) -> str:
    line = f"{_value(key)}: {_value(value)}"
    return f"{line}  # fill in its folder" if HIDDEN in line else line


def _data(manifest: Manifest) -> dict[str, Any]:
    """What departs from today's defaults, and always the shape of the images, which is part of the model."""
    defaults, (height, width) = present_defaults(), manifest.data.image_size
    section = manifest.study.get("data", {})
    departing = {key: value for key, value in section.items() if value != defaults.get(f"data.{key}")}
    if departing.get("root", "").endswith(f"/{PurePath(defaults['data.root']).name}"):  # recorded with its ~ filled in
        del departing["root"]
    size = height if height == width else [height, width]
    return departing | {"image_size": size, "channels": manifest.data.channels}


def where_to_save(manifest: Manifest) -> str:
    if not manifest.study_file:
        return "Save it in the folder that the run was started from, where its paths start."
    name = PurePath(manifest.study_file).name
    return f"Save it beside your own {name}, where its paths start, and not in the run's folder."


def settings_yaml(manifest: Manifest, record: TrialRecord) -> str:
    """Paths start from the folder of the study file that the run was started with."""
    lines = [_line("plugins", plugins)] if (plugins := manifest.study.get("plugins")) else []
    lines.append(_line("metric", manifest.metric))
    for name, section in (("data", _data(manifest)), ("model", record.model), ("train", record.train)):
        lines += [f"{name}:", *(f"  {_line(key, value)}" for key, value in section.items())]
    lines += ["search:", "  trials: 1", f"  seed: {record.seed}  # as in trial {record.trial}"]
    return "\n".join(lines) + "\n"
