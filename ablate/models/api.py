"""Models from Python: `build_model`, `measure` and `load_weights`."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from ablate.models.checkpoints import read_checkpoint, require_match, unwrapped
from ablate.models.windowed.weights import translate


def load_weights(net: nn.Module, source: str | Path | Mapping[str, Tensor]) -> nn.Module:
    """Load a checkpoint file, a hub model or a state dict into `net`. Every tensor must fit, or nothing changes."""
    state = translate(unwrapped(source) if isinstance(source, Mapping) else read_checkpoint(source))
    require_match(net, state)
    net.load_state_dict(state)
    return net
