"""Finding a network that is random in eval mode. Its scores would be noisy, and too low."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ablate.errors import users_line
from ablate.models.kernel_switch import kernels_allowed
from ablate.models.probing.outputs import tensors_in

PASSES_IF_IT_DRAWS = 64  # a branch may be taken only now and then
NEARLY_ZERO = 1e-3
ROUNDING = 1e-4  # of the largest output


@contextmanager
def seeded_apart() -> Iterator[None]:
    """A probe gives one answer, and whether it ran or came from a cache changes no later draw."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def generator_states() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy[1].tobytes(), numpy[2]


class _Draws(TorchDispatchMode):
    """Notes the first line of the user's that draws from torch's generator."""

    place = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = torch.get_rng_state(), func(*args, **kwargs or {})
        if not self.place and not torch.equal(before, torch.get_rng_state()):
            self.place = users_line()
        return result


@contextmanager
def _without_zeros(module: nn.Module) -> Iterator[None]:
    """A layer that starts at zero would hide all that comes before it."""
    small = {p: p.clone() for p in module.parameters() if p.is_floating_point() and (p.abs() < NEARLY_ZERO).all()}
    try:
        for parameter in small:
            parameter.normal_(std=0.05)
        yield
    finally:
        for parameter, values in small.items():
            parameter.copy_(values)


@torch.no_grad()
@kernels_allowed(False)
def randomness_in_eval(module: nn.Module, inputs: Tensor, paths: Any = None) -> str | None:
    """The fault, if passes over one batch differ in the outputs at `paths`. A draw that changes none is harmless."""

    def result() -> Tensor:
        outputs = tensors_in(module.eval()(inputs.clone()))
        return torch.cat([outputs[path].flatten() for path in paths or outputs]).nan_to_num()

    with seeded_apart(), _without_zeros(module):
        before, first = generator_states(), result()
        draws = generator_states() != before
        tolerance = 0 if draws else ROUNDING * float(first.abs().max())
        if all((result() - first).abs().max() <= tolerance for _ in range(PASSES_IF_IT_DRAWS if draws else 1)):
            return None
        with _Draws() as found:
            result()
    return (
        "two passes over one batch differ in eval mode, so its scores would be noisy. "
        f"Draw only in training, as with F.dropout(x, p, training=self.training){found.place}"
    )
