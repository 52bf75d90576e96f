"""Pretrained weights with what their config says: the images' normalisation and size, and the number of heads."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ablate.errors import InputError
from ablate.models.pretrained.weights import FILE_NAMES, StateDict, read_weights, weights_digest, weights_file
from ablate.study.study import HUB_NAME, OFF_HUB
from ablate.study.values import Statistics, checked_normalisation

CONFIGS = ("config.json", "preprocessor_config.json")  # as timm, transformers and `ablate export` write them


@dataclass(frozen=True, eq=False)
class PretrainedWeights:
    source: str
    state: StateDict

    @classmethod
    def read(cls, source: str | Path, ema: bool = True) -> "PretrainedWeights":
        return cls(str(source), read_weights(source, ema=ema))

    @cached_property
    def digest(self) -> str:
        return weights_digest(self.source)

    @cached_property
    def _config(self) -> dict[str, Any]:
        if self.source.startswith(OFF_HUB):
            return _timm_config(self.source.removeprefix(OFF_HUB))
        if not Path(self.source).exists() and (hub := HUB_NAME.match(self.source)):
            return _hub_config(hub[1])
        # A config describes the weights of its folder, and not any other file that happens to lie there.
        path = weights_file(self.source)
        return _merged([path.with_name(name) for name in CONFIGS] if path.name in FILE_NAMES else [])

    @cached_property
    def normalisation(self) -> Statistics | None:
        config = self._config
        from_transformers = {part: config.get(f"image_{part}") for part in ("mean", "std")}
        if config.get("do_normalize") is False:
            from_transformers = {"mean": 0, "std": 1}
        for place in (config.get("pretrained_cfg"), config.get("preprocessing"), from_transformers, config):
            with suppress(KeyError, TypeError, ValueError):
                return checked_normalisation({part: place[part] for part in ("mean", "std")})  # type: ignore[index]
        return None

    @cached_property
    def image_side(self) -> int | None:
        """The longer side of the images that it was trained on, where the config says."""
        config = self._config
        parts = config.get("pretrained_cfg"), config.get("preprocessing"), config
        for part, key in product(parts, ("input_size", "image_size", "crop_size", "size")):
            with suppress(KeyError, TypeError, ValueError):
                size = part[key]
                return (
                    size if isinstance(size, int) else int(max(size.values() if isinstance(size, dict) else size[-2:]))
                )
        return None

    @cached_property
    def heads(self) -> list[int] | None:
        """In each stage, where the config says."""
        with suppress(KeyError, TypeError, AttributeError, ZeroDivisionError):
            heads = _configured_heads(self._config)
            return [heads] if isinstance(heads, int) else heads
        return None

    def require_heads(self, heads: Sequence[int | None]) -> None:
        """Weights fit any number of heads, and then compute something else. None is a stage without attention."""
        theirs = self.heads or ()
        if len(theirs) == len(heads) and any(ours not in (None, n) for ours, n in zip(heads, theirs, strict=True)):
            ours, wanted = (str(each[0] if len(each) == 1 else list(each)) for each in (heads, theirs))
            raise InputError(f"the weights' config says heads: {wanted}, and the model has {ours}")


def heads_of(net: nn.Module) -> list[int]:
    """In each stage of one of timm's networks."""
    attentions = {name: module for name, module in net.named_modules() if name.endswith(".attn")}
    stages = {name.partition("blocks")[0]: getattr(module, "num_heads", 0) for name, module in attentions.items()}
    return list(stages.values())


def _configured_heads(config: dict[str, Any]) -> Any:
    if "preprocessing" in config:  # our own
        model, stages = config["model"], range(len(config["model"]["depths"]))
        widths = model.get("widths") or [model["embed_dim"] * 2**stage for stage in stages]
        given = model["heads"] or model["head_dim"]
        given = given if isinstance(given, list) else [given] * len(stages)
        return given if model["heads"] else [width // size for width, size in zip(widths, given, strict=True)]
    if heads := config.get("num_attention_heads") or (config | config.get("model_args", {})).get("num_heads"):
        return heads
    import timm

    if not timm.is_model(config["architecture"]) or ":" in config["architecture"]:
        return None
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return heads_of(timm.create_model(config["architecture"]))


def _timm_config(name: str) -> dict[str, Any]:
    import timm

    with suppress(RuntimeError):  # a tag that is newer than this timm
        if known := timm.get_pretrained_cfg(name):
            return {"architecture": known.architecture, "pretrained_cfg": known.to_dict()}
    return {}


def _hub_config(name: str) -> dict[str, Any]:
    from huggingface_hub import errors, hf_hub_download

    if name.startswith("timm/") and (known := _timm_config(name.removeprefix("timm/"))):
        return known
    files = []
    for file in CONFIGS:
        with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
            files.append(Path(hf_hub_download(name, file)))
    return _merged(files)


def _merged(files: list[Path]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in files:
        with suppress(OSError, ValueError, TypeError):
            config |= json.loads(file.read_bytes())
    return config
