import pytest

from ablate.errors import InputError
from ablate.report.figures.scatter import scatter_of
from ablate.store.folder import Snapshot
from tests import fake_runs as fake


def test_an_overlay_needs_the_same_data_and_the_same_measurement():
    timed = fake.timed(fake.search(4), lambda record: 1)
    assert [name for name, _ in scatter_of({"a": timed, "b": fake.search(4, seed=1)}).legend] == ["a", "b"]
    with pytest.raises(InputError, match="a and b used different data"):
        scatter_of({"a": timed, "b": fake.search(4, fingerprint="other")})
    with pytest.raises(InputError, match="b has no measurement"):
        scatter_of({"a": timed, "b": fake.search(4)}, "latency")


def legend_of(*factors):
    records = [fake.record(trial, factors=each) for trial, each in enumerate(factors)]
    scatter = scatter_of({"": Snapshot(fake.manifest(factors=list(factors[0])), records)})
    return [name for name, _ in scatter.legend], {(p.marker.colour, p.marker.symbol) for p in scatter.points}


def test_colour_and_symbol_follow_what_varies():
    fixed = {"model.block": "attention"}
    kinds = [fixed | {"model.embed_dim": d, "train.flip": f} for d in (16, 8) for f in (True, False)]
    names, looks = legend_of(*kinds)
    assert (names, len(looks)) == (["flip: true", "flip: false", "embed_dim: 8", "embed_dim: 16"], 4)
    names, looks = legend_of(*({"train.lr": n / 1000} for n in range(1, 10)))
    assert (names, len(looks)) == (["lr: 0.001 to 0.003", "lr: 0.004 to 0.006", "lr: 0.007 to 0.009"], 3)
    assert len(legend_of(*({"model.act": f"act{n}", "train.flip": n < 3} for n in range(12)))[1]) == 12
    assert legend_of({"model.kernel": None}, {"model.kernel": 3})[0] == ["kernel: 3", "kernel: not set"]
    assert legend_of(fixed, fixed)[0] == []
    unset = dict.fromkeys(["model.norm", "model.timm", "model.factory"])
    mixed = [{"model.norm": "rms"}, {"model.timm": "resnet18"}, {"model.factory": "nets.py:Net"}]
    names, _ = legend_of(*(unset | arm for arm in mixed))
    assert names[:3] == ["model: spatial_mlp", "model: resnet18", "model: nets.py:Net"]
