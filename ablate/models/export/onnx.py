"""Writing a model as ONNX, and checking the file against PyTorch."""

import io
import logging
import re
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ablate.errors import InputError, RunFailed, users_line
from ablate.models.export.config import ONNX
from ablate.models.export.pooling import PlainPooling
from ablate.models.export.runtime import INPUT, METADATA_KEY, OUTPUT, load_onnxruntime, open_session
from ablate.models.family import Architecture, DataShape
from ablate.models.kernel_switch import kernels_allowed

TOLERANCE = 1e-3  # of the largest logit
JITTER = 0.02  # the most that is added to an untrained weight


class NotExportable(RunFailed):
    """The network itself is at fault."""


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter tells of its progress, and on a fault prints whole graphs, by every channel that there is."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _remove_notes(model: Any) -> None:
    """The exporter notes each node's stack trace, with the paths of the user's files and of their Python."""
    graphs = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None


def _fault(net: nn.Module, error: BaseException) -> str:
    """On one line. The exporter's message names no layer, but its frames hold the one that it was tracing, or else
    the node that it was translating.
    """
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    why = str(causes[-1]).strip().partition("\n")[0][:300] + users_line(causes[-1])
    if operation := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", why):
        why = f"the exporter has no translation of {operation[1]}"
    layers, blamed = dict(net.named_modules()), ""
    names = {id(layer): name for name, layer in layers.items()}
    for frame, _ in (entry for cause in causes for entry in traceback.walk_tb(cause.__traceback__)):
        blamed = names.get(id(frame.f_locals.get("self")), blamed)
        if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
            enclosing = [name for name, _ in node.meta.get("nn_module_stack", {}).values() if name in layers]
            blamed = enclosing[-1] if enclosing else blamed
    kind = type(layers[blamed]).__name__
    return f"{f'layer {blamed} ({kind})' if blamed else kind} cannot be written as ONNX: {why}"


def _export(net: nn.Module, images: Tensor, path: Path, description: str | None) -> None:
    with _silenced(), torch.no_grad():
        shapes: Any = ({0: torch.export.Dim("batch")},)
        with PlainPooling():
            program = torch.onnx.export(
                net, (images,), dynamic_shapes=shapes, input_names=[INPUT], output_names=[OUTPUT]
            )
        assert program
        _remove_notes(program.model)
        if description:
            program.model.metadata_props[METADATA_KEY] = description
        program.save(path)


@kernels_allowed(False)
def write_onnx(net: nn.Module, shape: DataShape, path: Path, description: str | None = None) -> float:
    """The batch is dynamic. Returns the largest difference from PyTorch's logits, at other batch sizes."""
    load_onnxruntime()  # before the exporter can
    images = torch.randn(5, shape.channels, *shape.image_size, generator=torch.Generator().manual_seed(0))
    try:
        _export(net, images[:2].clone(), path, description)
        session = open_session(path, threads=1)
        outputs = [torch.from_numpy(session.run(None, {INPUT: part.numpy()})[0]) for part in images.split([1, 4])]
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror or error}") from error
    except Exception as error:
        raise NotExportable(_fault(net, error)) from error
    with torch.no_grad():
        expected = net(images)
    difference = float((torch.cat(outputs) - expected).abs().max())
    if not difference <= TOLERANCE * max(float(expected.abs().max()), 1):
        raise NotExportable(f"onnxruntime's logits differ from PyTorch's by {difference:.2g}, so nothing was written")
    return difference


@contextmanager
def temporary_onnx(net: nn.Module, shape: DataShape, name: str) -> Iterator[Path]:
    """The file that an export would hold. `name` is the model's, for a message."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            write_onnx(net, shape, path := Path(scratch) / ONNX)
        except NotExportable as error:
            raise InputError(f"{name}: {error}") from error
        yield path


@contextmanager
def as_if_trained(architecture: Architecture) -> Iterator[nn.Module]:
    """The exporter drops a bias of zeros and merges equal weights, so a new network would run too fast."""
    with torch.random.fork_rng(devices=[]):
        net = architecture.build().eval()
    generator = torch.Generator().manual_seed(0)
    initial = {parameter: parameter.data for parameter in net.parameters() if parameter.is_floating_point()}
    for parameter, values in initial.items():
        parameter.data = values + torch.empty_like(values).uniform_(-JITTER, JITTER, generator=generator)
    try:
        yield net
    finally:
        for parameter, values in initial.items():  # a factory may hand out the same layers again
            parameter.data = values
