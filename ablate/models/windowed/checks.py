"""Checking a user's block, mixer or shift."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.family import DataShape
from ablate.models.windowed.block import build_block
from ablate.models.windowed.counting import count_block
from ablate.models.windowed.resolve import resolve_backbone
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import lay_out
from ablate.registry import BLOCKS, SHIFTS
from ablate.study.model import ModelSpec
from ablate.study.problems import validated

# Map and window: whole windows, a ragged and non-square map, and a window larger than the map.
GEOMETRIES = (((8, 8), 4), ((7, 5), 3), ((3, 3), 4))


def check_block(name: str, *, options: Mapping[str, Any] | None = None, shifts: list[str] | None = None) -> None:
    """Check that a block or mixer keeps its shape, trains, has its FLOPs counted and stays within its windows.

    A block that is registered as ignoring `window_size` may mix the whole map.

    >>> check_block("gated", options={"gate": "tanh"})

    Args:
        name: The registered name of the block or mixer.
        options: Values for the plugin's options, in place of their defaults.
        shifts: The names of the shifts to try it with. By default every registered one.

    Raises:
        AssertionError: A check fails. The message gives the fault, the map, the window and the shift.
        InputError: A name or an option is unknown.
    """
    for map_size, window in GEOMETRIES:
        for shift in shifts or SHIFTS:
            section = {"block": name, "shift": shift, "window_size": window, "options": dict(options or {})}
            section |= {"patch_size": 1, "embed_dim": 24, "depths": [2], "heads": 2, "mlp_ratio": 2}
            spec = resolve_backbone(validated(ModelSpec, section, "model"), DataShape(map_size, 1, 2)).stages[0].spec
            for each in dict.fromkeys([replace(spec, shift="none"), spec]):
                with torch.random.fork_rng(devices=[]), torch.enable_grad():
                    torch.manual_seed(0)
                    if fault := _fault(each):
                        where = f"a {map_size[0]}×{map_size[1]} map, window {window} and shift {each.shift}"
                        raise AssertionError(f"the block {name!r}, with {where}: {fault}")


def _fault(spec: BlockSpec) -> str | None:
    try:
        cost = count_block(spec)
    except InputError as error:
        return str(error)
    if cost.random_in_eval:
        return cost.random_in_eval
    block = build_block(spec).eval()
    with torch.no_grad():
        for parameter in block.parameters():  # weights that start at zero would hide a leak
            parameter.add_(0.1 * torch.randn_like(parameter))
    x = torch.randn(2, *spec.input_shape, requires_grad=True)
    if (output := block(x)).shape != x.shape:
        return f"it turned the shape {list(x.shape)} into {list(output.shape)}"
    if not output.isfinite().all():
        return "its output is not finite"
    if not output.requires_grad:
        return "no gradient reaches its input"
    (output * torch.randn_like(output)).sum().backward()
    for name, tensor in [("its input", x), *block.named_parameters()]:
        if tensor.requires_grad and (tensor.grad is None or not tensor.grad.isfinite().all()):
            return f"{'no' if tensor.grad is None else 'no finite'} gradient reaches {name}"
    if not cost.flops and any(parameter.ndim > 1 for parameter in block.parameters()):
        return "it has weight matrices, and no FLOPs were counted; declare them with `extra_flops`"
    if cost.uncounted:
        return f"its FLOPs leave out {', '.join(cost.uncounted)}; declare them with `extra_flops`"
    return _leak(block, spec, x.detach())


def _reach(spec: BlockSpec) -> Tensor:
    """True where the row's token may see the column's."""
    if BLOCKS[spec.block].slides:
        places = torch.cartesian_prod(*map(torch.arange, spec.map_size))
        return ((places[:, None] - places).abs() <= torch.tensor(spec.window) // 2).all(-1)
    layout = lay_out(spec)
    reach = torch.zeros(layout.slots.numel(), layout.slots.numel(), dtype=torch.bool)
    reach[layout.slots[:, :, None], layout.slots[:, None, :]] = layout.allowed
    return reach | ("window_size" in BLOCKS[spec.block].ignores)


@torch.no_grad()
def _leak(block: nn.Module, spec: BlockSpec, x: Tensor) -> str | None:
    height, width = spec.map_size
    tokens, reach = height * width, _reach(spec)
    before = block(x)
    for token in range(tokens):
        nudged = x.clone()
        nudged[0].view(tokens, -1)[token] += torch.randn(spec.width)
        changed = (block(nudged) - before).abs().amax(-1).flatten(1) > 1e-5
        if changed[1].any():
            return "it leaks between the images of a batch"
        if outside := (changed[0] & ~reach[:tokens, token]).nonzero().flatten().tolist():
            return f"it leaks across windows: the token at {divmod(token, width)} changes {divmod(outside[0], width)}"
    return None
