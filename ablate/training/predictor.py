"""An exported model at work in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.export.config import Config, Preprocessing, read_config
from ablate.models.export.folder import load_network
from ablate.store.records import Signature
from ablate.training.device import use_precision
from ablate.training.preprocessing import Transform, model_input
from ablate.training.signature import difference, signature_of
from ablate.usercode.plugins import PROGRAM


@dataclass(frozen=True, eq=False)
class Preprocess:
    steps: Preprocessing
    transform: Transform | None = None

    def __call__(self, image: str | Path | Image.Image) -> Tensor:
        """A path or a Pillow image to the float32 [C, H, W] that validation would have given, on the CPU."""
        return torch.from_numpy(model_input(image, self.steps, self.transform))


def has_same_outputs(config: Config) -> bool:
    """Code that was imported already may have been edited since, or be another model's of the same name."""
    if not config.signature or not (config.plugins or config.factories):
        return True
    recorded = Signature(**config.signature)
    outputs = {part: sketch for part, sketch in recorded.sketches.items() if part == "outputs"}
    return not difference(recorded.model_copy(update={"sketches": outputs}), signature_of(config.architecture()))


def load_model(folder: str | Path, *, trust_code: bool = False, transform: Transform | None = None) -> nn.Module:
    """Load the model that `ablate export` or `ablate retrain` wrote, in eval mode.

    >>> net = load_model("exported/")
    >>> net.classes[net(net.preprocess("shoe.png")[None]).argmax()]

    Args:
        folder: The export's folder.
        trust_code: Run the factory's or plugins' code that the export holds. Without it, no code in the folder is run.
        transform: For a model that was trained on your own `Dataset`: a function from a Pillow image to what that would
            give for it, which `preprocess` calls first. `"none"` says that the images need no such step.

    Returns:
        The network, with its `classes`, `preprocess(image)`, and `preprocessing`, which says the same as plain values.

    Raises:
        InputError: The folder is no export or is damaged, or the model needs code that is neither imported nor
            trusted, or the imported code computes something else than the model was trained with.
    """
    config = read_config(folder)
    net: Any = load_network(config, Path(folder).expanduser(), trust_code)
    of_the_program = PROGRAM in config.factories.values()
    if (of_the_program or not trust_code) and not has_same_outputs(config):
        code = ", ".join([*config.plugins, *config.factories])
        advice = "" if of_the_program else " Pass trust_code=True to use the export's own copy."
        raise InputError(f"{code} in this process is not the code that the model was trained with.{advice}")
    if any(hasattr(net, name) for name in ("classes", "preprocessing", "preprocess")):
        net = nn.Sequential(net).eval()  # a user's network may need its own attribute of that name
    net.classes, net.preprocessing = config.classes, config.preprocessing.model_dump()
    net.preprocess = Preprocess(config.preprocessing, transform)
    return net


def forward_of(net: nn.Module, device: torch.device, config: Config) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """From images to logits, and a batch size. That and the precision are validation's: both affect rounding."""
    size, dtype = config.batch_size, use_precision(device, config.origin.get("train", {}).get("precision", "fp32"))
    if device.type == "cuda":
        size = max(size, config.architecture().count().gpu_scoring_batch)
    net.to(device)

    def forward(images: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return net(torch.from_numpy(images).to(device)).float().cpu().numpy()

    return forward, size
