"""`ablate predict`: an exported model's answer for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from ablate.analysis.metrics import FACTS, all_scores, predictions_from
from ablate.commands.latency import chosen_device
from ablate.console import notify, show
from ablate.data.images.decoding import is_image
from ablate.data.sources.factory import transform_named
from ablate.data.sources.listing import files_under
from ablate.data.sources.source import tidy
from ablate.errors import InputError, RunFailed
from ablate.formatting import counted, listed, percent, to_csv
from ablate.models.export.folder import OF_THE_PROGRAM, read_config
from ablate.store.files import require_writable, write_atomically
from ablate.training.predictor import NEEDS_TRANSFORM, load_model, logits_of
from ablate.usercode.plugins import PROGRAM


def _image_files(paths: Sequence[Path]) -> list[str]:
    """Those in a folder are found as training finds them."""
    files = []
    for path in map(Path.expanduser, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not (found := list(filter(is_image, files_under(path))) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} holds no image")
        files += found
    return files


def _labels(files: list[str], classes: list[str]) -> list[int] | None:
    """By the nearest folder above each file that is named after a class, if every file has one."""
    numbers = {name: number for number, name in enumerate(classes)}
    found = [[numbers[name] for name in map(tidy, Path(file).parent.parts) if name in numbers] for file in files]
    return [each[-1] for each in found] if all(found) else None


def predict(
    model: Path, paths: Sequence[Path], out: Path, device: str | None, trust_code: bool, transform: str | None = None
) -> None:
    require_writable(out := out.expanduser())
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out {out}: expected a file that ends in .csv")
    config, files, on = read_config(model), _image_files(paths), chosen_device(device)
    labels = _labels(files, config.classes)
    if config.preprocessing.needs_transform and not transform:
        raise InputError(NEEDS_TRANSFORM.format("add --transform file.py:name", "add --transform none"))
    steps: Any = transform if transform in (None, "none") else transform_named(str(transform))
    try:
        net = load_model(model, trust_code=trust_code, transform=steps)
    except InputError as error:
        if PROGRAM in config.factories.values():
            raise InputError(f"this model's class {OF_THE_PROGRAM}") from error
        if trust_code or not (config.plugins or config.factories):
            raise
        code = listed([*config.plugins, *config.factories])
        raise InputError(
            f"this model needs {code}, and no code is run unasked. If you trust it, add --trust-code."
        ) from error
    rows: list[list[str | float | None]] = []
    faults, labelled = [], []
    for at, result in enumerate(logits_of(net, files, on, config)):
        if isinstance(result, InputError):
            faults.append(str(result))
            rows.append([files[at], None, None])
        else:
            probability = round(float(softmax(result.astype(float)).max()), 6)
            rows.append([files[at], config.classes[result.argmax()], probability])
            if labels:
                labelled.append((labels[at], result))
    write_atomically(out, to_csv(["path", "label", "probability"], rows).encode(errors="surrogateescape"))
    if labelled:
        truth, logits = map(np.array, zip(*labelled, strict=True))
        scores = all_scores(truth, predictions_from(truth, logits))
        has_every_class = len(set(truth)) == len(config.classes)
        metric = config.origin.get("metric", "accuracy") if has_every_class else "accuracy"
        metrics = dict.fromkeys([metric, "accuracy"])
        words = ", ".join(f"{FACTS[name].noun} {percent(scores[name], 2)}" for name in metrics)
        notify(f"By the names of their folders, on {counted(len(truth), 'image')}: {words}.")
    show(str(out))
    if faults:
        raise RunFailed(f"{len(faults):,} of the rows have no label: {listed(faults, 5)}")
