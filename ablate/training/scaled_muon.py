"""The default optimiser: Muon for matrices and Adam for the rest, with one rate for every width and run length."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

MOMENTUM = 0.8  # Muon's usual 0.95 costs attention up to four points in a short run
ADAM_BETAS = 0.9, 0.99
REACH = 10  # a row's step over `lr`, so that rates of AdamW's usual sizes mean much the same here
SHORT_RUN = 150  # steps; the best rate is level in shorter runs, and falls as 1/sqrt(steps) in longer ones
# Jordan's Newton-Schulz polynomial. Five rounds take singular values from 0.002 and above to between 0.68 and 1.21.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """[n, rows, columns], with each matrix's singular values moved close to 1. Zeros stay zeros."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalise(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-12)
    if x.is_cpu and x.shape[2] >= 4 * x.shape[1]:
        return torch.bmm(_whitener(torch.bmm(x, x.mT)), x)
    for _ in range(ROUNDS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _whitener(gram: Tensor) -> Tensor:
    """The product of all rounds' factors, from x @ x.T alone.

    It spares a long matrix most of the work, but needs full fp32, which a GPU's TF32 products do not give.
    """
    a, b, c = QUINTIC
    product = None
    for rounds_left in reversed(range(ROUNDS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else torch.bmm(factor, product)
        if rounds_left:
            gram = factor @ gram @ factor
    assert product is not None
    return product


def matrix_shape(parameter: Tensor, owner: nn.Module) -> tuple[int, int] | None:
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
    spared: set[str] = getattr(net, "no_weight_decay", set)()
    factors: dict[str, float] = getattr(net, "lr_factors", dict)()
    groups: dict[object, dict[str, Any]] = {}
    for name, parameter in net.named_parameters():
        if not parameter.requires_grad:
            continue
        is_spared = name.endswith("bias") or any(fnmatchcase(name, pattern) for pattern in spared)
        shape = None if is_spared else matrix_shape(parameter, net.get_submodule(name.rpartition(".")[0]))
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
    batch or a longer run therefore takes smaller steps. Vectors, biases, embeddings and the parameters that
    `net.no_weight_decay()` names, if it exists, follow Adam at the same rate and are not decayed.

    A model may also have `lr_factors()`, which maps the names of some parameters to multiples of the rate.

    >>> optimizer = ScaledMuon(nn.Linear(8, 4), lr=5e-3, weight_decay=0.1, steps=1000)
    """

    _step_supports_amp_scaling = True  # or GradScaler would wait for the GPU to learn whether to skip a step

    def __init__(self, net: nn.Module, *, lr: float, weight_decay: float, steps: int) -> None:
        super().__init__(
            _groups(net, REACH * (1 + steps / SHORT_RUN) ** -0.5), {"lr": lr, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        # GradScaler sets these two for the length of the call.
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                update = self._muon if group["shape"] else self._adam
                update(parameters, group, scale, overflow)
        return loss

    def _muon(
        self, parameters: list[Any], group: dict[str, Any], scale: Tensor | None, overflow: Tensor | None
    ) -> None:
        rate, shape = group["lr"] * group["lr_factor"], (-1, *group["shape"])
        kept = [self._buffer(parameter, "momentum") for parameter in parameters]
        gradients = torch.cat([parameter.grad.reshape(shape) for parameter in parameters])
        before = torch.cat([buffer.reshape(shape) for buffer in kept])
        if scale is not None:
            gradients /= scale
        momenta = gradients.lerp(before, MOMENTUM)
        updates = F.normalize(orthogonalise(gradients.lerp_(momenta, MOMENTUM)), dim=2)  # Nesterov's look ahead
        if group["weight_decay"]:
            updates.add_(torch.cat([parameter.reshape(shape) for parameter in parameters]), alpha=group["weight_decay"])
        if overflow is not None:
            skip = overflow.bool()
            momenta, updates = torch.where(skip, before, momenta), updates.masked_fill_(skip, 0)
        torch._foreach_copy_(kept, _split_like(momenta, parameters))
        torch._foreach_add_(parameters, _split_like(updates, parameters), alpha=-rate)

    def _adam(
        self, parameters: list[Any], group: dict[str, Any], scale: Tensor | None, overflow: Tensor | None
    ) -> None:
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
            lr=group["lr"] * group["lr_factor"],
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _buffer(self, parameter: Tensor, name: str) -> Tensor:
        state: dict[str, Tensor] = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


def _split_like(stack: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    parts = stack.reshape(-1).split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
