"""Each kind of part by name, and the decorators that add to them."""

import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar

from ablate.errors import InputError, suggest

if TYPE_CHECKING:
    from ablate.models.windowed.specs import BlockSpec

Factory = TypeVar("Factory", bound=Callable[..., Any])
IGNORABLE = ("heads", "window_size", "shift", "mlp_ratio", "position", "act", "mlp", "layer_scale")


def normalise(name: str) -> str:
    """`Spatial-MLP` and `spatial mlp` both mean `spatial_mlp`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def spelt_as(text: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `text` means, whatever its case, hyphens, spaces and underscores."""
    letters = normalise(text).replace("_", "")
    return next((name for name in names if name.replace("_", "") == letters), None)


@dataclass(frozen=True, eq=False)
class Entry:
    """One registered part. Calling it calls its factory."""

    # Built-ins are named by import path, so that a study file is checked without loading torch.
    factory: Callable[..., Any] | str
    summary: str
    ignores: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    extra_flops: Callable[["BlockSpec"], int] | None = None
    is_mixer: bool = False
    slides: bool = False  # its window is centred on each token, as a convolution's is
    same_function_as: str | None = None  # another entry of its kind that computes the same
    origin: tuple[str, str] | None = None  # of a user's entry: see `_origin`

    @property
    def built_in(self) -> bool:
        return isinstance(self.factory, str)

    def __call__(self, *arguments: Any) -> Any:
        factory = pkgutil.resolve_name(self.factory) if isinstance(self.factory, str) else self.factory
        return factory(*arguments)


def _origin(factory: Callable[..., Any]) -> tuple[str, str]:
    """The same when one definition is run again: a file's name and the factory's, or else the notebook."""
    module = getattr(factory, "__module__", "")
    if file := getattr(sys.modules.get(module), "__file__", None):
        return PurePath(file).name, getattr(factory, "__qualname__", "")
    return module, ""


class Registry(dict[str, Entry]):
    """The entries of one kind, by name. An unknown name is an InputError with a suggestion."""

    def __init__(self, kind: str, **entries: Entry) -> None:
        super().__init__(entries)
        self.kind = kind
        self.revision = 0  # rises whenever the code behind an entry may have changed

    def __missing__(self, name: str) -> Entry:
        raise InputError(f"unknown {self.kind} {name!r}; {suggest(name, self)}")

    def decorator(self, name: str, **traits: Any) -> Callable[[Factory], Factory]:
        if not isinstance(name, str) or not re.fullmatch(r"\w+", normalise(name)):
            raise InputError(f'a {self.kind} needs a name of letters, digits and _, as in @register_...("my_name")')
        for setting in traits.get("ignores", ()):
            if setting not in IGNORABLE:
                raise InputError(f"{self.kind} {name!r} cannot ignore {setting!r}; {suggest(setting, IGNORABLE)}")

        def register(factory: Factory) -> Factory:
            key, origin = normalise(name), _origin(factory)
            if key in self and self[key].origin != origin:
                raise InputError(f"a {self.kind} named {name!r} is already registered")
            self[key] = Entry(factory, (factory.__doc__ or "").strip().partition("\n")[0], origin=origin, **traits)
            return factory

        return register


BLOCKS = Registry(
    "block",
    attention=Entry("ablate.models.windowed.mixers.attention:block", "Multi-head attention within each window."),
    spatial_mlp=Entry(
        "ablate.models.windowed.mixers.spatial_mlp:block",
        "One learned token-to-token matrix per head.",
        ignores=["position"],
    ),
    conv=Entry(
        "ablate.models.windowed.mixers.conv:block",
        "A depthwise convolution, with `window_size` as its kernel's side.",
        ignores=["heads", "shift", "position"],
        slides=True,
    ),
    pooling=Entry(
        "ablate.models.windowed.mixers.controls:pooling",
        "Control: the window's mean minus the token.",
        ignores=["heads", "position"],
    ),
    identity=Entry(
        "ablate.models.windowed.mixers.controls:identity",
        "Control: no mixing.",
        ignores=["heads", "window_size", "shift", "position"],
    ),
)
SHIFTS = Registry(
    "shift",
    pad=Entry("ablate.models.windowed.shifts:pad", "Move the windows by padding the map.", same_function_as="mask"),
    mask=Entry("ablate.models.windowed.shifts:mask", "Roll the map, and keep opposite edges apart."),
    cyclic=Entry("ablate.models.windowed.shifts:cyclic", "Roll the map, and let opposite edges mix."),
    none=Entry("ablate.models.windowed.shifts:none", "Do not shift."),
)
NORMS = Registry(
    "norm",
    layer=Entry("ablate.models.windowed.layers:layer_norm", "LayerNorm over each token's channels."),
    rms=Entry("ablate.models.windowed.layers:rms_norm", "RMSNorm: no mean is removed, and there is no bias."),
    batch=Entry("ablate.models.windowed.layers:BatchNorm", "BatchNorm over all tokens of a batch."),
)
ACTS = Registry(
    "act",
    **{
        name: Entry("ablate.models.windowed.layers:timm_act", "", same_function_as={"swish": "silu"}.get(name))
        for name in (
            *("gelu", "gelu_tanh", "quick_gelu", "relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu"),
            *("silu", "swish", "mish", "hard_swish", "hard_mish", "hard_sigmoid", "sigmoid", "tanh", "identity"),
        )
    },
)
MLPS = Registry(
    "mlp",
    plain=Entry("ablate.models.windowed.block:Mlp", "Two linear layers, with `act` between them."),
    swiglu=Entry("ablate.models.windowed.block:swiglu", "Gated by SiLU, whatever `act` is.", ignores=["act"]),
    glu=Entry("ablate.models.windowed.block:GatedMlp", "Gated by `act`."),
    none=Entry("ablate.models.windowed.block:no_mlp", "The block is its mixer alone.", ignores=["act", "mlp_ratio"]),
)
STEMS = Registry(
    "stem",
    patch=Entry("ablate.models.windowed.stems:Patches", "One linear map of each patch.", ignores=["act"]),
    conv=Entry("ablate.models.windowed.stems:ConvStem", "Overlapping convolutions, with `norm` and `act` between."),
)
DOWNSAMPLES = Registry(
    "downsample",
    merge=Entry(
        "ablate.models.windowed.downsampling:PatchMerging", "Swin's: join 2×2 tokens, norm, linear.", ignores=["act"]
    ),
    conv=Entry(
        "ablate.models.windowed.downsampling:StridedConv",
        "ConvNeXt's: norm, 2×2 convolution of stride 2.",
        ignores=["act"],
    ),
    pool=Entry(
        "ablate.models.windowed.downsampling:AveragePool", "The mean of 2×2 tokens, norm, linear.", ignores=["act"]
    ),
)
PARTS = (SHIFTS, NORMS, ACTS, MLPS, STEMS, DOWNSAMPLES, BLOCKS)
# By reference, as in `file.py:name`. Only what a user has named gets in, so a stored file alone can call nothing.
REFERENCES = Registry("factory")
METRICS = Registry(
    "metric",
    accuracy=Entry("ablate.analysis.metrics:accuracy", "Top-1: the share of images classed right."),
    balanced_accuracy=Entry("ablate.analysis.metrics:balanced_accuracy", "The mean of the classes' recalls."),
    macro_f1=Entry("ablate.analysis.metrics:macro_f1", "The mean of the classes' F1 scores."),
    auc=Entry("ablate.analysis.metrics:auc", "The area under the ROC curve, of each class against the rest."),
)
KINDS = {registry.kind: registry for registry in (*PARTS, REFERENCES, METRICS)}


def declared_options() -> dict[str, Any]:
    """The plugins' own settings, with their defaults."""
    return {name: value for kind in PARTS for entry in kind.values() for name, value in entry.options.items()}


def register_block(
    name: str,
    *,
    options: Mapping[str, Any] | None = None,
    ignores: Collection[str] = (),
    extra_flops: Callable[["BlockSpec"], int] | None = None,
) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec)`, which returns a whole block: a module from [B, H, W, C] to the same shape.

    Args:
        name: The value of `model.block` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.
        ignores: Keys of `model` that change nothing in it, so that no trial is spent on them: any of `heads`,
            `window_size`, `shift`, `mlp_ratio`, `position`, `act`, `mlp` and `layer_scale`.
        extra_flops: A function of `spec` that gives the multiply-accumulates per image that torch's counter misses.

    Raises:
        InputError: The name is malformed or taken, or `ignores` has an unknown key.
    """
    return BLOCKS.decorator(name, options=options or {}, ignores=ignores, extra_flops=extra_flops)


def register_mixer(
    name: str,
    *,
    options: Mapping[str, Any] | None = None,
    ignores: Collection[str] = (),
    extra_flops: Callable[["BlockSpec"], int] | None = None,
) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec)`, which returns a token mixer for the built-in windowed block.

    The mixer is called with tokens [B, windows, N, C] and `allowed` [windows, N, N], which is true where the row's
    token may see the column's. It returns tokens of the same shape.

    Args:
        name: The value of `model.block` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.
        ignores: Keys of `model` that change nothing in it, as for `register_block`.
        extra_flops: A function of `spec` that gives the multiply-accumulates per window that torch's counter misses.

    Raises:
        InputError: The name is malformed or taken, or `ignores` has an unknown key.
    """
    return BLOCKS.decorator(name, options=options or {}, ignores=ignores, extra_flops=extra_flops, is_mixer=True)


def register_shift(name: str, *, options: Mapping[str, Any] | None = None) -> Callable[[Factory], Factory]:
    """Decorate `shift(tokens, spec)`, which decides which tokens share a window in a shifted block.

    `tokens` is the [H, W] grid of token numbers, padded with -1 to whole windows. The shift returns a grid of whole
    windows that holds each token once. It may also return a grid of regions: only tokens of one region then mix.

    Args:
        name: The value of `model.shift` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.

    Raises:
        InputError: The name is malformed or taken.
    """
    return SHIFTS.decorator(name, options=options or {})


def register_norm(name: str, *, options: Mapping[str, Any] | None = None) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec)`, which returns a norm over a last axis of `spec.width` channels.

    Args:
        name: The value of `model.norm` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.

    Raises:
        InputError: The name is malformed or taken.
    """
    return NORMS.decorator(name, options=options or {})


def register_act(name: str, *, options: Mapping[str, Any] | None = None) -> Callable[[Factory], Factory]:
    """Decorate `factory()` or `factory(spec)`, which returns an activation for a last axis of `spec.width` channels.

    Args:
        name: The value of `model.act` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.

    Raises:
        InputError: The name is malformed or taken.
    """
    return ACTS.decorator(name, options=options or {})


def register_mlp(
    name: str, *, options: Mapping[str, Any] | None = None, ignores: Collection[str] = ()
) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec)`, which returns a block's second branch: a module from [B, H, W, C] to the same shape.

    Args:
        name: The value of `model.mlp` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.
        ignores: `act` or `mlp_ratio` or both, if they change nothing in it, so that no trial is spent on them.

    Raises:
        InputError: The name is malformed or taken, or `ignores` has an unknown key.
    """
    return MLPS.decorator(name, options=options or {}, ignores=ignores)


def register_stem(name: str, *, options: Mapping[str, Any] | None = None) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec, channels, patch_size)`, which returns the module that turns images into tokens.

    It maps images [B, channels, H, W], padded to whole patches, to [B, *spec.map_size, spec.width].

    Args:
        name: The value of `model.stem` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.

    Raises:
        InputError: The name is malformed or taken.
    """
    return STEMS.decorator(name, options=options or {})


def register_downsample(name: str, *, options: Mapping[str, Any] | None = None) -> Callable[[Factory], Factory]:
    """Decorate `factory(spec, width)`, which returns the module between two stages.

    It maps [B, H, W, C] to [B, ⌈H/2⌉, ⌈W/2⌉, width]. `spec` is the earlier stage's, and `width` the later one's.

    Args:
        name: The value of `model.downsample` that selects it.
        options: Its own settings and their defaults. A study sets them under `model.options`; read `spec.options`.

    Raises:
        InputError: The name is malformed or taken.
    """
    return DOWNSAMPLES.decorator(name, options=options or {})
