import re
import shutil
import subprocess

import pytest

import ablate
from ablate.execution.workers.inline import InlineExecutor
from ablate.study.reading import flatten, read_document
from tests.execution.made_up import confirm_on, pretend_run, run_on
from tests.studies import ROOT, command, records, study, without_timings, write_study

HOSTILE = r"50% & \end{flushleft} ``` $x_1$"


@pytest.fixture(scope="module")
def project(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private project")
    shutil.copy(images, folder / "little.npz")
    ablation = {"arms": {"mlp": {}, HOSTILE: {"model.block": "pooling"}}, "seeds": 2, "match": "flops", "tune": [0.02]}
    content = study("little.npz", train={"epochs": 1}, space={"data.fraction": {"choice": [0.5, 1]}}, ablation=ablation)
    run_on(InlineExecutor(), write_study(folder / "study.yaml", content), folder / "run")
    confirm_on(InlineExecutor(), folder / "run", 1)
    return folder


def test_it_states_every_resolved_setting_and_no_path(project, capsys):
    text, snapshot = command(capsys, "methods", project / "run"), ablate.load_run(project / "run").snapshot
    assert str(project.parent) not in text and "private" not in text
    for record in (record for record in snapshot.records if record.phase == "main"):
        settings = flatten({"model": record.model, "train": record.train})
        assert not [key for key, value in settings if value not in (None, {}) and key not in text]
        assert snapshot.manifest.on(record.dataset).data.fingerprint in text
    for fact in ("| 0, 1 |", "| 999999 |", "| 1000000 |", "8 trials (8 complete)", "torch 2.", "| 0.02 | 0.02 |"):
        assert fact in text


def test_its_study_file_repeats_the_run_elsewhere(project, tmp_path, capsys):
    text = command(capsys, "methods", project / "run")
    (tmp_path / "again.yaml").write_text(re.search(r"(?s)(`{4,})yaml\n(.*)\1", text)[2])
    shutil.copy(project / "little.npz", tmp_path)
    again = run_on(InlineExecutor(), tmp_path / "again.yaml", tmp_path / "run")
    assert without_timings(tmp_path / "run") == without_timings(project / "run")[: len(again.records)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(project, tmp_path, capsys):
    body = command(capsys, "methods", project / "run", "--format", "latex")
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert str(project.parent) not in body and (tmp_path / "a.pdf").exists()


def test_a_search_lists_each_model(images, tmp_path, capsys):
    pretend_run(study(images, space={"model.embed_dim": {"choice": [8, 12]}}, data={"folds": 2}), tmp_path)
    text = command(capsys, "methods", tmp_path)
    assert "model.embed_dim: 8" in text and "model.embed_dim: 12" in text and "4 trials (4 complete)" in text


def printed_study(capsys, run, path):
    path.write_text(re.search(r"(?s)(`{3,})yaml\n(.*)\1", command(capsys, "methods", run))[2])
    return path


def test_its_study_file_is_what_was_launched_and_not_the_runs_copy(images, tmp_path, capsys):
    out = tmp_path / "run"
    pretend_run(study(images, data={"root": "/cache"}, ablation={"arms": {"a": {"model.block": "conv"}}}), out)
    pretend_run(out / "study.yaml", out, overrides=["ablation.seeds=6"])
    (out / "study.yaml").write_text("train: {epochs: 99}")
    file = read_document(printed_study(capsys, out, tmp_path / "again.yaml")).content
    assert (file["ablation"]["seeds"], file["train"]["epochs"]) == (6, 2) and "root" not in file["data"]


@pytest.mark.parametrize("version", [1, 2])
def test_its_study_file_repeats_a_run_that_had_other_defaults(images, tmp_path, capsys, version):
    old = shutil.copytree(ROOT / "tests" / "fixtures" / f"format-{version}" / "ablation", tmp_path / "old")
    file = printed_study(capsys, old, shutil.copytree(old / "plugins", tmp_path / "project") / "again.yaml")
    new = pretend_run(file, tmp_path / "new", overrides=[f"data.source={images}"])
    tuning = [{r.key for r in each if r.phase == "tune"} for each in (records(old), new.records)]
    assert tuning[0] == tuning[1] and len(tuning[0]) == 4
