"""The presets against the official implementations' figures, and the networks against timm's."""

import argparse
import copy
import re

import pytest
import safetensors.torch
import timm
import torch
from timm.models.vision_transformer import VisionTransformer

import ablate
from ablate.models.counting import count
from ablate.models.pretrained.weights import read_weights, weights_file
from ablate.models.windowed.pretrained import adapt, translate
from benchmarks.speed.peers import Shape, conv_swin_mlp, timm_swin

SMALL = Shape("small", 32, 2, 12, (2, 2, 2), (1, 2, 4), 4, 3)
VIT = {"block": "attention", "patch_size": 8, "embed_dim": 24, "depths": [3], "heads": 3}
VIT |= {"window_size": "global", "position": "absolute", "pool": "token"}


def randomised(net):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return net.eval()


@pytest.mark.parametrize(
    ("preset", "pixels", "params", "flops"),
    [
        ("swin_tiny", 224, 28_288_354, 4_490_566_656),
        ("swin_small", 224, 49_606_258, 8_740_875_264),
        ("swin_base", 224, 87_768_224, 15_430_946_816),
        ("swin_tiny_c24", 256, 28_306_432, 5_921_028_096),
        ("swin_mlp_tiny_c24", 256, 20_386_632, 4_026_906_624),
        ("swin_mlp_tiny_c12", 256, 21_152_072, 4_026_906_624),
        ("swin_mlp_tiny_c6", 256, 22_682_952, 4_026_906_624),
        ("swin_mlp_base", 224, 60_659_416, 10_412_086_144),
        ("vit_base_16", 224, 86_567_656, 17_563_828_224),
    ],
)
def test_costs_match_the_official_figures(preset, pixels, params, flops):
    cost = ablate.measure({"preset": preset}, image_size=pixels, channels=3, classes=1000)
    assert (cost.params, cost.flops) == (params, flops)


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_smaller_vits_have_timms_parameters(size):
    with torch.device("meta"):
        theirs = timm.create_model(f"vit_{size}_patch16_224")
    assert ablate.measure({"preset": f"vit_{size}_16"}).params == sum(p.numel() for p in theirs.parameters())


def test_any_key_overrides_a_preset():
    section = {"preset": "swin_tiny", "depths": [2, 2], "block": "spatial_mlp"}
    assert [stage.spec.heads for stage in ablate.build_model(section, 56).architecture.stages] == [3, 6]
    assert ablate.build_model(section | {"head_dim": 8}, 56).architecture.stages[1].spec.heads == 24


@pytest.mark.parametrize(
    ("section", "build"),
    [
        (SMALL.section("attention"), lambda: timm_swin(SMALL)),
        (SMALL.section("spatial_mlp"), lambda: conv_swin_mlp(SMALL)),
        (VIT, lambda: VisionTransformer(32, 8, num_classes=10, embed_dim=24, depth=3, num_heads=3)),
    ],
    ids=["swin", "swin_mlp", "vit"],
)
def test_logits_and_gradients_agree_with_the_peer(section, build, tmp_path):
    theirs, ours = randomised(build()), ablate.build_model(section, 32, 3, 10).eval()
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    ablate.load_weights(ours, tmp_path / "theirs.pth")
    images = torch.randn(3, 3, 32, 32)
    logits = [net(images) for net in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    for output in logits:
        output.square().mean().backward()
    gradients = translate({name: parameter.grad for name, parameter in theirs.named_parameters()})
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients, atol=1e-4, rtol=1e-4)


def test_the_pretrained_swin_tiny_gives_timms_logits():
    name = "timm/swin_tiny_patch4_window7_224.ms_in1k"
    try:
        weights_file(name)
    except ablate.InputError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    ours = ablate.load_weights(ablate.build_model({"preset": "swin_tiny"}), name).eval()
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)


def test_the_official_checkpoint_layout_loads(tmp_path):
    theirs, official = randomised(timm_swin(SMALL)), {"layers.0.blocks.1.attn_mask": torch.zeros(1)}
    for name, tensor in theirs.state_dict().items():
        name = re.sub(r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", name)
        official[name.replace("head.fc", "head")] = tensor
    torch.save({"model": official, "args": argparse.Namespace(lr=1)}, tmp_path / "official.pth")
    ours = ablate.load_weights(ablate.build_model(SMALL.section("attention"), 32, 3, 10), tmp_path / "official.pth")
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)


def test_a_checkpoint_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": {"x": torch.zeros(1)}, "extra": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(ablate.InputError, match="not a file of plain tensors"):
        read_weights(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def test_a_mismatch_names_the_tensors_and_changes_nothing():
    net = ablate.build_model({"depths": [2], "mlp_ratio": 2}, 16, 1, 10)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ablate.InputError, match=r"missing.*blocks\.1\.norm1.*another shape.*fc1\.weight \(\[96, 24\]"):
        ablate.load_weights(net, ablate.build_model({"depths": [1]}, 16, 1, 10).state_dict())
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_fine_tuning_keeps_the_features_and_gets_a_new_head(tmp_path):
    source = randomised(ablate.build_model({}, 32, 3, 10))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "ours.safetensors")
    net = ablate.build_model({"weights": str(tmp_path / "ours.safetensors")}, 32, 1, 10).eval()
    grey = torch.randn(2, 1, 32, 32)
    features = [n.stages(n.embedding(x)) for n, x in ((net, grey), (source, grey.repeat(1, 3, 1, 1)))]
    torch.testing.assert_close(*features, atol=1e-4, rtol=1e-4)
    assert not torch.equal(net.head.fc.weight, source.head.fc.weight)


def test_a_smaller_window_keeps_the_bias_of_each_offset():
    source, net = (ablate.build_model({"depths": [1], "window_size": side}, 32, 1, 2) for side in (4, 2))
    net.load_state_dict(adapt(net, source.state_dict()))
    large, small = (n.stages[0].blocks[0].mixer._bias() for n in (source, net))
    corner = [0, 1, 4, 5]
    assert torch.equal(small, large[:, corner][:, :, corner])


def test_vit_weights_fit_another_image_size():
    source, net = ablate.build_model(VIT, 32, 3, 10), ablate.build_model(VIT, (16, 48), 3, 5)
    net.load_state_dict(adapt(net, source.state_dict()))
    assert torch.equal(net.embedding.positions[0, 0], source.embedding.positions[0, 0])
    assert net(torch.randn(1, 3, 16, 48)).shape == (1, 5)


@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize("position", ["relative", "absolute", "both", "none"])
def test_only_a_position_encoding_tells_patches_apart(position, pool):
    net = randomised(ablate.build_model(VIT | {"position": position, "pool": pool}, 32, 1, 10)).double()
    images = torch.randn(1, 1, 32, 32, dtype=torch.float64)
    assert torch.allclose(net(images), net(images.roll(8, 2)), atol=1e-9) == (position == "none")
    cost = ablate.measure(VIT | {"position": position, "pool": pool}, 32, 1, 10)
    assert cost == count(net, images)[0]
