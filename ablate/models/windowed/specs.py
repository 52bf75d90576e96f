"""A resolved model: every setting is explicit, and settings that change nothing are gone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ablate.registry import ACTS, BLOCKS, DOWNSAMPLES, MLPS, NORMS, SHIFTS, STEMS, Entry
from ablate.study.values import Size


class Options(Mapping[str, Any]):
    """A plugin's own settings, frozen so that they can be part of a cache key."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(sorted((values or {}).items()))

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """The settings of one block, as a plugin's factory gets them.

    Attributes:
        block: The block's registered name.
        width: The channels of each token, C.
        map_size: The height and width of the stage's map, in tokens.
        heads: The number of heads, which divides `width`. 1 if the block ignores `heads`.
        window: The height and width of a window, in tokens, after shrinking to the map.
        shift: The shift's name, or "none" in a block that does not shift.
        mlp_width: The MLP's hidden width.
        relative_position: Whether the study asks for a relative position bias.
        class_token: Whether a class token precedes the map's tokens.
        drop_path: This block's rate of stochastic depth.
        norm_eps: The norms' epsilon.
        options: The values of the options that this stage's plugins declare, by name.
        norm: The norm's name. `build_norm(spec)` builds it.
        act: The activation's name. `build_act(spec)` builds it.
        mlp: The MLP's name.
        layer_scale: The initial value of each branch's learned factor, or None for no factor.
        stage: The stage's number, from 0.
    """

    block: str
    width: int
    map_size: Size
    heads: int
    window: Size
    shift: str
    mlp_width: int
    relative_position: bool = False
    class_token: bool = False
    drop_path: float = 0.0
    norm_eps: float = 1e-5
    options: Options = field(default_factory=Options)
    norm: str = "layer"
    act: str = "gelu"
    mlp: str = "plain"
    layer_scale: float | None = None
    stage: int = 0

    @property
    def parts(self) -> list[Entry]:
        return [SHIFTS[self.shift], NORMS[self.norm], ACTS[self.act], MLPS[self.mlp], BLOCKS[self.block]]

    @property
    def window_tokens(self) -> int:
        """N, the tokens in a window, with any class token."""
        return self.window[0] * self.window[1] + self.class_token

    @property
    def offset(self) -> Size:
        """Half a window along each axis that holds more than one window."""
        rows, columns = (m // 2 if size > m else 0 for size, m in zip(self.map_size, self.window, strict=True))
        return rows, columns

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """[H, W, C]. With a class token the map arrives as one row, the token first."""
        if self.class_token:
            return 1, self.window_tokens, self.width
        return *self.map_size, self.width


@dataclass(frozen=True)
class Stage:
    """`depth` blocks like `spec`, of which every second one shifts."""

    spec: BlockSpec
    depth: int


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """Equal specs are the same network."""

    image_size: Size
    channels: int
    classes: int
    patch_size: int
    stages: tuple[Stage, ...]
    absolute_position: bool
    embed_norm: bool
    drop_path: float
    init: str = "conv_default"
    stem: str = "patch"
    downsample: str = "merge"

    @property
    def is_vit(self) -> bool:
        """Judged by what an ablation of the pooling, the window or the positions leaves alone."""
        return len(self.stages) == 1 and not self.embed_norm

    @property
    def attention_heads(self) -> list[int | None]:
        return [stage.spec.heads if stage.spec.block == "attention" else None for stage in self.stages]

    @property
    def parts(self) -> list[Entry]:
        return [STEMS[self.stem], DOWNSAMPLES[self.downsample], *(p for stage in self.stages for p in stage.spec.parts)]

    @property
    def class_token(self) -> bool:
        return self.stages[0].spec.class_token
