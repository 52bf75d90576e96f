"""The initial weights, by `model.init`.

The layers' constructors draw `conv_default`. `scaled` and `published` redraw some, and leave a plugin's layers alone.
"""

import math

import torch
from torch import Tensor, nn

from ablate.models.windowed.backbone import Backbone, Head, PatchEmbedding
from ablate.models.windowed.block import Mlp
from ablate.models.windowed.downsampling import Downsample
from ablate.models.windowed.mixers.attention import Attention
from ablate.models.windowed.mixers.spatial_mlp import SpatialMlp
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.stems import Patches

ATTENTION_GAIN = 1 / 3  # of the queries, keys and output
SPATIAL_MLP_GAIN = 0.1
MEAN_COLOUR_GAIN = 0.1
POSITION_STD = 1 / 3
TRUNCATED_STD = 0.87962566  # of a standard normal that is truncated at -2 and 2


@torch.no_grad()
def published(net: Backbone) -> None:
    """As the official Swin and Swin-MLP, whose truncation at 100 σ changes nothing, or as the official ViT."""
    if net.architecture.is_vit:
        _published_vit(net)
    for module in net.modules():
        if isinstance(module, SpatialMlp):
            module.weight.normal_(std=0.02)
            module.bias.zero_()


def _published_vit(net: Backbone) -> None:
    """Google's initialisation. timm's ViT has Swin's by default."""
    zeros = [net.embedding.class_token, net.head.fc.weight]
    if isinstance(patches := net.embedding.proj, Patches):
        std = patches.weight[0].numel() ** -0.5 / TRUNCATED_STD
        nn.init.trunc_normal_(patches.weight, std=std, a=-2 * std, b=2 * std)
        zeros.append(patches.bias)
    for tensor in zeros:
        if tensor is not None:
            tensor.zero_()
    for module in net.modules():
        if isinstance(module, Attention):
            for weight in (*module.qkv.weight.chunk(3), module.proj.weight):
                nn.init.xavier_uniform_(weight)
        elif isinstance(module, Mlp):
            for layer in (module.fc1, module.fc2):
                nn.init.xavier_uniform_(layer.weight)
                layer.bias.normal_(std=1e-6)


@torch.no_grad()
def scaled(net: Backbone) -> None:
    """Linear layers keep the size of their input at any width, mixers add little, and attention looks nearby."""
    _embedding(net.embedding)
    for stage, layers in zip(net.architecture.stages, net.stages, strict=True):
        attentions = [module for module in layers.modules() if isinstance(module, Attention)]
        for index, attention in enumerate(attentions):
            _attention(attention, stage.spec, index)
    for module in net.modules():
        if isinstance(module, SpatialMlp):
            module.weight.normal_(std=SPATIAL_MLP_GAIN / math.sqrt(module.weight.shape[-1]))
            module.bias.zero_()
        elif isinstance(module, Mlp | Downsample | Head):
            for layer in module.children():
                if isinstance(layer, nn.Linear):
                    _orthogonal(layer.weight)


def _orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    """Entries of standard deviation gain / sqrt(fan-in), with all singular values equal."""
    rows, columns = weight.shape
    nn.init.orthogonal_(weight, gain * math.sqrt(max(rows / columns, 1)))


def _embedding(embedding: PatchEmbedding) -> None:
    # Most of a patch's variance is in its mean colour, which would drown the edges.
    if isinstance(embedding.proj, Patches) and embedding.proj.stride != (1, 1):
        filters = embedding.proj.weight
        filters.sub_(filters.mean((2, 3), keepdim=True), alpha=1 - MEAN_COLOUR_GAIN)
    if embedding.positions is not None:
        embedding.positions.normal_(std=POSITION_STD)


def _attention(attention: Attention, spec: BlockSpec, index: int) -> None:
    queries, keys, values = attention.qkv.weight.chunk(3)
    _orthogonal(queries, ATTENTION_GAIN)  # so that the position bias, and not chance, decides where a head first looks
    _orthogonal(keys, ATTENTION_GAIN)
    _orthogonal(values)
    # Mimetic initialisation (Trockman and Kolter, 2023): the block subtracts what it attends to, like an edge filter.
    attention.proj.weight.copy_(-ATTENTION_GAIN * values.T)
    if attention.positions is not None:
        bias = _local_bias(spec, index)
        attention.bias_table[: len(bias)] = bias  # a class token's rows, which follow, stay near zero


def _local_bias(spec: BlockSpec, index: int) -> Tensor:
    """[offsets, heads]: each head looks one token away in its own direction, and the next block's look between them."""
    angles = (torch.arange(spec.heads) + index / 2) * (2 * math.pi / spec.heads)
    rows, columns = (torch.arange(1 - side, side) for side in spec.window)
    squared_distance = (rows[:, None, None] - angles.sin()) ** 2 + (columns[:, None] - angles.cos()) ** 2
    # Without a floor, distant tokens would get no gradient, and a large window would act as a small one for good.
    return -squared_distance.flatten(0, 1).clamp(max=2 * math.log(spec.window_tokens))


def initialise(net: Backbone) -> None:
    """Give a newly built network the initial weights that its architecture names."""
    if net.architecture.init != "conv_default" and not net.head.fc.weight.is_meta:
        {"scaled": scaled, "published": published}[net.architecture.init](net)
