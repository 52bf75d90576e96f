"""`ablate predict`: an exported model's answer for each image."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ablate.commands.latency import chosen_device, require_cpu
from ablate.console import notify, show
from ablate.data.images.decoding import is_image
from ablate.data.names import tidy
from ablate.data.sources.listing import files_under
from ablate.errors import InputError, RunFailed, blamed_on
from ablate.formatting import counted, listed, percent, to_csv
from ablate.models.export.config import NEEDS_TRANSFORM, OF_THE_PROGRAM, ONNX, Config, read_config
from ablate.models.export.runtime import INPUT, open_model
from ablate.store.files import require_writable, write_atomically
from ablate.training.preprocessing import logits_of
from ablate.usercode.local import LocalCode
from ablate.usercode.plugins import PROGRAM
from ablate.usercode.references import is_reference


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


def _transform_named(reference: str | None) -> Any:
    """Its file is looked for from the working directory."""
    if reference is None or reference == "none":
        return reference
    if not is_reference(reference):
        raise InputError(f"--transform {reference}: expected file.py:name, package.module:name or none")
    code = LocalCode(reference, Path.cwd())
    with blamed_on("--transform"), code.entered():
        return code.load()


def needs_its_code(config: Config) -> bool:
    """An export may list plugins that its model does without, as a timm model does."""
    if config.plugins and not config.factories:
        with suppress(InputError):
            config.architecture()
            return False
    return bool(config.plugins or config.factories)


def untrusted(config: Config) -> InputError:
    code = listed([*config.plugins, *config.factories])
    return InputError(f"this model needs {code}, and no code is run unasked. If you trust it, add --trust-code.")


def _show_scores(truth: np.ndarray, logits: np.ndarray, config: Config) -> None:
    from ablate.analysis.metrics import FACTS, all_scores, predictions_from

    has_every_class = len(set(truth)) == len(config.classes)
    metric = config.origin.get("metric", "accuracy") if has_every_class else "accuracy"
    scores = all_scores(truth, predictions_from(truth, logits, with_auc=metric == "auc"))
    words = ", ".join(f"{FACTS[name].noun} {percent(scores[name], 2)}" for name in dict.fromkeys([metric, "accuracy"]))
    notify(f"By the names of their folders, on {counted(len(truth), 'image')}: {words}.")


def _torch_forward(
    folder: Path, config: Config, device: str | None, trust_code: bool
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    on = chosen_device(device)
    from ablate.training.predictor import forward_of, load_model

    try:
        return forward_of(load_model(folder, trust_code=trust_code), on, config)
    except InputError as error:
        if config.plugins and not trust_code:
            raise untrusted(config) from error
        raise


def require_code(config: Config, trust_code: bool) -> None:
    if PROGRAM in config.factories.values():
        raise InputError(f"this model's class {OF_THE_PROGRAM} Its {ONNX}, from --onnx, needs no code.")
    if not trust_code and needs_its_code(config):
        raise untrusted(config)


def predict(
    model: Path,
    paths: Sequence[Path],
    out: Path,
    device: str | None,
    trust_code: bool,
    transform: str | None = None,
    all_classes: bool = False,
) -> None:
    """`model` is an export's folder, or an ONNX file."""
    require_writable(out := out.expanduser())
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out {out}: expected a file that ends in .csv")
    session, model = None, model.expanduser()
    if model.suffix.lower() == ".onnx" and not model.is_dir():
        require_cpu(device)
        session, config = open_model(model)
    else:
        config = read_config(model)
    files = _image_files(paths)
    if config.preprocessing.needs_transform and not transform:
        raise InputError(NEEDS_TRANSFORM.format("add --transform file.py:name", "add --transform none"))
    if not session:
        require_code(config, trust_code)
    steps = _transform_named(transform)
    from scipy.special import softmax  # only now, so that bad input is refused at once

    if session:
        forward, size = lambda images: session.run(None, {INPUT: images})[0], config.batch_size
    else:
        forward, size = _torch_forward(model, config, device, trust_code)
    each_class = [f"probability_{name}" for name in config.classes] if all_classes else []
    rows: list[list[str | float | None]] = []
    labels, faults, read = _labels(files, config.classes), [], {}
    for at, logits in enumerate(logits_of(files, config.preprocessing, steps, forward, size)):
        if isinstance(logits, InputError):
            faults.append(str(logits))
            rows.append([files[at], None, None, *(None for _ in each_class)])
        else:
            best, shares = logits.argmax(), softmax(logits.astype(float)).round(6).tolist()
            rows.append([files[at], config.classes[best], shares[best], *(shares if all_classes else ())])
            if labels:
                read[at] = logits
    write_atomically(out, to_csv(["path", "label", "probability", *each_class], rows).encode(errors="surrogateescape"))
    if labels and read:
        _show_scores(np.array(labels)[list(read)], np.array(list(read.values())), config)
    show(str(out))
    if faults:
        raise RunFailed(f"{len(faults):,} of the rows have no label: {listed(faults, 5)}")
