import math
from xml.etree import ElementTree

import pytest

from ablate.analysis.front import front_trials
from ablate.commands.figure import write_figure
from ablate.errors import InputError
from ablate.report.figures.scatter import scatter_of
from ablate.report.notebook import figures
from tests import fake_runs as fake

ARMS = {"attention": {"model.block": "attention"}, fake.HOSTILE[1]: {}}
SPACE = {"model.embed_dim": [32, 16], "data.source": ["easy", "/home/ann/hard"]}


def study(space=SPACE):
    def truth(name, first, *others):
        return 0.5 + 0.3 * ("easy" in (first, *others)) + 0.01 * (name == "attention") + 0.05 * (first == 32)

    return fake.crossed(ARMS, space, fake.around(truth))


def drawn(tmp_path, snapshot, **options):
    options = dict.fromkeys(["cost", "height", "label"]) | {"kind": "scaling", "width": "column", "names": ()} | options
    write_figure([fake.write(tmp_path / "run", snapshot).path], tmp_path / "figure.svg", **options)
    return {"".join(text.itertext()) for text in ElementTree.parse(tmp_path / "figure.svg").iterfind(".//{*}text")}


def test_sizes_lie_at_their_flops_in_a_panel_for_each_other_condition():
    snapshot = study()
    figure = figures(snapshot)["scaling"]
    assert [note.text for note in figure.layout.annotations] == ["<b>source=easy</b>", "<b>source=hard</b>"]
    line, arms = figure.data[2], snapshot.manifest.arms
    assert (line.name, line.yaxis, line.x) == ("attention", "y2", (arms[6].flops, arms[2].flops))
    assert line.y == pytest.approx((0.51, 0.56))
    assert line.error_y.array == pytest.approx([4.303 * 0.001 / math.sqrt(3)] * 2, rel=0.01)


def test_a_papers_figure_names_its_arms_panels_and_levels(tmp_path):
    assert {*ARMS, "source=hard", "Validation accuracy (%)"} <= drawn(tmp_path / "a", study())
    assert {"Epochs of training", "3", "12"} <= drawn(tmp_path / "b", study({"train.epochs": [3, 12]}))
    snapshot = study({"data.source": SPACE["data.source"]})
    fake.confirmed_arms(snapshot, {arm.name: [0.6, 0.61] for arm in snapshot.manifest.arms})
    assert {"easy", "hard", "Test accuracy (%)"} <= drawn(tmp_path / "c", snapshot, split="test")


def test_what_cannot_be_drawn_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no conditions"):
        drawn(tmp_path / "a", fake.few_models())
    with pytest.raises(InputError, match="changes the models' size"):
        drawn(tmp_path / "b", study({"train.epochs": [3, 12]}), cost="params")


def test_each_data_set_has_a_front_of_its_own():
    snapshot = study()
    assert {record.dataset for record in front_trials(snapshot)} == snapshot.manifest.datasets.keys()
    fronts = scatter_of({"run": snapshot}).fronts
    assert [{point.dataset for point in front} for _, front in fronts] == [{"source=easy"}, {"source=hard"}]
    assert len({colour for colour, _ in fronts}) == 2
    with pytest.raises(InputError, match="several data sets"):
        scatter_of({"run": snapshot, "other": snapshot})
