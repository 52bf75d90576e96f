"""An export's config.json, and what using an export needs. It loads no torch, so a refusal is quick."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.errors import InputError
from ablate.models.families import architecture_of
from ablate.models.family import Architecture
from ablate.study.defaults import completed

FORMAT_VERSION = 2
WEIGHTS, CONFIG, ONNX = "model.safetensors", "config.json", "model.onnx"
OF_THE_PROGRAM = "was defined in a script or notebook, so the export lacks its code: define it, then call load_model."
NEEDS_TRANSFORM = (
    "this model was trained on what your Dataset gave, and the export cannot repeat a crop, a resize or an order of "
    "colours from there. Write a function from a Pillow image to what the Dataset would give for it, and {}. If the "
    "images need no such step, {}."
)


class Preprocessing(BaseModel):
    """Resize, scale to 0..1, then subtract `mean` and divide by `std`."""

    image_size: tuple[int, int]
    input_size: tuple[int, int] | None = None  # what the network then resizes to, by itself
    channels: int
    resize: str  # in words, what the next three say
    fit: str = "crop"
    eval_crop: float = 1.0
    pixel_range: tuple[float, float] | None = None  # black and white, in an image of more than 8 bits
    mean: list[float]
    std: list[float]
    needs_transform: bool = False  # the user's `Dataset` may have changed each image before all of this


class Versioned(BaseModel):
    format_version: int


class Config(Versioned):
    model: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    plugins: list[str] = []
    factories: dict[str, str] = {}  # the module, in the export's folder or installed, for `model.factory`
    signature: dict[str, Any] | None = None  # what the network computes, where it uses code that is not ours
    origin: dict[str, Any] = {}

    @property
    def batch_size(self) -> int:
        """Validation's, as it affects rounding."""
        return 2 * self.origin.get("train", {}).get("batch_size", 32)

    def architecture(self) -> Architecture:
        steps = self.preprocessing
        return architecture_of(completed("model", self.model), steps.image_size, steps.channels, len(self.classes))


def read_config(folder: str | Path) -> Config:
    path = Path(folder).expanduser() / CONFIG
    fault = f"{path.parent} is not an export: {CONFIG} is missing or damaged"
    try:
        return parse_config(path.read_bytes(), path, fault)
    except OSError as error:
        raise InputError(fault) from error


def parse_config(text: str | bytes, path: Path, fault: str) -> Config:
    """`path` is where it was read, and `fault` the message if it is damaged."""
    try:
        if (version := Versioned.model_validate_json(text).format_version) <= FORMAT_VERSION:
            return Config.model_validate_json(text)
    except ValueError as error:
        raise InputError(fault) from error
    raise InputError(f"{path} has format version {version}, and this ablate reads up to {FORMAT_VERSION}. Upgrade it.")
