import pytest

from ablate.analysis.stats.advice import MORE_IMAGES
from ablate.analysis.stats.intervals import Comparison
from ablate.report.figures.ablation import verdict_text
from ablate.report.notebook import figures
from ablate.report.page.panels import findings
from ablate.store.folder import Snapshot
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


def test_a_cumulative_designs_gaps_by_length_are_said_to_be_from_the_arm_before():
    arms = {name: {"model.embed_dim": 8 + n} for n, name in enumerate("abc")}
    snapshot = fake.crossed(arms, {"train.epochs": [3, 12]}, fake.around(lambda *_: 0.7), cumulative=True)
    (panel,) = (panel for panel in findings(snapshot) if panel.id == "length")
    assert "minus the one before" in panel.text and "the arm before" in panel.figure["layout"]["yaxis"]["title"]["text"]


def test_a_forest_asks_for_groups_where_images_are_grouped():
    comparison = Comparison(needs=MORE_IMAGES, images_needed=6000, groups_needed=300)
    assert verdict_text(comparison) == "inconclusive: needs validation images from about 300 groups"


def test_the_time_of_all_trials_includes_that_of_the_paused():
    records = [fake.record(0, 0.6), fake.record(1, 0.7), fake.record(2, status="paused", finished=None)]
    minutes = figures(Snapshot(fake.manifest(), records))["progress"].data[0].x
    assert minutes[-1] * 60 == pytest.approx(20 + 20 + 5)


def test_a_run_with_no_score_has_no_figure():
    assert figures(Snapshot(fake.manifest(), [fake.record(0, status="failed")])) == {}
