"""What the kernels' tests share. They run on a GPU, or on a CPU with TRITON_INTERPRET=1, as in `test_processes`."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ablate
from ablate.models.windowed.kernels import choice

DEVICE = "cpu" if choice.INTERPRETED else "cuda"
MARKS = [pytest.mark.usefixtures("without_tf32", "nothing_is_set_aside")]
if not choice.INTERPRETED:
    MARKS.append(pytest.mark.cuda)

TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # of the largest value
OPERATIONS = {"attention": "window_attention", "spatial_mlp": "spatial_mlp"}
SMALL = {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "heads": 1, "window_size": 3, "mlp_ratio": 2}
OLD_CARD = DEVICE == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
DTYPES = [dtype for dtype in TOLERANCES if not (OLD_CARD and dtype == torch.bfloat16)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_mixers = pytest.mark.parametrize("block", OPERATIONS)


class Operations(TorchDispatchMode):
    """Counts the operations that run, by name."""

    def __init__(self):
        super().__init__()
        self.all, self.kernels = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.all[func.overloadpacket.__name__] += 1
        if func.namespace == "ablate":
            self.kernels[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def both_ways(**counts):
    return counts | {f"{name}_backward": number for name, number in counts.items()}


def autocast(dtype):
    return torch.autocast(DEVICE, dtype, enabled=dtype in (torch.float16, torch.bfloat16), cache_enabled=False)


def randomised(module, std=0.2):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    return module.to(DEVICE)


def small(**section):
    return randomised(ablate.build_model(SMALL | section, (10, 8), 3, 5)), torch.randn(3, 3, 10, 8, device=DEVICE)


def results(form, module, inputs, dtype=torch.float32):
    """The outputs, and the gradients of the inputs and the parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with autocast(dtype):
        outputs = form(module, *inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = [torch.randn(y.shape).bfloat16().to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], gradients)]


def call(module, x):
    return module(x)


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max().clamp(min=1)


def assert_agrees(form, plain, module, inputs, dtype, **kernels):
    with Operations() as ran:
        found = results(form, module, inputs, dtype)
    assert ran.kernels == both_ways(**kernels)
    assert_near(found, results(plain, copy.deepcopy(module).double(), [x.double() for x in inputs]), TOLERANCES[dtype])
