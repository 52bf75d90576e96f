"""A worked plugin: a token mixer in which each token is gated by a learned mix of its window."""

import torch
from torch import Tensor, nn

import ablate


@ablate.register_mixer("gated", options={"gate": "sigmoid"}, ignores=["heads", "position"])
class Gated(nn.Module):
    """Each token times a gate made from its window."""

    def __init__(self, spec: ablate.BlockSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(spec.window_tokens, spec.window_tokens))
        self.gate = {"sigmoid": torch.sigmoid, "tanh": torch.tanh}[spec.options["gate"]]

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:  # [B, windows, N, C], [windows, N, N]
        return x * self.gate((self.weight * allowed) @ x)
