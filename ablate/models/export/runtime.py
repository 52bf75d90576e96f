"""Opening an ONNX file in onnxruntime, without torch."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from ablate.errors import InputError
from ablate.models.export.config import CONFIG, Config, parse_config, read_config

INPUT, OUTPUT = "images", "logits"
METADATA_KEY = "ablate.config"  # under which the file holds its export's config.json


def require_onnx(asker: str = "--onnx", packages: tuple[str, ...] = ("onnx", "onnxscript", "onnxruntime")) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(f"{asker} needs the `onnx` extra: pip install {' '.join(missing)}")


def load_onnxruntime() -> Any:
    """Its official builds report their use to Microsoft, from the import on, unless this variable is set by then."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for the builds that do not read the variable
    return onnxruntime


def open_session(path: Path, threads: int = 0) -> Any:
    """On the CPU, with onnxruntime's default options. With no `threads`, it chooses."""
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # a fault is raised as well, and should be shown once
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_model(path: Path) -> tuple[Any, Config]:
    """A session, and how to feed it. The first releases' files have that only in the config.json beside them."""
    require_onnx(f"running {path.name}", ("onnxruntime",))
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        session = open_session(path)
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise InputError(f"onnxruntime cannot open {path}: {' '.join(str(error).split())[:300]}") from error
    if text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY):
        config = parse_config(text, path, f"{path} is damaged: its classes and preprocessing cannot be read")
    elif (path.parent / CONFIG).exists():
        config = read_config(path.parent)
    else:
        raise InputError(f"{path} does not hold its classes and preprocessing; put its export's {CONFIG} beside it")
    steps = config.preprocessing
    shapes = [(port.name, port.shape[1:]) for port in (*session.get_inputs(), *session.get_outputs())]
    if shapes != [(INPUT, [steps.channels, *steps.image_size]), (OUTPUT, [len(config.classes)])]:
        raise InputError(f"{path} is not the model that its {CONFIG} describes")
    return session, config
