"""timm's models and users' own: counted, checked, and started from checkpoints."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import nn

import ablate
from ablate.models.counting import count
from ablate.models.families import architecture_of
from ablate.models.family import DataShape
from ablate.models.timm import Timm
from ablate.plan.loading import load_study
from ablate.plan.survey import survey
from ablate.study.model import ModelSpec
from ablate.usercode.references import registered_reference
from tests.execution.made_up import pretend_run
from tests.studies import planner_for, study

# Millions of parameters and billions of multiply-accumulates at 224 px, as timm's own benchmark results list them.
# timm's profiler adds a few operations for each normalised value, which is why its figures are never the lower ones.
PUBLISHED = {
    "resnet34": (21.8, 3.67),
    "seresnet18": (11.78, 1.82),
    "regnetx_016": (9.19, 1.62),
    "repvgg_a0": (9.11, 1.52),
    "dla34": (15.74, 3.07),
    "mobilenetv1_100": (4.23, 0.58),
    "convnext_pico": (9.05, 1.37),
    "vit_small_patch16_224": (22.05, 4.61),
    "pit_s_224": (23.46, 2.88),
    "levit_256": (18.89, 1.13),
    "mixer_s16_224": (18.53, 3.79),
    "resmlp_12_224": (15.35, 3.01),
}
NET = """\
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, in_chans=3, width=4, sizes=(1, 2), side=16, extra=False):
        super().__init__()
        self.sizes, self.extra = (0,) + sizes, extra
        self.conv, self.fc = nn.Conv2d(in_chans, width, 1), nn.Linear(width * side * side, num_classes)

    def forward(self, x):
        logits = self.fc(self.conv(x).flatten(1))
        return (x,) if self.extra and self.training else logits

def fixed():
    return Net(1000, 1)
"""
VIT = {"embed_dim": 8, "depth": 1, "num_heads": 2, "patch_size": 4}
OURS = {"preset": "vit_tiny_16", "embed_dim": 8, "depths": [1], "heads": 2, "patch_size": 4, "mlp_ratio": 3}


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "flops"), [("resnet18", 1_814_073_344), ("convnext_tiny", 4_455_531_264)])
def test_the_count_is_exact(name, flops):
    assert ablate.measure({"timm": name}, 224, 3, 1000).flops == flops


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_count_agrees_with_timms_published_figures(name):
    cost, (params, flops) = ablate.measure({"timm": name}), PUBLISHED[name]
    assert (round(cost.params / 1e6, 2), cost.uncounted) == (params, ())
    assert cost.flops / 1e9 == pytest.approx(flops, rel=0.02)


def test_a_factory_gets_what_its_signature_names(here):
    net = ablate.build_model({"factory": "nets.py:Net", "args": {"width": 5, "sizes": [7]}}, 16, 1, 3)
    assert (type(net).__name__, net.conv.weight.shape[:2], net.fc.out_features, net.sizes) == ("Net", (5, 1), 3, (0, 7))
    assert ablate.measure({"factory": "nets:Net"}, 16, 1, 3).flops == 256 * 4 + 256 * 4 * 3
    same = [{"factory": "nets:Net"}, {"factory": "nets.py:Net", "args": {"width": 4, "sizes": [1, 2]}}]
    assert architecture_of(same[0], 16, 1, 3) == architecture_of(same[1], 16, 1, 3)


class Wide(nn.Module):
    """Large enough to be counted without its weights. It has `(16 + 2) * width + width²` FLOPs."""

    def __init__(self, width, between):
        super().__init__()
        self.first, self.square, self.fc = nn.Linear(16, width), nn.Linear(width, width), nn.Linear(width, 2)
        self.twin, self.between = self.square, between

    def forward(self, x):
        return self.fc(self.between(self.square(self.first(x.flatten(1)))))


def counts_of(factory, *changes):
    reference = registered_reference(factory)
    return [architecture_of({"factory": reference, "args": args}, 4, 1, 2).count() for args in changes]


@pytest.mark.parametrize(
    ("between", "needs_values"),
    [(nn.LayerNorm, False), (lambda width: lambda x: x * x.max().item(), True)],
    ids=["shapes suffice", "needs values"],
)
def test_after_one_large_network_the_rest_are_counted_without_weights_if_they_allow_it(between, needs_values):
    real, widths = [], [1500, 1501, 1502]

    def factory(width):
        net = Wide(width, between(width))
        if not net.fc.weight.is_meta:
            real.append(width)
        return net

    counts = counts_of(factory, *({"width": width} for width in widths))
    assert [each.flops for each in counts] == [18 * width + width**2 for width in widths]
    assert counts[-1].params == sum(p.numel() for p in Wide(1502, between(1502)).parameters())
    assert real == (widths if needs_values else widths[:1])


@pytest.mark.parametrize("kept", ["a layer", "a tensor", "a tensor on the input's device"])
def test_what_a_factory_keeps_for_later_networks_never_loses_its_values(kept):
    cache = {}

    def factory(width):
        if kept == "a layer":
            return Wide(width, cache.setdefault(width, nn.LayerNorm(width)))
        if kept == "a tensor":
            cache.setdefault(width, torch.ones(width))
        return Wide(width, lambda x: x * cache.setdefault(width, torch.ones(width, device=x.device)))

    counts_of(factory, {"width": 1500}, {"width": 1501})
    assert factory(1501)(torch.ones(1, 16)).isfinite().all().item()


def test_a_large_network_that_draws_or_has_other_layers_is_counted_with_its_weights():
    def factory(width, drop=0.1, kind="plain"):
        lstm = nn.LSTM(width, 1) if kind == "lstm" else None
        net = Wide(width, lambda x: F.dropout(x, drop, drop > 0.2) + (lstm(x)[0] if lstm else 0))
        net.lstm = lstm
        return net

    plain, noisy, recurrent = counts_of(factory, *({"width": 1500} | a for a in ({}, {"drop": 0.5}, {"kind": "lstm"})))
    assert not plain.random_in_eval and "differ in eval mode" in noisy.random_in_eval
    real, _ = count(factory(1500, kind="lstm"), torch.ones(1, 1, 4, 4))
    assert (recurrent.flops, recurrent.uncounted) == (real.flops, real.uncounted)


def test_lazy_layers_and_installed_factories_work():
    assert ablate.measure({"factory": lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(2))}, 4, 1, 2).params == 34
    section = {"factory": "torchvision.models:squeezenet1_1", "args": {"num_classes": 2}}
    assert ablate.build_model(section, 32, 3, 2)(torch.randn(1, 3, 32, 32)).shape == (1, 2)


def test_a_train_method_that_returns_nothing_is_named():
    class Frozen(nn.Linear):
        def train(self, mode=True):
            super().train(mode)

    with pytest.raises(ablate.InputError, match="returns None; end it with `return self`"):
        ablate.measure({"factory": lambda: Frozen(4, 2)}, 4, 1, 2)


def test_an_argument_that_a_model_refuses_is_bad_input_in_python_too():
    with pytest.raises(ablate.InputError, match=r"model.timm: test_resnet cannot be built: .*'widht'"):
        ablate.build_model({"timm": "test_resnet", "args": {"widht": 1}})


def test_a_layer_that_every_network_shares_is_refused_before_training(here):
    Path("kept.py").write_text(
        "from torch import nn\nHEAD = nn.Linear(256, 10)\ndef net():\n    return nn.Sequential(nn.Flatten(), HEAD)\n"
    )
    with pytest.raises(ablate.InputError, match=r"model.factory: .*has the same 1.weight, so trials would share it"):
        survey(planner_for({"data": {"image_size": 16}, "model": {"factory": "kept.py:net"}}))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"args": {"side": 8}}, r"model.factory: .*does not run on images of 1×16×16: .*\(nets.py, line 10: logits = "),
        ({"args": {"width": -1}}, r"cannot be built: .*nets.py, line 7"),
        ({"args": {"extra": True}}, r"does not train .*returns the shape \[2, 1, 16, 16\]"),
        ({"args": {"widht": 1}}, "model.args.widht: .*did you mean width"),
        ({"factory": "nets.py:fixed"}, r"\[1, 1000\], and not \[batch, classes\]"),
        ({"factory": "nets.py:Nett"}, "did you mean Net"),
        ({"factory": "absent.py:Net"}, "there is no file"),
        ({"factory": "os:system"}, "Python's own modules"),
        ({"norm": "rms"}, "model.norm: is a key of the windowed backbone"),
        ({"factory": None, "pretrained": True}, "model.pretrained: needs `model.timm` or `model.factory`"),
        ({"timm": "resnet18"}, "not both"),
        ({"factory": None, "timm": "resnet81"}, "did you mean resnet18"),
        ({"factory": None, "timm": "test_vit", "args": {"checkpoint_path": "x"}}, "model.args.checkpoint_path"),
        ({"factory": None, "timm": "test_vit", "args": {"dpeth": 1}}, "cannot be built: TypeError.*dpeth"),
    ],
)
def test_a_fault_is_named_in_one_line(here, model, message):
    with pytest.raises(ablate.InputError, match=message) as error:
        survey(planner_for({"data": {"image_size": 16}, "model": {"factory": "nets.py:Net"} | model}))
    assert "\n" not in str(error.value)


def test_a_misspelt_timm_model_is_no_point_to_leave_out():
    with pytest.raises(ablate.InputError, match=r"space.model.timm: .*did you mean convnext_atto"):
        load_study({"space": {"model.timm": {"choice": ["resnet18", "convnext_ato"]}}})


def test_the_input_size_is_what_any_family_sees():
    for section in ({}, {"timm": "test_vit", "args": VIT}):
        assert ablate.measure(section | {"input_size": 16}, 40) == ablate.measure(section, 16)
        net, images = ablate.build_model(section | {"input_size": 16}, 40).eval(), torch.randn(2, 3, 40, 40)
        torch.testing.assert_close(net(images), net(F.interpolate(images, 16, mode="bilinear", antialias=True)))


@pytest.fixture
def saved(tmp_path):
    """A small ViT, as timm saves one for the hub."""
    net = timm.create_model("test_vit", img_size=16, num_classes=5, **VIT, init_values=None).eval()
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "model_args": VIT, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return net, str(tmp_path)


def test_a_checkpoint_brings_its_normalisation_unless_the_study_says_otherwise(saved):
    planner = planner_for({"data": {"image_size": 16}, "model": OURS | {"weights": saved[1]}})
    own, data = planner.candidate({}), planner.candidate({"model.normalise": "data"})
    assert (own.model.normalise, data.model.normalise) == ({"mean": [0.5], "std": [0.25]}, "data")
    assert data.key != own.key == planner.candidate({"model.normalise": {"mean": 0.5, "std": 0.25}}).key


def test_a_run_from_before_that_keeps_the_datas_normalisation(saved, images, tmp_path):
    content, out = study(images, ablation={"arms": {"flip": {"train.flip": True}}, "seeds": 1}), tmp_path / "run"
    content["model"] = OURS | {"weights": saved[1]}
    old = pretend_run(content, out, overrides=["model.normalise=data"]).records
    for file in (out / "run.json", *out.glob("trials/*.json")):
        file.write_text(re.sub(r'"(model\.)?normalise": "\w+",', "", file.read_text()))
    new = pretend_run(content, out, overrides=["ablation.seeds=2"]).records
    assert new[:2] == old and [(r.key, r.model["normalise"]) for r in new[2:]] == [(r.key, "data") for r in old]


def test_heads_that_contradict_the_config_are_refused(saved):
    message = "config says heads: 2, and the model has 4"
    as_timms = {"timm": "test_vit", "args": VIT | {"num_heads": 4, "init_values": 0}}
    for model in (OURS | {"heads": 4}, as_timms):
        with pytest.raises(ablate.InputError, match=message):
            planner_for({"data": {"image_size": 16}, "model": model | {"weights": saved[1]}}).candidate({})
    with pytest.raises(ablate.InputError, match=message):
        ablate.load_weights(ablate.build_model(OURS | {"heads": 4}, 16, 3, 5), saved[1])


def test_a_timm_model_takes_weights_for_other_images_but_never_half_of_them(saved):
    section = {"timm": "test_vit", "args": VIT | {"init_values": 0}, "weights": saved[1]}
    net, grey = ablate.build_model(section, 16, 1, 5).eval(), torch.randn(2, 1, 16, 16)
    torch.testing.assert_close(net.forward_features(grey), saved[0].forward_features(grey.repeat(1, 3, 1, 1)))
    assert not torch.equal(net.head.weight, saved[0].head.weight)
    assert ablate.build_model(section, 24, 3, 2).pos_embed.shape == (1, 37, 8)
    with pytest.raises(ablate.InputError, match=r"missing from the weights: blocks\.1"):
        ablate.build_model(section | {"args": section["args"] | {"depth": 2}}, 16, 3, 2)


def test_a_factory_takes_weights_with_a_new_head(here):
    source = ablate.build_model({"factory": "nets.py:Net"}, 16, 3, 5)
    torch.save({"state_dict": {f"model.{name}": tensor for name, tensor in source.state_dict().items()}}, "last.pth")
    net = ablate.build_model({"factory": "nets.py:Net", "weights": "last.pth"}, 16, 3, 2)
    assert torch.equal(net.conv.weight, source.conv.weight) and net.fc.out_features == 2


def test_pretrained_is_timms_own_network_with_its_normalisation():
    try:
        theirs = timm.create_model("resnet18", pretrained=True).eval()
    except Exception:
        pytest.skip("needs the Hugging Face hub")
    section, images = {"timm": "resnet18", "pretrained": True}, torch.randn(1, 3, 64, 64)
    assert torch.equal(ablate.build_model(section, 64).eval()(images), theirs(images))
    planned = planner_for({"model": section}, channels=3).candidate({}).model
    assert planned.normalise == {part: list(theirs.pretrained_cfg[part]) for part in ("mean", "std")}


def test_a_checkpoint_without_batch_norms_counters_loads_as_in_torch(tmp_path):
    source, theirs, ours = (timm.create_model("test_resnet", num_classes=3) for _ in range(3))
    source(images := torch.randn(4, 3, 32, 32))
    state = {name: tensor for name, tensor in source.state_dict().items() if "num_batches_tracked" not in name}
    torch.save(state, file := tmp_path / "old.pth")
    theirs.load_state_dict(state)
    torch.testing.assert_close(ablate.load_weights(ours, file).state_dict(), theirs.state_dict())
    tuned = ablate.build_model({"timm": "test_resnet", "weights": str(file)}, 32, 3, 3)
    torch.testing.assert_close(tuned.eval().forward_features(images), theirs.eval().forward_features(images))
    del state["bn1.running_mean"]
    with pytest.raises(ablate.InputError, match=r"missing from the weights: bn1\.running_mean$"):
        ablate.load_weights(ours, state)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("xception", "timm:legacy_xception"),
        ("xception.tf_in1k", "timm:legacy_xception"),
        ("ssl_resnet18", "timm/resnet18.fb_ssl_yfcc100m_ft_in1k"),
    ],
)
def test_a_model_that_timm_has_renamed_has_its_weights_and_keeps_its_name(name, weights):
    architecture = Timm.resolve(ModelSpec(timm=name, pretrained=True), DataShape((64, 64), 3, 5))
    assert (architecture.name, architecture.published_weights()) == (name.partition(".")[0], weights)


def test_weights_that_timm_keeps_off_the_hub_come_from_its_url(tmp_path, monkeypatch):
    theirs = timm.create_model("test_resnet", num_classes=1000).eval()
    torch.save(theirs.state_dict(), file := tmp_path / "published.pth")
    config = replace(timm.get_pretrained_cfg("test_resnet"), hf_hub_id=None, url=file.as_uri(), mean=(0.1, 0.2, 0.3))
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_resnet", config)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    section, images = {"timm": "test_resnet", "pretrained": True}, torch.randn(1, 3, 32, 32)
    assert torch.equal(ablate.build_model(section, 32).eval()(images), theirs(images))
    file.unlink()
    assert planner_for({"model": section}, channels=3).candidate({}).model.normalise["mean"] == [0.1, 0.2, 0.3]
