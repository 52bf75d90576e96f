import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from ablate import build_model
from ablate.models.windowed.pretrained import translate
from ablate.study.model import ModelSpec
from ablate.study.presets import PRESETS
from benchmarks.speed.peers import Shape, conv_swin_mlp, timm_swin

SWIN = Shape("", 32, 4, 48, (2, 2), (8, 16), 4, 0)
VIT = {"preset": "vit_tiny_16", "patch_size": 4, "embed_dim": 96, "depths": [2]}


def build(**model):
    torch.manual_seed(0)
    return build_model(model, 32, 3, 10)


@pytest.mark.parametrize("width", [8, 64])
def test_linear_layers_keep_the_size_of_their_input(width):
    for name, weight in build(embed_dim=width).named_parameters():
        if name.endswith(("fc1.weight", "fc2.weight", "reduction.weight", "fc.weight")):
            assert weight.square().sum(1).mean().item() == pytest.approx(1, abs=1e-4), name


def test_each_head_first_looks_at_a_different_neighbour():
    table = build(heads=4).stages[0].blocks[0].mixer.bias_table
    assert {divmod(row, 7) for row in table.argmax(0).tolist()} == {(2, 3), (4, 3), (3, 2), (3, 4)}


def test_the_published_start_differs_from_the_legacy_one_in_the_spatial_mlp_alone():
    official, legacy = (build(block="spatial_mlp", init=init).state_dict() for init in ("published", "conv_default"))
    for name, tensor in official.items():
        if name.endswith("mixer.weight"):
            assert tensor.std().item() == pytest.approx(0.02, rel=0.15)
        elif name.endswith("mixer.bias"):
            assert not tensor.any()
        else:
            assert torch.equal(tensor, legacy[name]), name


def official_swin_mlp():
    """Its start treats a Conv1d as it does a linear layer."""
    net = conv_swin_mlp(SWIN)
    for module in net.modules():
        if isinstance(module, nn.Conv1d):
            nn.init.trunc_normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)
    return net


def official_vit():
    """timm's copy of Google's start, which has three matrices where timm has one, and a class token of zeros."""
    net = VisionTransformer(32, 4, num_classes=10, embed_dim=96, depth=2, num_heads=3, weight_init="jax")
    nn.init.zeros_(net.cls_token)
    for block in net.blocks:
        for weight in block.attn.qkv.weight.detach().chunk(3):
            nn.init.xavier_uniform_(weight)
    return net


@pytest.mark.parametrize(
    ("section", "official"),
    [
        (SWIN.section("attention"), lambda: timm_swin(SWIN)),
        (SWIN.section("spatial_mlp"), official_swin_mlp),
        (VIT, official_vit),
    ],
    ids=["swin", "swin_mlp", "vit"],
)
def test_the_published_start_draws_each_tensor_as_the_official_code_does(section, official):
    ours = build(**section | {"init": "published"}).state_dict()
    theirs = translate(official().state_dict())
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        # Sorted values are quantiles, so this compares the shape of the distribution as well as its width.
        mine, expected = (each.flatten().sort().values for each in (tensor, theirs[name]))
        assert (mine - expected).square().mean().sqrt() <= 4 * expected.std() / len(mine) ** 0.5, name


def test_presets_ask_for_the_published_start():
    assert {ModelSpec(preset=name).init for name in PRESETS} == {"published"}


@pytest.mark.parametrize("change", [{"pool": "avg"}, {"pool": "avg", "window_size": 4}, {"position": "relative"}])
def test_an_ablation_of_a_vit_keeps_its_start(change):
    assert not build(**VIT | change).head.fc.weight.any()


@pytest.mark.parametrize(
    ("model", "checksum"),
    [
        ({"block": "attention"}, -7.236335),
        ({"block": "spatial_mlp"}, -9.464932),
        ({"depths": [2], "window_size": "global", "position": "both", "pool": "token"}, 2.481403),
    ],
)
def test_conv_default_draws_what_the_first_release_drew(model, checksum):
    values = nn.utils.parameters_to_vector(build(**model, init="conv_default").parameters()).detach().double()
    assert float(values @ torch.arange(len(values)).cos().double()) == pytest.approx(checksum, abs=1e-3)
