"""An exported model at work, on images that are prepared by the code that prepared validation's."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ablate.data.images.decoding import FORMATS, decode
from ablate.data.images.preparation import Preparation, prepare
from ablate.data.sources.torch_datasets import as_image
from ablate.errors import InputError, cause_of
from ablate.models.export.config import NEEDS_TRANSFORM, Config, Preprocessing, read_config
from ablate.models.export.folder import load_network
from ablate.store.records import Signature
from ablate.training.batches.augment import normalised
from ablate.training.batches.batches import per_channel
from ablate.training.device import use_precision
from ablate.training.signature import difference, signature_of
from ablate.usercode.plugins import PROGRAM

Transform = Callable[[Image.Image], Any] | Literal["none"]


class Preprocess:
    def __init__(self, steps: Preprocessing, transform: Transform | None = None) -> None:
        self._preparation = Preparation(**steps.model_dump(include=set(Preparation.model_fields)))
        self._mean, self._std = (per_channel(values, torch.device("cpu")) for values in (steps.mean, steps.std))
        self._transform, self._needs_transform = transform, steps.needs_transform

    def __call__(self, image: str | Path | Image.Image) -> Tensor:
        """A path or a Pillow image to the float32 [C, H, W] that validation would have given, on the CPU."""
        if callable(self._transform):
            image = _transformed(image, self._transform)
        elif self._needs_transform and self._transform != "none":
            raise InputError(NEEDS_TRANSFORM.format("pass it to load_model as transform=", 'pass transform="none"'))
        return normalised(torch.tensor(prepare(image, self._preparation)), self._mean, self._std)


def _transformed(image: str | Path | Image.Image, transform: Callable[[Image.Image], Any]) -> Any:
    name = "the image" if isinstance(image, Image.Image) else image
    try:
        with nullcontext(image) if isinstance(image, Image.Image) else Image.open(image, formats=FORMATS) as opened:
            return decode(as_image(transform(opened)))
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"cannot transform {name}: {cause_of(error)}") from error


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


def logits_of(
    net: Any, files: Sequence[str], device: torch.device, config: Config
) -> Iterator[np.ndarray | InputError]:
    """Each file's logits, or why it cannot be read. Batch size and precision are validation's: both affect rounding."""
    recipe = config.origin.get("train", {})
    size, dtype = 2 * recipe.get("batch_size", 32), use_precision(device, recipe.get("precision", "fp32"))
    if device.type == "cuda":
        size = max(size, config.architecture().count().gpu_scoring_batch)
    net.to(device)

    def read(file: str) -> Tensor | InputError:
        try:
            return net.preprocess(file)
        except InputError as error:
            return error

    with ThreadPoolExecutor() as readers:
        for start in range(0, len(files), size):
            batch = list(readers.map(read, files[start : start + size]))
            images = [image for image in batch if isinstance(image, Tensor)]
            with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                logits = iter(net(torch.stack(images).to(device)).float().cpu().numpy() if images else ())
            yield from (next(logits) if isinstance(image, Tensor) else image for image in batch)
