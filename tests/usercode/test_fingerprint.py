"""Which edits change a fingerprint, in a file, in a notebook's cell, and in code with no source."""

import itertools
import linecache
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.registry import REFERENCES
from ablate.usercode.fingerprint import changed_names, fingerprint
from ablate.usercode.plugins import load_plugins, loaded_sources
from ablate.usercode.references import find_references

CODE = '''\
import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.functional import relu as act

HERE = Path(globals().get("__file__", "/cell/x.py")).parent
LOG, RNG = logging.getLogger(__name__), np.random.default_rng(5)
CHANCE, UNUSED = 0.3, 1
SIZES = {"small": {"width": 4}}
ARGS = SimpleNamespace(gain=1.5, epochs=3)
SCALE = torch.tensor([1.0, 2.0, 3.0])
CACHE, CALLS = {}, 0
halved, doubled = lambda x: x / 2, lambda x: x * 2
LEAKY = nn.LeakyReLU(0.01)
Norm = functools.partial(nn.BatchNorm1d, eps=1e-3)

@dataclass
class Config:
    noise: float = 0.25

def scaled_by(factor):
    def scale(x):
        return factor * x
    return scale

tripled = scaled_by(3)

@functools.cache
def norm(width, momentum=0.1):
    layer = Norm(width)
    layer.momentum = momentum
    return layer

class Base(nn.Module):
    floor = -9.0
    passes = 0

    @property
    def ceiling(self):
        return 9.0

class Frozen:
    def eval(self):
        return self.train(False)

class Net(Frozen, Base):
    """A network."""

    def __init__(self, size="small"):
        super().__init__()
        self.fc, self.norm = nn.Linear(3, SIZES[size]["width"]), norm(4)

    def forward(self, x):
        global CALLS
        CALLS += 1
        type(self).passes += 1
        Base.passes += 1
        CACHE[len(x)] = HERE
        LOG.debug(f"{CALLS:>4}")
        x = self.norm(self.fc(SCALE * x))
        if self.training and torch.rand(()) < CHANCE:
            x = x + Config().noise * RNG.normal()
        return LEAKY(act(tripled(halved(ARGS.gain * x)))).clamp(self.floor, self.ceiling)

    def summary(self):
        return 1

def other():
    return 2
'''
NUMBERS = itertools.count()


def fingerprint_of(code, place, trained=False):
    module, number = ModuleType("mine"), next(NUMBERS)
    file, sources = f"/folder{number}/mine.py" if place == "file" else f"<cell {number}>", {}
    if place == "file":
        module.__file__, sources = file, {file: code.encode()}
    elif place == "cell":
        linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file  # as IPython does
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mine", module)
        exec(compile(code, file, "exec"), vars(module))
        if trained:
            module.Net()(torch.ones(2, 3))
        return fingerprint([module.Net], sources)


def changes(old, new, place):
    assert old in CODE
    return changed_names(fingerprint_of(CODE, place), fingerprint_of(CODE.replace(old, new, 1), place))


@pytest.mark.parametrize("place", ["file", "cell", "no source"])
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("= 0.3,", "= 0.9,", "CHANCE"),
        ("x = x +", "x = x.detach() +", "Net.forward"),
        ("momentum=0.1", "momentum=0.5", "norm"),
        ("eps=1e-3", "eps=1e-4", "Norm"),
        ("def summary", "def no_weight_decay", "Net"),
        ("def summary", "def lr_factors", "Net"),
        ("def summary", "def extra_flops", "Net"),
        ("def summary", "def train", "Net"),
        ("relu as", "relu6 as", "act"),
        ('"width": 4', '"width": 5', "SIZES"),
        ("gain=1.5", "gain=2.5", "ARGS.gain"),
        ("2.0, 3.0", "2.0, 3.5", "SCALE"),
        ("x / 2", "x / 4", "halved"),
        ("0.01", "0.02", "LEAKY"),
        ("0.25", "0.75", "Config.noise"),
        ("scaled_by(3)", "scaled_by(4)", "tripled"),
        ("train(False)", "train(True)", "Frozen.eval"),
        ("-9.0", "-8.0", "Base.floor"),
        ("return 9.0", "return 8.0", "Base.ceiling"),
    ],
)
def test_an_edit_to_what_is_used_is_named(old, new, name, place):
    names = changes(old, new, place)
    assert names and all(each.startswith(f"mine.{name}") for each in names)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("rng(5)", "rng(6)", "mine.RNG"),
        ("passes = 0", "passes = 9", "mine.Base.passes"),
        ("{}, 0", "{}, 100", "mine.CALLS"),
        ("def other", "nn.Linear.reset_parameters.note = 1\ndef other", "what mine sets in torch or timm"),
    ],
)
def test_a_file_also_shows_how_state_starts(old, new, name, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear.reset_parameters, "note", 0, raising=False)
    assert name in changes(old, new, "file")


@pytest.mark.parametrize("place", ["file", "cell"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""A network."""', '"""Tidied."""  # at last'),
        (
            "def forward(self, x):",
            'def forward(\n        self, x: torch.Tensor\n    ) -> torch.Tensor:\n        """Go."""',
        ),
        ('["width"]', "[ ('width') ]"),
        ("0.3, 1", "3e-1, 2"),
        ("return 1", "return 7"),
        ("return 2", "return 7\nclass Wide(Net):\n    floor = 0"),
        ("x * 2", "x * 7"),
        ("epochs=3", "epochs=30"),
        ('{"small"', '{"large": {"width": 9}, "small"'),
        ('size="small"', 'size="small", unused=0'),
        ("    def summary", "    def extra_repr(self):\n        return 'mine'\n\n    def summary"),
    ],
)
def test_an_edit_to_anything_else_is_free(old, new, place):
    assert changes(old, new, place) == []


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, CODE.count("\n")), st.sampled_from(["", "# if x:", "   "])), max_size=8))
def test_neither_layout_nor_folder_nor_training_changes_it(insertions):
    lines = CODE.splitlines()
    for at, line in insertions:
        lines.insert(at, line)
    old, new = fingerprint_of(CODE, "file"), fingerprint_of("\r\n".join(lines), "file", trained=True)
    assert old.items() <= new.items()


def test_it_is_the_same_in_every_python():
    assert fingerprint_of(CODE, "file")["mine.Net.forward"] == "c8515cb332e1"


@pytest.mark.parametrize(
    "lookup",
    [
        "__import__('importlib').import_module('parts').chance()",
        "globals()['ch' + name]()",
        "getattr(parts, 'ch' + name)()",
        "dict(**vars(settings))",
    ],
)
def test_a_name_that_is_looked_up_as_it_runs_is_followed(lookup, monkeypatch):
    def with_chance(value):
        monkeypatch.setitem(sys.modules, "parts", parts := ModuleType("parts"))
        exec(f"def chance(): return {value}", vars(parts))
        scope = {"__name__": "mine", "parts": parts, "chance": parts.chance, "settings": SimpleNamespace(p=value)}
        exec(compile(code := f"def make(name): return {lookup}", "/mine.py", "exec"), scope)
        return fingerprint([scope["make"]], {"/mine.py": code.encode()})

    assert changed_names(with_chance(0.3), with_chance(0.9)) and with_chance(0.3) == with_chance(0.3)


@pytest.mark.parametrize(
    ("helper", "use"),
    [
        ("P = VALUE\ncoin = torch.distributions.Bernoulli(P)", "coin.sample()"),
        ("coins = {'a': torch.distributions.Bernoulli(VALUE)}", "coins['a'].sample()"),
        ("def toss(coin=torch.distributions.Bernoulli(VALUE)): return coin.sample()", "toss()"),
        ("def first(): return [VALUE]\nrates = first()", "rates.append(0)"),
        ("class Config(__import__('pydantic').BaseModel):\n    p: float = VALUE", "Config().p"),
        ("@singledispatch\ndef f(x): pass\n@f.register\ndef _(x: int): return VALUE", "f(1)"),
        (
            "class A:\n    f = singledispatchmethod(max)\n    @f.register\n    def _(a, x: int): return VALUE",
            "A().f(1)",
        ),
        ("class A:\n    f = partialmethod(max, VALUE)", "A().f()"),
        ("class F(torch.autograd.Function):\n    def backward(ctx, x): return x * VALUE\nflip = F.apply", "flip(1)"),
        ("class Rate(Enum):\n    high = VALUE", "max(rate.value for rate in Rate)"),
        ("class Size(Enum):\n    small = 1\n    def rate(self): return VALUE\nSIZE = Size.small", "SIZE.rate()"),
        ("class Config(NamedTuple):\n    def rate(self): return VALUE\nCONFIG = Config()", "CONFIG.rate()"),
        ("def gain(): pass\ngain.p = VALUE", "gain.p"),
        ("torch.nn.GELU.forward = lambda self, x: x * VALUE", "0"),
        ("def patch(): setattr(torch.nn.GELU, 'forward', lambda self, x: x * VALUE)\npatch()", "0"),
        ("torch.nn.GELU.forward = partialmethod(max, VALUE)", "0"),
    ],
)
def test_a_value_in_a_helper_is_followed_however_it_is_held(helper, use, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.GELU, "forward", torch.nn.GELU.forward)
    (tmp_path / "net.py").write_text(f"from helper import *\ndef make(): return {use}")
    imports = "import torch\nfrom enum import Enum\nfrom functools import *\nfrom typing import NamedTuple\n"

    def with_value(value):
        (tmp_path / "helper.py").write_text(imports + helper.replace("VALUE", value))
        load_plugins(find_references(["net.py:make"], [tmp_path]))
        return fingerprint([REFERENCES["net.py:make"].factory], loaded_sources())

    assert changed_names(with_value("0.3"), with_value("0.9")) and with_value("0.3") == with_value("3e-1")
