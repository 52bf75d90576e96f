"""Writing a model as ONNX, and checking the file against PyTorch."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ablate.errors import RunFailed
from ablate.models.export.config import Preprocessing
from ablate.models.kernels import kernels_allowed

TOLERANCE = 1e-3  # of the largest logit


def _remove_notes(model: Any) -> None:
    """The exporter notes each node's stack trace, with the paths of the user's files and of their Python."""
    graphs = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None


@kernels_allowed(False)
def write_onnx(net: nn.Module, steps: Preprocessing, path: Path) -> float:
    """The batch is dynamic. Returns the largest difference from PyTorch's logits, at other batch sizes."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(5, steps.channels, *steps.image_size, generator=generator)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            shapes = ({0: torch.export.Dim("batch")},)
            names = {"input_names": ["images"], "output_names": ["logits"]}
            program = torch.onnx.export(net, (images[:2].clone(),), dynamic_shapes=shapes, **names)  # type: ignore[arg-type]
            assert program
            _remove_notes(program.model)
            program.save(path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = [torch.from_numpy(session.run(None, {"images": part.numpy()})[0]) for part in images.split([1, 4])]
    except Exception as error:
        raise RunFailed(f"this model cannot be written as ONNX: {str(error)[:1000]}") from error
    with torch.no_grad():
        expected = net(images)
    difference = float((torch.cat(outputs) - expected).abs().max())
    if not difference <= TOLERANCE * max(float(expected.abs().max()), 1):
        raise RunFailed(f"onnxruntime's logits differ from PyTorch's by {difference:.2g}, so nothing was written")
    return difference
