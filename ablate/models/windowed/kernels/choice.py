"""When a kernel serves: on a GPU or in Triton's interpreter, and once it has agreed with its plain form there."""

import os
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ablate.console import notify
from ablate.memory import is_out_of_memory
from ablate.models.kernel_switch import are_kernels_allowed

Form = Callable[..., Tensor | tuple[Tensor, ...]]
Inputs = Sequence[Tensor | None]

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LARGEST_WINDOW = 64  # in tokens
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # of a result's largest value
CHECKED_IMAGES = 3  # one whole run of a program's loop, and one short one

_verdicts: dict[Hashable, bool] = {}
_announced: set[Hashable] = set()


def kernels_wanted(x: Tensor) -> bool:
    if not (x.is_cuda or (INTERPRETED and x.is_cpu)) or not are_kernels_allowed():
        return False
    exporting = torch.compiler._is_exporting_flag  # in torch 2.11, `is_exporting()` also holds under torch.compile
    traced = exporting or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return not traced and type(x) is Tensor and x.dtype in TOLERANCES and x.numel() > 0


def fits_kernel(table: Tensor) -> bool:
    """For a mixer with this `Layout.table`. One that was built in inference mode could not be checked backward."""
    return table.shape[-1] <= LARGEST_WINDOW and (torch.compiler.is_compiling() or not table.is_inference())


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product would read `x`."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def is_trusted(name: str, kernel: Form, plain: Form, batched: Inputs, shared: Inputs, variant: Hashable = None) -> bool:
    """Whether `kernel(*batched, *shared)` equals `plain`, which is tried once for each device, shape and type.

    The batch's size is no part of a shape, as one compiled kernel serves all. So only a trial's first step waits here.
    `variant` names whatever else the two forms depend on.
    """
    shapes = [None if x is None else (CHECKED_IMAGES, *x.shape[1:]) for x in batched]
    shapes += [None if x is None else tuple(x.shape) for x in shared]
    inputs = [*batched, *shared]
    device = next(x.device for x in inputs if x is not None)
    key = name, str(device), variant, *shapes, *[None if x is None else x.dtype for x in inputs]
    if key in _verdicts:
        return _verdicts[key]
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return False
    try:
        _compare(kernel, plain, inputs, shapes, device)
        _verdicts[key] = True
    except Exception as error:
        if is_out_of_memory(error):
            return False  # with no verdict, so the next call tries again
        _verdicts[key] = False
        _announce(name, device, error)
    return _verdicts[key]


def _announce(name: str, device: torch.device, error: Exception) -> None:
    subject = "Every kernel" if isinstance(error, ImportError) else f"The {name} kernel"
    if (subject, device) not in _announced:
        _announced.add((subject, device))
        reason = str(error.__cause__ or error).strip().rpartition("\n")[2][:200] or type(error).__name__
        notify(f"{subject} is set aside on {device}, and the slower plain form runs instead: {reason}")


def _compare(
    kernel: Form, plain: Form, inputs: Inputs, shapes: Sequence[tuple[int, ...] | None], device: torch.device
) -> None:
    """Raises if the forms differ, forward or backward. The plain one runs in float64, which TF32 does not touch.

    The values are random, since a model's own may be zeros, which hide a fault, or may have diverged.
    """
    with (
        _disable_current_modes(),  # whatever records the caller's operations must not see these
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        generator = torch.Generator(device).manual_seed(0)

        def draw(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        pairs = zip(inputs, shapes, strict=True)
        values = [None if x is None or shape is None else draw(shape, x.dtype) for x, shape in pairs]
        outputs, leaves = _forward(kernel, values)
        exact_outputs, exact_leaves = _forward(plain, [None if x is None else x.double() for x in values])
        gradients = [draw(output.shape, output.dtype) for output in outputs]
        found = *outputs, *torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)
        exact = *exact_outputs, *torch.autograd.grad(exact_outputs, exact_leaves, gradients, materialize_grads=True)
        with torch.no_grad():
            differences = [ours - theirs for ours, theirs in zip(found, exact, strict=True)]
            errors, sizes = torch.stack(torch._foreach_norm([*differences, *exact], torch.inf)).view(2, -1)
            worst = float((errors / sizes.clamp(min=1)).max())
    if not worst <= max(TOLERANCES[result.dtype] for result in found):
        raise ArithmeticError(
            f"the two differ by {worst:.2g} of the largest value, at the shape {list(found[0].shape)}"
        )


def _forward(form: Form, values: Inputs) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    inputs = [None if x is None else x.detach().requires_grad_() for x in values]
    outputs = form(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,), [x for x in inputs if x is not None]
