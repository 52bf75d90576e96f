"""`ablate figure` and LaTeX tables, as they come out in a paper."""

import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image

from ablate.analysis.arms import results_on_test
from ablate.analysis.front import front_trials
from ablate.commands.figure import write_figure
from ablate.errors import InputError
from ablate.report.figures.ablation import forest_rows
from ablate.report.tables.latex import table_latex
from ablate.report.tables.result import result_table
from ablate.report.tables.table import Column, Table
from tests import fake_runs as fake
from tests.report.tables.test_tables import hostile_ablation
from tests.studies import ROOT, command, files_of

ARMS = ["baseline", "norm=rms", "act=relu", "window_size=global, shift=none, position=absolute", *fake.HOSTILE[1:3]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, search = tmp_path_factory.mktemp("runs"), fake.timed(fake.search(40), lambda record: record.flops / 1e6)
    for record in front_trials(search):
        fake.confirmed(search, record, [record.accuracy - 0.004, record.accuracy], [0.8, 0.81])
    arms = {name: ({"model.embed_dim": 24 + n}, [0.8 + n / 200, 0.805 + n / 200, 0.8]) for n, name in enumerate(ARMS)}
    space = {"model.embed_dim": [8, 12, 16, 24], "model.mlp_ratio": [1, 2, 4], "train.lr": [1, 2, 3, 4]}
    snapshots = {"search": search, "other": fake.search(12, seed=1), "empty": fake.search(0)}
    snapshots |= {
        "arms": fake.ablation(arms),
        "hostile": hostile_ablation(),
        "foreign": fake.search(3, fingerprint="x"),
    }
    for name, snapshot in (snapshots | {"grid": fake.grid(space, lambda *v: 0.7 + sum(v) / 200, seeds=3)}).items():
        fake.write(folder / name, snapshot)
    return folder


def svg_of(capsys, tmp_path, *arguments):
    """Its width in points, and its texts with their sizes."""
    command(capsys, "figure", *arguments, "--out", tmp_path / "figure.svg")
    root = ElementTree.parse(tmp_path / "figure.svg").getroot()
    texts = root.iter("{http://www.w3.org/2000/svg}text")
    sizes = {text.text: float(re.search(r"([\d.]+)px", text.get("style"))[1]) for text in texts}
    return float(root.get("width").removesuffix("pt")), sizes


def test_a_front_has_labelled_points_and_legible_text_at_its_printed_size(runs, capsys, tmp_path):
    width, texts = svg_of(capsys, tmp_path, runs / "search")
    assert width == pytest.approx(3.03 * 72) and min(texts.values()) >= 7
    assert {str(record.trial) for record in front_trials(fake.search(40))} <= texts.keys()
    assert {"block: attention", "shift: pad", "mean on fresh seeds"} <= texts.keys()

    width, texts = svg_of(
        capsys, tmp_path, runs / "search", runs / "arms", "--width", "page", "--name", "_a", "--name", "b"
    )
    assert width == pytest.approx(6.3 * 72) and {"_a", "b", *ARMS} <= {re.sub("^[A-Z]: ", "", t) for t in texts}
    texts = svg_of(capsys, tmp_path, runs / "search", "--cost", "latency", "--label", "depths", "--width", "12cm")[1]
    assert {"[2, 6]", "Median latency in ms, batch 1, PyTorch"} <= texts.keys()


def test_a_forest_has_the_verdicts_of_the_table_and_no_advice(runs, capsys, tmp_path):
    texts = svg_of(capsys, tmp_path, runs / "arms", "--width", "page")[1]
    table = pd.read_csv(io.StringIO(command(capsys, "table", runs / "arms", "--format", "csv")))
    assert {*table.verdict, *fake.HOSTILE[1:3]} <= texts.keys() and min(texts.values()) >= 7
    assert table.needs.notna().any() and "needs" not in " ".join(texts)


def test_a_forest_groups_named_arms_by_length(capsys, tmp_path):
    arms = {name: {"model.embed_dim": 8 + n} for n, name in enumerate(["attention", "no mixer"])}
    run = fake.write(tmp_path / "run", fake.at_lengths(arms, lambda name, epochs: 0.7 + epochs / 100))
    texts = svg_of(capsys, tmp_path, run.path)[1]
    assert {"epochs=3", "epochs=12", "all conditions", *arms} <= texts.keys() and ", epochs=" not in " ".join(texts)


def draw_on_test(run, out, **options):
    unset = dict.fromkeys(["kind", "cost", "height", "label"])
    write_figure([run], out, **unset | {"width": "column", "names": (), "split": "test"} | options)


def test_a_forest_can_be_of_the_test_split(tmp_path):
    arms = {name: ({"model.embed_dim": 8 + n}, [0.8, 0.81]) for n, name in enumerate(["base", "new", "unconfirmed"])}
    snapshot = fake.confirmed_arms(fake.ablation(arms), {"base": [0.70, 0.71, 0.72], "new": [0.60, 0.61, 0.62]})
    draw_on_test(fake.write(tmp_path / "run", snapshot).path, tmp_path / "test.svg")
    texts = set(ElementTree.parse(tmp_path / "test.svg").getroot().itertext())
    assert "Test accuracy difference from the baseline" in " ".join(texts)
    assert {"new", "worse"} <= texts and "unconfirmed" not in texts
    gaps = dict(forest_rows(snapshot.manifest, results_on_test(snapshot))[1].seeds)
    assert gaps == pytest.approx({1000: -0.11, 1001: -0.10, 1002: -0.09})


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("arms", {}, "arms has no comparison on the test split"),
        ("arms", {"kind": "front"}, "is for an ablation's forest"),
        ("search", {}, "is for an ablation's forest"),
    ],
)
def test_a_figure_that_has_no_test_comparison_is_rejected(runs, tmp_path, run, options, message):
    with pytest.raises(InputError, match=message):
        draw_on_test(runs / run, tmp_path / "a.pdf", **options)


def test_format_1_runs_are_drawn_and_left_as_they_are(capsys, tmp_path):
    before = files_of(fixtures := ROOT / "tests" / "fixtures" / "format-1")
    for name in ("run", "ablation"):
        command(capsys, "figure", fixtures / name, "--out", tmp_path / "a.png")
        assert Image.open(tmp_path / "a.png").width == pytest.approx(1818, abs=1)
    assert files_of(fixtures) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("figure search --out a.jpg", "ends in .pdf, .svg or .png"),
        ("figure search --out a.pdf --width 3", "column, page, or a length"),
        ("figure search --out a.pdf --kind forest", "only an ablation has a forest"),
        ("figure search --out a.pdf --label embed_dims", "did you mean embed_dim"),
        ("figure search foreign --out a.pdf", "used different data"),
        ("figure search other --out a.pdf --name one", "one --name for each"),
        ("figure other --out a.pdf --cost latency", "run `ablate latency` first"),
        ("figure empty --out a.pdf", "nothing to draw"),
        ("table arms --columns arm,verdic", "did you mean verdict"),
        ("table arms --format latex --label a}b", "a LaTeX label can have"),
        ("table arms --label tab:a", "for --format latex"),
    ],
)
def test_bad_input_is_refused(runs, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(runs)
    assert message in command(capsys, *arguments.split(), status=2)
    assert not list(runs.glob("a.*"))


def test_a_table_has_a_label_the_chosen_columns_and_advice_only_in_comments(runs, capsys):
    text = command(capsys, "table", runs / "arms", "--format", "latex", "--columns", "Verdict, accuracy")
    assert r"\begin{table}" in text and r"\label{tab:demo}" in text and r"Verdict & Accuracy \\" in text
    assert "needs about" in text and "needs about" not in re.sub(r"(?m)^%.*", "", text) and "FLOPs" not in text
    front = command(
        capsys, "table", runs / "search", "--format", "csv", "--cost", "latency", "--columns", "trial,latency_ms"
    )
    assert pd.read_csv(io.StringIO(front)).latency_ms.is_monotonic_increasing


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_a_two_column_paper_compiles_unedited_with_nothing_too_wide(runs, capsys, tmp_path):
    characters = "".join(map(chr, range(0x500)))
    cells = [characters[at : at + 32] for at in range(0, 0x500, 32)]
    body = [table_latex(Table("All", [Column("x", cells, numeric=False)]), "tab:all")]
    for name in ("search", "empty", "arms", "hostile", "grid"):
        for width in ([], ["--width", "column"]):
            body.append(command(capsys, "table", runs / name, "--format", "latex", "--label", f"t:{len(body)}", *width))
    for name, width in (("search", "column"), ("arms", "column"), ("grid", "page")):
        command(capsys, "figure", runs / name, "--width", width, "--out", tmp_path / f"{name}.pdf")
        kind = "figure" + "*" * (width == "page")
        body.append(rf"\begin{{{kind}}}\includegraphics{{{name}}}\end{{{kind}}}")
    text = "\\clearpage\n".join(body)
    assert text.isascii()
    assert r"\$\textbackslash{}alpha\$ \textbackslash{}input\{x\} 50\% a\_b \& \#1" in text
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{text}\end{{document}}")
    pdflatex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(pdflatex, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1500:]
    assert re.findall(r"Overfull \\hbox.*\n.*|Float too large.*", done.stdout) == []
    assert b"/Type3" not in (tmp_path / "search.pdf").read_bytes()  # which publishers refuse


def test_a_data_set_without_a_test_split_is_not_said_to_lack_trials(tmp_path):
    arms = {"base": {}, "new": {"model.shift": "none"}}
    snapshot = fake.crossed(arms, {"data.source": ["cifar10", "photos"]}, fake.around(lambda *_: 0.8))
    fake.confirmed_arms(snapshot, {arm.name: [0.7, 0.71] for arm in snapshot.manifest.arms})
    snapshot.records[-4:] = [record.model_copy(update={"test_scores": {}}) for record in snapshot.records[-4:]]
    assert "On test, new, source=photos: the data has no test split." in result_table(snapshot).notes
    draw_on_test(fake.write(tmp_path / "run", snapshot).path, tmp_path / "test.svg")
    texts = set(ElementTree.parse(tmp_path / "test.svg").getroot().itertext())
    assert "source=cifar10" in texts and "source=photos" not in texts
