"""The default optimiser: Muon for matrices and Adam for the rest, with one rate for every width and run length."""

import math
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ablate.models.probing.roles import roles_of
from ablate.training.device import fast_half
from ablate.training.optim.matrix_batches import MatrixBatch, Rate, Shape, batched

MOMENTUM = 0.8  # Muon's usual 0.95 costs attention up to four points in a short run
ADAM_BETAS = 0.9, 0.99
REACH = 10  # a row's step over `lr`, so that rates of AdamW's usual sizes mean much the same here
SHORT_RUN = 150  # steps; the best rate is level in shorter runs, and falls as 1/sqrt(steps) in longer ones
Matrices = dict[Shape, list[Tensor]]  # the parameters that hold matrices of each shape


def matrix_shape(parameter: Tensor, owner: nn.Module) -> Shape | None:
    """The rows and columns of the linear maps that a parameter holds, or None if it holds none."""
    if parameter.ndim < 2 or isinstance(owner, nn.Embedding | nn.LayerNorm):
        return None
    if parameter.ndim == 3 and not isinstance(owner, nn.Conv1d | nn.ConvTranspose1d):
        rows, columns = parameter.shape[1:]  # a stack, such as one matrix per head
    else:
        rows, columns = len(parameter), parameter.shape[1:].numel()
    return (rows, columns) if min(rows, columns) > 1 else None


def _groups(net: nn.Module, run_factor: float) -> list[dict[str, Any]]:
    """Parameters that can be updated together. Those of a group without a `shape` follow Adam."""
    spared = {*getattr(net, "no_weight_decay", set)(), *roles_of(net).tables}
    factors: dict[str, float] = getattr(net, "lr_factors", dict)()
    groups: dict[object, dict[str, Any]] = {}
    layers = dict(net.named_modules())
    for name, parameter in net.named_parameters():
        if not parameter.requires_grad:
            continue
        is_spared = name.endswith("bias") or any(fnmatchcase(name, pattern) for pattern in spared)
        shape = None if is_spared else matrix_shape(parameter, layers[name.rpartition(".")[0]])
        factor = run_factor * factors.get(name, 1)
        # The key is not `lr_scale`, which timm's schedules would apply a second time.
        group = groups.setdefault((shape, factor), {"params": [], "shape": shape, "lr_factor": factor})
        group["params"].append(parameter)
        if not shape:  # `fused` makes `load_state_dict` put Adam's step counts on the parameters' device
            group.update(weight_decay=0.0, fused=True)
    return list(groups.values())


class ScaledMuon(torch.optim.Optimizer):
    """Muon in which each row of each matrix moves the same distance, so that one rate suits every width.

    That distance is `REACH * lr / sqrt(1 + steps / SHORT_RUN)`, where `steps` is the length of the whole run. A smaller
    batch or a longer run therefore takes smaller steps. Vectors, biases, embeddings, traced tables and whatever
    `net.no_weight_decay()` names, if it exists, follow Adam at the same rate and are not decayed.

    A model may also have `lr_factors()`, which maps the names of some parameters to multiples of the rate.

    Wide matrices are orthogonalised in half precision where that is faster, unless `full_precision` is set.

    A group's `lr` may be a 0-d tensor on the parameters' device. A step can then be captured in a CUDA graph, once an
    earlier one has made the state.

    >>> optimizer = ScaledMuon(nn.Linear(8, 4), lr=5e-3, weight_decay=0.1, steps=1000)
    """

    _step_supports_amp_scaling = True  # or GradScaler would wait for the GPU to learn whether to skip a step

    def __init__(
        self, net: nn.Module, *, lr: float, weight_decay: float, steps: int, full_precision: bool = False
    ) -> None:
        super().__init__(
            _groups(net, REACH * (1 + steps / SHORT_RUN) ** -0.5), {"lr": lr, "weight_decay": weight_decay}
        )
        self._device = next(net.parameters()).device
        self.half_dtype = None if full_precision else fast_half(self._device)
        # Padding trades launches for arithmetic, and a CPU has no launches to save.
        self.pads_small_matrices = self._device.type != "cpu"
        self._batches = cache(partial(_batches, device=self._device))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        # GradScaler sets these two for the length of the call.
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        together: dict[tuple[Rate, float, float, torch.dtype], Matrices] = defaultdict(lambda: defaultdict(list))
        for group in self.param_groups:
            if not (parameters := [parameter for parameter in group["params"] if parameter.grad is not None]):
                continue
            if not group["shape"]:
                self._adam(parameters, group["lr"] * group["lr_factor"], scale, overflow)
                continue
            for parameter in parameters:  # in the key, a tensor counts by its identity
                key = group["lr"], group["lr_factor"], group["weight_decay"], parameter.dtype
                together[key][group["shape"]].append(parameter)
        for (lr, factor, decay, _), matrices in together.items():
            self._muon(matrices, lr * factor, decay, scale, overflow)
        return loss

    def _muon(
        self, matrices: Matrices, rate: Rate, decay: float, scale: Tensor | None, overflow: Tensor | None
    ) -> None:
        skip = None if overflow is None else overflow.bool()
        if skip is not None:
            rate = ~skip * rate
        shrinking = 1 - rate * decay
        counts = tuple((shape, sum(map(torch.numel, held)) // math.prod(shape)) for shape, held in matrices.items())
        wants_fp32 = self._device.type == "cuda" and torch.get_float32_matmul_precision() == "highest"
        half = None if wants_fp32 else self.half_dtype
        dtype = next(iter(matrices.values()))[0].dtype
        for shapes, batch in self._batches(counts, self.pads_small_matrices, dtype, half):
            parameters: list[Any] = [parameter for shape in shapes for parameter in matrices[shape]]
            momenta = [self._buffer(parameter, "momentum") for parameter in parameters]
            # It holds the gradients, then Nesterov's look ahead, and at last the steps.
            flat = _flat([parameter.grad for parameter in parameters])
            if scale is not None:
                flat /= scale
            if skip is not None:
                flat = torch.where(skip, _flat(momenta), flat)  # which leaves the momenta as they are
            parts = _split_like(flat, parameters)
            torch._foreach_lerp_(momenta, parts, 1 - MOMENTUM)
            torch._foreach_lerp_(parts, momenta, MOMENTUM)
            batch(flat, rate)
            if decay:
                torch._foreach_mul_(parameters, shrinking)
            torch._foreach_sub_(parameters, parts)

    def _adam(self, parameters: list[Any], rate: Rate, scale: Tensor | None, overflow: Tensor | None) -> None:
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = parameter.new_zeros((), dtype=torch.float32)
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            [self._buffer(parameter, "momentum") for parameter in parameters],
            [self._buffer(parameter, "squares") for parameter in parameters],
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            grad_scale=scale,
            found_inf=overflow,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _buffer(self, parameter: Tensor, name: str) -> Tensor:
        state: dict[str, Tensor] = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


def _batches(
    pairs: tuple[tuple[Shape, int], ...], pads: bool, dtype: torch.dtype, half: torch.dtype | None, device: torch.device
) -> list[tuple[list[Shape], MatrixBatch]]:
    counts = dict(pairs)
    batches = batched(counts) if pads else [[shape] for shape in counts]
    return [(shapes, MatrixBatch({s: counts[s] for s in shapes}, pads, dtype, half, device)) for shapes in batches]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _split_like(flat: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
