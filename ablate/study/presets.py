"""The published networks, as `model` sections."""

from collections.abc import Mapping
from typing import Any

from ablate.registry import spelt_as


def _swin(width: int, third_depth: int, first_heads: int, window: int, **changes: Any) -> dict[str, Any]:
    return {
        "block": "attention",
        "shift": "mask",
        "patch_size": 4,
        "embed_dim": width,
        "depths": (2, 2, third_depth, 2),
        "first_heads": first_heads,  # doubled at each stage, however many stages `depths` is overridden with
        "window_size": window,
        "mlp_ratio": 4,
        "init": "published",
    } | changes


def _swin_mlp(width: int, third_depth: int, first_heads: int, window: int) -> dict[str, Any]:
    return _swin(width, third_depth, first_heads, window, block="spatial_mlp", shift="pad")


def _vit(width: int, heads: int) -> dict[str, Any]:
    return {
        "block": "attention",
        "patch_size": 16,
        "embed_dim": width,
        "depths": (12,),
        "first_heads": heads,
        "window_size": "global",
        "mlp_ratio": 4,
        "init": "published",
        "position": "absolute",
        "pool": "token",
        "embed_norm": False,
        "norm_eps": 1e-6,
    }


PRESETS = {
    "swin_tiny": _swin(96, 6, 3, 7),
    "swin_small": _swin(96, 18, 3, 7),
    "swin_base": _swin(128, 18, 4, 7),
    "swin_tiny_c24": _swin(96, 6, 4, 8),
    "swin_mlp_tiny_c24": _swin_mlp(96, 6, 4, 8),
    "swin_mlp_tiny_c12": _swin_mlp(96, 6, 8, 8),
    "swin_mlp_tiny_c6": _swin_mlp(96, 6, 16, 8),
    "swin_mlp_base": _swin_mlp(128, 18, 4, 7),
    "vit_tiny_16": _vit(192, 3),
    "vit_small_16": _vit(384, 6),
    "vit_base_16": _vit(768, 12),
}


def preset_of(section: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a `model` section's preset sets."""
    name = spelt_as(str(section.get("preset")), PRESETS)
    return dict(PRESETS[name]) if name else {}
