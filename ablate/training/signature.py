"""What a network computes, judged by running it: so a comment changes nothing, and an edit to any helper does.

Results differ in their last digits from one machine to the next, so they are kept as numbers and not as a hash.
"""

import hashlib
import math
import zlib

import numpy as np
import torch
from torch import Tensor, nn

from ablate.models.family import Architecture
from ablate.models.kernel_switch import kernels_allowed
from ablate.store.records import Signature
from ablate.training.randomness import OwnRandomState, seed_everything

BUCKETS = 4
# Gradients get more room: rounding can flip a ReLU. In single precision all get a hundred times as much.
TOLERANCES = {"initial weights": 1e-3, "outputs": 1e-5, "gradients": 1e-3, "outputs in training": 1e-5}


@kernels_allowed(False)
def signature_of(architecture: Architecture) -> Signature:
    try:
        first, second = (_probe(architecture, torch.float64) for _ in range(2))
    except (RuntimeError, TypeError):  # such as a layer that casts its input to float32
        first, second = (_probe(architecture, torch.float32) for _ in range(2))
    # A model with a random generator of its own would never equal itself.
    steady = {part: sketch for part, sketch in first.sketches.items() if _alike(part, first, second)}
    return first.model_copy(update={"sketches": steady})


def difference(old: Signature, new: Signature) -> str | None:
    """What differs between two networks, or None if they are the same."""
    if old.tensors != new.tensors:
        return "names or shapes of weights"
    shared = (part for part in TOLERANCES if part in old.sketches and part in new.sketches)
    return next((part for part in shared if not _alike(part, old, new)), None)


def _alike(part: str, old: Signature, new: Signature) -> bool:
    tolerance = TOLERANCES[part] * (1 if old.double and new.double else 100)
    return np.allclose(old.sketches[part], new.sketches[part], rtol=0, atol=tolerance)


def _fixed(name: str) -> np.random.RandomState:
    return np.random.RandomState(zlib.crc32(name.encode()))  # NumPy promises never to change this generator


def _sketch(values: list[float]) -> list[float]:
    """A few sums with random signs. A change in one value shows whole in one of them."""
    signed = np.nan_to_num(values, nan=-7, posinf=7, neginf=-7) * _fixed("signs").choice([-1, 1], len(values))
    return [round(float(signed[bucket::BUCKETS].sum()), 8) for bucket in range(BUCKETS)]


def _output_sketch(logits: Tensor) -> list[float]:
    size = logits.detach().double().square().mean().sqrt() + 1e-30
    shape = logits.detach().flatten() / size / math.sqrt(logits.numel())
    return _sketch([*shape.tolist(), float(size.log())])


def _probe(architecture: Architecture, dtype: torch.dtype) -> Signature:
    with OwnRandomState().entered(), torch.inference_mode(False), torch.enable_grad():
        seed_everything(0)
        net = architecture.build().to(dtype)
        shapes = sorted((name, list(tensor.shape)) for name, tensor in net.state_dict().items())
        weights = sorted(net.named_parameters())
        moments = [float(m) for _, p in weights for m in (p.detach().mean(), p.detach().square().mean().sqrt())]
        _randomise(net)
        shape = architecture.shape
        images = torch.tensor(_fixed("images").randn(2, shape.channels, *shape.image_size), dtype=dtype)
        logits = net.eval()(images.clone())
        if logits.requires_grad:
            (logits * torch.tensor(_fixed("loss").randn(*logits.shape))).sum().backward()
        norms = np.array([0 if p.grad is None else float(p.grad.norm()) for _, p in weights])
        sketches = {
            "initial weights": _sketch(np.arcsinh(1e3 * np.array(moments)).tolist()),
            "outputs": _output_sketch(logits),
            # The floor hides gradients that are zero but for rounding, such as a bias's before a softmax.
            "gradients": _sketch(np.log(norms + 1e-4 * norms.max(initial=0) + 1e-30).tolist()),
        }
        seed_everything(0)
        sketches["outputs in training"] = _output_sketch(net.train()(images))
    tensors = hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
    return Signature(tensors=tensors, sketches=sketches, double=dtype == torch.float64)


@torch.no_grad()
def _randomise(net: nn.Module) -> None:
    """A branch that starts at zero would hide all that is in it."""
    for name, parameter in net.named_parameters():
        draws = _fixed(name).random_sample(parameter.shape)
        if parameter.ndim > 1:
            values = (2 * draws - 1) * math.sqrt(3 / max(parameter[0].numel(), 1))
        else:
            values = 0.25 + draws / 2
        parameter.copy_(torch.as_tensor(values))
