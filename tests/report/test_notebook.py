import pytest

from ablate.report.notebook import figures
from tests import fake_runs as fake

SPACE = {"model.block": ["spatial_mlp", "attention"], "train.epochs": [2, 8]}


def grid():
    return fake.grid(SPACE, lambda block, epochs: 0.8 - 0.16 / epochs * (block == "attention"))


def test_a_searchs_figures():
    snapshot = fake.timed(fake.search(), lambda record: 1 + record.trial)
    found = figures(snapshot)
    assert list(found) == ["pareto", "pareto_params", "pareto_latency", "importance", "parallel", "progress"]
    pareto = found["pareto"]
    assert (pareto.layout.xaxis.type, pareto.data[0].line.shape) == ("log", "hv")
    points = [trace for trace in pareto.data if trace.customdata]
    assert len({trace.marker.color for trace in points}) == 2
    symbols = {id: s for trace in points for id, s in zip(trace.customdata, trace.marker.symbol, strict=True)}
    assert [id for id, symbol in symbols.items() if symbol.endswith("-open")] == [5]
    looks = {(snapshot.records[id].model["shift"], symbol.removesuffix("-open")) for id, symbol in symbols.items()}
    assert len(looks) == len({symbol for _, symbol in looks}) == 4


def test_an_ablations_figures():
    found = figures(grid())
    assert list(found) == ["pareto", "pareto_params", "forest", "length", "effects", "interactions"]
    assert len(found["forest"].data[0].x) == 20
    (line,) = found["length"].data
    assert (line.x, line.y) == ((2, 8), pytest.approx((-8, -2), abs=0.5))
    assert all(min(trace.error_y.array) > 0 for trace in found["pareto"].data if trace.customdata)


def test_the_length_figure_has_a_line_for_each_named_arm():
    arms = {name: {"model.embed_dim": 8 + n} for n, name in enumerate(["attention", "spatial MLP", "no mixer"])}
    lines = figures(fake.at_lengths(arms, lambda name, epochs: 0.7 + epochs / 100))["length"].data
    assert [(line.name, line.x) for line in lines] == [("spatial MLP", (3, 12)), ("no mixer", (3, 12))]
    assert [line.name for line in figures(grid())["length"].data] == ["block=attention"]
