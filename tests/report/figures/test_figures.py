import pytest
from ruamel.yaml import YAML

from ablate.errors import InputError
from ablate.report.figures.scatter import scatter_of
from ablate.report.notebook import figures
from ablate.report.page.cards import cards
from ablate.report.page.document import report_html
from ablate.report.page.panels import findings
from ablate.report.page.progress import progress_of, tally
from ablate.report.privacy import without_paths
from ablate.store.folder import Snapshot
from ablate.store.watching import Reading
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


def test_a_searchs_findings_name_the_cost_that_they_account_for():
    importance, _, progress = findings(fake.search(study={"search": {"cost": "params"}}))
    assert "once parameter count is" in importance.title and "log parameter count" in progress.text
    assert "FLOPs" not in " ".join([importance.text, *importance.table.columns])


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


@pytest.mark.parametrize("make", [fake.search, grid])
@pytest.mark.parametrize("kept", [0, 1, 2, 11])
def test_a_partial_run_has_a_report(make, kept):
    snapshot = make()
    running = [r.model_copy(update={"status": "running", "scores": {}}) for r in snapshot.records[-1:] if kept]
    page = report_html(Reading(Snapshot(snapshot.manifest, snapshot.records[:kept] + running)))
    assert ("1 interrupted" if kept else "no trials yet") in page


def test_the_yaml_reads_back_as_the_trials_sections():
    odd = {"model.a": "no", "model.b": None, "model.c": [[1, 2], "global"], "model.d": {"e": True}, "train.lr": 1e-5}
    record = fake.record(0, factors=odd | {f"model.name_{i}": name for i, name in enumerate(fake.HOSTILE)})
    snapshot = Snapshot(fake.manifest(), [record])
    text = cards(snapshot)[0]["yaml"]
    assert YAML(typ="safe").load(text).items() >= {"model": record.model, "train": record.train}.items()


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
    assert names[:3] == ["model: backbone", "model: resnet18", "model: nets.py:Net"]


def test_paused_trials_of_a_finished_search_are_neither_running_nor_interrupted():
    snapshot = fake.search(3)
    snapshot.records.append(fake.record(3, status="paused"))
    assert progress_of(Reading(snapshot)) is None
    assert tally(snapshot, alive=False) == "3 complete, 1 paused"


def test_paths_are_left_out_and_still_told_apart():
    paths = ["/home/me/my study/w/best.pt", "/mnt/old run/a/best.pt", "/mnt/old run/b/best.pt", "timm/vit.in1k"]
    snapshot = fake.ablation({f"weights={path}": ({"model.weights": path}, [0.8]) for path in paths})
    manifest = snapshot.manifest.model_copy(update={"study_folder": "/home/me/my study"})
    clean = without_paths(Snapshot(manifest, snapshot.records))
    short = ["w/best.pt", "…/a/best.pt", "…/b/best.pt", "timm/vit.in1k"]
    assert [record.factors["model.weights"] for record in clean.records] == short
    assert [arm.name for arm in clean.manifest.arms] == [f"weights={path}" for path in short]
