"""A model as a folder: its weights, and all that it takes to feed it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from torch import nn

from ablate.errors import InputError
from ablate.models.api import load_weights
from ablate.models.families import architecture_of
from ablate.study.defaults import completed

FORMAT_VERSION = 2
WEIGHTS, CONFIG, ONNX = "model.safetensors", "config.json", "model.onnx"


class Preprocessing(BaseModel):
    """Resize, scale to 0..1, then subtract `mean` and divide by `std`."""

    image_size: tuple[int, int]
    channels: int
    resize: str  # in words, what the next three say
    fit: str = "crop"
    eval_crop: float = 1.0
    pixel_range: tuple[float, float] | None = None  # black and white, in an image of more than 8 bits
    mean: list[float]
    std: list[float]


class Versioned(BaseModel):
    format_version: int


class Config(Versioned):
    model: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    plugins: list[str] = []
    origin: dict[str, Any] = {}


def rebuild(config: Config, weights: Path) -> nn.Module:
    size, channels = config.preprocessing.image_size, config.preprocessing.channels
    try:
        net = architecture_of(completed("model", config.model), size, channels, len(config.classes)).build()
    except InputError as error:
        if not config.plugins:
            raise
        raise InputError(f"{error}\nThis model uses {', '.join(config.plugins)}: import that first.") from error
    load_weights(net, weights)
    return net.eval()


def load_model(folder: str | Path) -> nn.Module:
    """What `ablate export` wrote, in eval mode, with `.classes` and `.preprocessing`. No code in it is run.

    >>> net = load_model("exported/")
    >>> net.classes[net(images).argmax()]
    """
    path = Path(folder).expanduser() / CONFIG
    try:
        text = path.read_bytes()
        version = Versioned.model_validate_json(text).format_version
        config = Config.model_validate_json(text) if version <= FORMAT_VERSION else None
    except (OSError, ValueError) as error:
        raise InputError(f"{path.parent} is not an export: {CONFIG} is missing or damaged") from error
    if config is None:
        raise InputError(
            f"{path} has format version {version}, and this ablate reads up to {FORMAT_VERSION}. Upgrade it."
        )
    net: Any = rebuild(config, path.with_name(WEIGHTS))
    net.classes, net.preprocessing = config.classes, config.preprocessing.model_dump()
    return net
