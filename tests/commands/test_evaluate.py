"""`ablate evaluate`, on really trained models."""

import io
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binomtest

import ablate
from ablate.analysis.results import results_of
from tests.data.made_up import sheet
from tests.studies import ROOT, command, files_of, study

CLASSES = ["top", "trouser", "pullover", "dress"]
METRICS = ["accuracy", "balanced_accuracy", "macro_f1", "auc"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(command, capsys)


@pytest.fixture
def scores(cli):
    return lambda *arguments: pd.read_csv(io.StringIO(cli("evaluate", *arguments, "--format", "csv")))


@pytest.fixture(scope="module")
def pictures(images, tmp_path_factory):
    root, arrays = tmp_path_factory.mktemp("pictures"), np.load(images)
    for split in ("train", "val"):
        for at, (pixels, label) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)):
            if label < len(CLASSES):
                (folder := root / split / CLASSES[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).resize((30, 20)).save(folder / f"{at:03d}.png")
    return root


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    ablation = {"arms": {"own": {}, "imagenet": {"model.normalise": "imagenet"}}, "seeds": 2}
    content = study(pictures, data={"fit": "pad", "eval_crop": 0.8}, train={"batch_size": 16}, ablation=ablation)
    return ablate.run_study(content, tmp_path_factory.mktemp("run"), in_process=True)


def test_the_validation_images_give_the_recorded_scores_and_the_run_is_unchanged(run, pictures):
    before, found = files_of(run.path), run.evaluate(pictures / "val").set_index("arm")
    assert files_of(run.path) == before
    for arm in ("own", "imagenet"):
        recorded = pd.DataFrame(record.scores for record in run.snapshot.records if record.arm == arm)
        assert found.loc[arm, METRICS].tolist() == pytest.approx(recorded[METRICS].mean().tolist())
    for result in results_of(run.snapshot):
        assert tuple(found.loc[result.name, ["score_low", "score_high"]]) == pytest.approx(result.interval)


def test_a_trial_and_its_export_score_alike_cached_or_streamed(run, pictures, cli, scores):
    cli("export", run.path, "--trial", 1, "--out", "model")
    row = scores(run.path, pictures / "val", "--trial", 1).iloc[0]
    exported = scores("model", pictures / "val", "--set", "data.cache_bytes=1").iloc[0]
    assert row.accuracy == exported.accuracy == pytest.approx(run.predictions(1).correct.mean())
    wilson = binomtest(round(row.accuracy * row.images), int(row.images)).proportion_ci(method="wilson")
    assert (row.score_low, row.score_high) == pytest.approx(wilson, abs=0.03)
    assert "Balanced accuracy" in cli("evaluate", "model", pictures / "val")
    assert r"\begin{table" in cli("evaluate", "model", pictures / "val", "--format", "latex")


def test_classes_are_matched_by_name(run, pictures, cli, scores, tmp_path):
    shutil.copytree(pictures / "val/trouser", tmp_path / "new/trouser")
    row, seen = scores(run.path, "new", "--trial", 0).iloc[0], run.predictions(0)
    assert row.accuracy == pytest.approx(seen.correct[seen.label == "trouser"].mean()) and np.isnan(row.auc)
    shutil.copytree(pictures / "val/top", tmp_path / "new/hat")
    assert "'hat'" in cli("evaluate", run.path, "new", status=2)


def test_set_says_how_to_read_the_source_and_groups_widen_the_interval(run, pictures, scores, tmp_path):
    seen = run.predictions(0)
    files = sorted(pictures.glob("val/*/*.png"))
    rows = [f"{file},{r.label},top,{r.label}-{r.correct}" for file, r in zip(files, seen.itertuples(), strict=True)]
    sheet(tmp_path / "new.csv", "path,truth,label,visit", rows)
    arguments = run.path, "new.csv", "--trial", 0, "--set", "data.columns.label=truth"
    alone, grouped = scores(*arguments).iloc[0], scores(*arguments, "--set", "data.group=visit").iloc[0]
    assert alone.score == grouped.score == pytest.approx(seen.correct.mean())
    assert grouped.score_high - grouped.score_low > 1.5 * (alone.score_high - alone.score_low)


def test_a_factory_can_be_the_source(run, pictures, scores, tmp_path):
    code = f"from torchvision.datasets import ImageFolder\nmake = lambda: dict(train=ImageFolder('{pictures}/val'))"
    (tmp_path / "mine.py").write_text(code)
    assert scores(run.path, "mine.py:make", "--trial", 0).accuracy[0] == pytest.approx(run.trials.accuracy[0])


def test_a_search_gives_its_front(images, tmp_path):
    content = study(images, train={"epochs": 1}, search={"sampler": "random"})
    run = ablate.run_study(content | {"space": {"model.embed_dim": {"choice": [2, 8]}}}, tmp_path, in_process=True)
    found = run.evaluate(images)
    assert found.trial.tolist() == run.front.trial.tolist()
    assert set(found.images) == {len(np.load(images)["test_labels"])}


def test_an_export_of_the_first_release_is_scored(scores, tmp_path):
    export = ROOT / "tests/fixtures/format-1/export"
    net = ablate.load_model(export)
    (folder := tmp_path / "new" / net.classes[1]).mkdir(parents=True)
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(9, 20, 20), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{at}.png")
    hits = [int(net(net.preprocess(file)[None]).argmax()) == 1 for file in folder.iterdir()]
    assert scores(export, "new").accuracy[0] == pytest.approx(np.mean(hits))
