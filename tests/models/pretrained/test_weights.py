"""Checkpoints as people save them, against the logits of the code that saved them."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import hashlib
import json
import os
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.swin_transformer import SwinTransformer
from torch import nn

from ablate.console import diverted
from ablate.errors import InputError
from ablate.models.api import build_model, load_weights
from ablate.models.pretrained.weights import read_weights, unwrapped, weights_digest, without_prefix
from ablate.models.windowed.pretrained import adapt
from ablate.study.defaults import defaults_to_record, with_run_defaults
from tests.studies import ROOT, planner_for

SWIN = {"embed_dim": 8, "depths": [2, 2], "heads": [1, 2], "window_size": 2}
VIT = {"patch_size": 8, "embed_dim": 8, "depths": [2], "heads": 2, "window_size": "global"}
VIT |= {"position": "absolute", "pool": "token"}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def randomised(net, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return net.eval()


def swin(seed):
    return randomised(
        SwinTransformer(32, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=2, num_classes=3), seed
    )


NET, OTHER = swin(0), swin(1)
STATE, RAW = NET.state_dict(), OTHER.state_dict()


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def saved(folder, content, **options):
    torch.save(content, path := folder / "last.pth", **options)
    return path


def assert_gives(source, logits, section=SWIN):
    ours = load_weights(build_model(section, 32, 3, 3), source).eval()
    torch.testing.assert_close(ours(IMAGES), logits, atol=1e-4, rtol=0)


@dataclasses.dataclass
class Config:
    rate: float = 0.1


class CfgNode(dict):
    pass


def optimiser_state():
    optimiser = torch.optim.Adam(parameters := [nn.Parameter(torch.ones(2)) for _ in range(3)])
    sum(parameter.sum() for parameter in parameters).backward()
    optimiser.step()
    return optimiser.state_dict()


SAVED = {
    "tutorial": {"epoch": 3, "model_state_dict": STATE, "optimizer_state_dict": optimiser_state()},
    "any key": {"net": STATE, "loss": torch.tensor(0.3), "criterion": {"weight": torch.ones(3)}},
    "a tuple": (STATE, optimiser_state(), 3),
    "two keys deep": {"trainer": {"weights": prefixed("module.")}},
    "lightning": {"state_dict": prefixed("model._orig_mod.") | {"criterion.weight": torch.ones(3)}},
    "beside the tensors": STATE | {"epoch": 3, "best": torch.tensor(0.9)},
    "numpy": {"state_dict": STATE, "best": np.float64(0.9), "history": np.arange(3.0), "n": [np.int32(1)]},
    "random state": {"model": STATE, "numpy": np.random.get_state(), "torch": torch.get_rng_state()},
    "settings": {
        "model": STATE,
        "args": argparse.Namespace(out=Path("a")),
        "a": Config(),
        "types": [np.float32, uuid.UUID(int=1), decimal.Decimal(1)],
        "b": CfgNode(c=CfgNode(d=1)),
    },
    "history": {"model": STATE, "at": datetime.datetime(2020, 1, 1), "log": collections.defaultdict(list, a=[1])},
    "timm's ema": {"state_dict": RAW, "state_dict_ema": STATE},
    "torchvision's ema": {"model": RAW, "model_ema": prefixed("module.") | {"n_averaged": torch.tensor(5)}},
    "ema by prefix": {"state_dict": prefixed("net.", RAW) | prefixed("net_ema.module.")},
    "ema of some": {"model": RAW | {"norm.bias": STATE["norm.bias"]}, "ema": {"shadow": STATE | {"norm.bias": None}}},
    "no ema yet": {"model": STATE, "model_ema": None},
    "schema is no ema": {"model": STATE, "schema": RAW},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_checkpoint_saved_any_way_gives_the_logits_of_its_network(tmp_path, form):
    assert_gives(saved(tmp_path, SAVED[form]), NET(IMAGES))


@pytest.mark.parametrize("form", ["numpy", "settings", "history"])
def test_the_file_format_before_zip_loads_with_what_lies_beside_the_weights(tmp_path, form):
    assert_gives(saved(tmp_path, SAVED[form], _use_new_zipfile_serialization=False), NET(IMAGES))


@settings(max_examples=15)
@given(
    st.lists(st.text("bcdn_1", min_size=1, max_size=6), max_size=3), st.lists(st.text("bcd0", min_size=1), max_size=3)
)
def test_any_keys_and_any_prefix_are_seen_through(keys, prefix):
    content = prefixed("".join(f"{part}." for part in prefix))
    for key in keys:
        content = {key: content, "epoch": 1}
    assert_gives(content, NET(IMAGES))
    assert without_prefix(NET, unwrapped(content)).keys() == STATE.keys()


@pytest.mark.parametrize("form", ["timm's ema", "ema by prefix"])
def test_ema_weights_are_announced_and_can_be_declined(tmp_path, form):
    notices, path = [], saved(tmp_path, SAVED[form])
    with diverted(notices.append):
        read_weights(path)
    assert "EMA" in notices[0]
    assert_gives(f"{path}#{notices[0].rpartition('#')[2]}", OTHER(IMAGES))
    assert_gives(read_weights(path, ema=False), OTHER(IMAGES))


@pytest.mark.parametrize(
    "content", [{"student": RAW, "teacher": STATE}, {"model": prefixed("student.", RAW) | prefixed("teacher.")}]
)
def test_of_two_networks_the_user_chooses(tmp_path, content):
    path = saved(tmp_path, content)
    with pytest.raises(InputError, match=r"several networks: student, teacher.*#"):
        assert_gives(path, None)
    assert_gives(f"{path}#teacher", NET(IMAGES))
    digests = [weights_digest(f"{path}{part}") for part in ("", "#student", "#teacher")]
    assert len(set(digests)) == 3 and digests[0] == hashlib.sha256(path.read_bytes()).hexdigest()
    with pytest.raises(InputError, match="no part named 'pupil'"):
        read_weights(f"{path}#pupil")


def test_a_study_starts_from_the_part_that_it_names(tmp_path):
    path, planner = saved(tmp_path, SAVED["timm's ema"]), planner_for({})
    averaged, raw = (planner.load_weights(f"{path}{part}") for part in ("", "#state_dict"))
    assert torch.equal(averaged.state["norm.bias"], STATE["norm.bias"])
    assert torch.equal(raw.state["norm.bias"], RAW["norm.bias"]) and averaged.digest != raw.digest


def test_a_run_from_before_ema_weights_were_used_keeps_the_ordinary_ones(tmp_path):
    path = str(saved(tmp_path, SAVED["timm's ema"]))
    older = {key: value for key, value in defaults_to_record().items() if key != "model.ema"}
    for defaults, state in ((older, RAW), (defaults_to_record(), STATE)):
        planner = planner_for(with_run_defaults({}, defaults))
        assert torch.equal(planner.load_weights(path).state["norm.bias"], state["norm.bias"])
    with pytest.raises(InputError, match="cannot vary"):
        planner_for({"space": {"model.ema": {"choice": [True, False]}}})


DEEP_HEAD = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 7)).state_dict()
BODY = {name: tensor for name, tensor in STATE.items() if not name.startswith("head.")}


@pytest.mark.parametrize(
    "state",
    [
        BODY,
        BODY | prefixed("head.", DEEP_HEAD),
        BODY | prefixed("head.fc.", DEEP_HEAD),
        STATE | prefixed("my_output.", nn.Linear(16, 2).state_dict()),
        prefixed("backbone.", BODY) | prefixed("classifier.", DEEP_HEAD),
    ],
)
def test_fine_tuning_takes_the_features_from_under_any_head(state):
    net = build_model(SWIN, 32, 3, 4).eval()
    net.load_state_dict(adapt(net, state))
    features = net.head.norm(net.stages(net.embedding(IMAGES)))
    torch.testing.assert_close(features, NET.forward_features(IMAGES), atol=1e-4, rtol=0)


def test_a_prefix_is_removed_from_a_backbone_with_a_conv_stem():
    saved, loaded = (build_model(SWIN | {"stem": "conv"}, 32, 3, 10) for _ in range(2))
    load_weights(loaded, prefixed("model.", saved.state_dict()))
    assert torch.equal(loaded(IMAGES), saved(IMAGES))


def test_a_linear_head_of_any_name_loads_and_a_deeper_one_does_not():
    assert_gives(prefixed("backbone.", BODY) | prefixed("out.1.", NET.head.fc.state_dict()), NET(IMAGES))
    with pytest.raises(InputError, match="do not fit"):
        assert_gives(BODY | prefixed("head.", DEEP_HEAD), None)


@pytest.mark.parametrize("name", ["norm_pre.weight", "dist_token", "layers.0.blocks.0.gamma"])
def test_a_tensor_that_would_change_the_features_is_never_dropped(name):
    with pytest.raises(InputError, match="not in the model"):
        adapt(build_model(SWIN, 32, 3, 4), STATE | {name: torch.ones(8)})


@pytest.mark.parametrize(
    ("section", "build"),
    [
        (SWIN, lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [2, 2], num_classes=3)),
        (VIT, lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 8, 32, num_classes=3)),
    ],
)
def test_torchvisions_networks_give_their_logits(tmp_path, section, build):
    theirs = randomised(build())
    assert_gives(saved(tmp_path, theirs.state_dict()), theirs(IMAGES), section)


@pytest.mark.parametrize(("kind", "section"), [("Swin", SWIN), ("ViT", VIT | {"norm_eps": 1e-12})])
def test_the_networks_of_transformers_give_their_logits(kind, section):
    folder = ROOT / "tests" / "fixtures" / "transformers" / kind
    logits = torch.tensor(json.loads((folder / "logits.json").read_text()))
    for source in (folder, folder / "state_dict.pth"):
        assert_gives(source, logits, section)
    adapt(build_model(section, 32, 3, 4), read_weights(folder / "headless.pth"))


@pytest.mark.parametrize("call", [os.system, subprocess.Popen, eval, np.load, torch.load, Path.touch])
def test_no_function_in_a_file_is_called(tmp_path, call):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            command = f"touch {marker}"
            return call, ({eval: f"open('{marker}', 'w')", Path.touch: marker}.get(call, command),)

    with pytest.raises(InputError, match="would run"):
        read_weights(saved(tmp_path, {"model": STATE, "extra": Payload()}))
    assert not marker.exists()


class Marking:
    def __init__(self, path):
        Path(path).touch()


def test_a_class_beside_the_weights_is_read_as_a_blank_and_never_built(tmp_path):
    class Payload:
        def __reduce__(self):
            return Marking, (str(tmp_path / "ran"),)

    assert read_weights(saved(tmp_path, {"model": STATE, "extra": Payload()})).keys() == STATE.keys()
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_cannot_be_read_safely_gets_no_advice_to_run_it(tmp_path):
    with pytest.raises(InputError, match=r"Unsupported operand.*save the state dict alone"), pytest.warns(UserWarning):
        read_weights(saved(tmp_path, STATE, pickle_protocol=4))


def test_a_whole_pickled_model_is_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match=r"save model\.state_dict\(\)"):
        read_weights(saved(tmp_path, {"model": nn.Linear(2, 2), "optimizer": optimiser_state()}))
