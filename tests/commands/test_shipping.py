"""`predict`, `preprocess`, `retrain` and `confirm --trial`, on really trained models."""

import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.metrics import accuracy_score

import ablate
from ablate.data.loading import open_dataset
from ablate.errors import Interrupted
from ablate.study.data import DataSpec
from ablate.training.batches.batches import Batches
from ablate.training.trainer import Trainer
from tests.execution.made_up import learning, pretend_run
from tests.studies import ROOT, command, files_of, records, study, without_timings, write_study

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
CLASSES = ["top", "=trousers, long", "pull över", "dress"]
DATA = {"image_size": 16, "fit": "pad", "eval_crop": 0.8}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(command, capsys)


def write_folders(images, root, picture, classes=CLASSES):
    arrays = np.load(images)
    for split in ("train", "val"):
        for at, (pixels, label) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)):
            if label < len(classes):
                (folder := root / split / classes[label]).mkdir(parents=True, exist_ok=True)
                picture(pixels).save(folder / f"{at:03d}.png")
    return root


def ink_on_glass(pixels):
    """Black throughout, so that all of the picture is in its opacity."""
    return Image.merge("LA", [Image.new("L", (30, 20)), Image.fromarray(pixels).resize((30, 20))]).convert("RGBA")


def twelve_bits(pixels):
    return Image.fromarray(1000 + 9 * np.array(Image.fromarray(pixels).resize((20, 30)), np.uint16))


@pytest.fixture(scope="module")
def pictures(images, tmp_path_factory):
    return write_folders(images, tmp_path_factory.mktemp("pictures"), ink_on_glass)


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    content = study(
        pictures, data=DATA, model={"normalise": "imagenet"}, train={"batch_size": 8}, search={"sampler": "random"}
    )
    content["space"] = {"model.embed_dim": {"choice": [2, 16]}}
    return ablate.run_study(content, tmp_path_factory.mktemp("run"), in_process=True)


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def origin_of(folder):
    return json.loads((folder / "config.json").read_text())["origin"]


def test_predict_on_the_validation_folder_gives_the_recorded_score(run, pictures, cli, tmp_path):
    cli("export", run.path, "--out", "model")
    cli("predict", "model", pictures / "val", "--out", "answers.csv")
    rows, trial = rows_of(tmp_path / "answers.csv"), origin_of(tmp_path / "model")["trial"]
    assert list(rows[0]) == ["path", "label", "probability"]
    assert "'=trousers, long" in {row["label"] for row in rows}, "a spreadsheet must not run a class's name"
    truth, said = [row["path"].split("/")[-2] for row in rows], [row["label"].lstrip("'") for row in rows]
    assert accuracy_score(truth, said) == run.trials["accuracy"][trial] > 0.5
    recorded = run.predictions(trial)
    assert said == recorded["predicted"].tolist()
    np.testing.assert_allclose([float(row["probability"]) for row in rows], recorded["probability"], atol=1e-3)


def test_preprocess_lays_a_transparent_image_on_white_and_normalises_as_the_model_did(run, pictures, cli):
    cli("export", run.path, "--out", "model")
    net, file = ablate.load_model("model"), min(pictures.glob("val/dress/*"))
    on_white = ImageOps.invert(Image.open(file).getchannel("A"))
    expected = np.array(ImageOps.pad(on_white, (20, 20)).crop((2, 2, 18, 18))) / 255
    for image in (file, str(file), Image.open(file)):
        np.testing.assert_allclose(net.preprocess(image)[0], (expected - 0.449) / 0.226, atol=1e-5)


@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_preprocess_gives_the_very_tensors_that_validation_gave(images, fit, cli, tmp_path, monkeypatch):
    folder, seen, evaluate = write_folders(images, tmp_path / "deep", twelve_bits, "ab"), [], Batches.evaluate

    def watched(*arguments):
        for batch in evaluate(*arguments):
            seen.append(batch[0])
            yield batch

    monkeypatch.setattr(Batches, "evaluate", watched)
    content = study(folder, data={"fit": fit, "eval_crop": 0.875}, model={"input_size": 8}, train={"epochs": 1})
    cli("export", ablate.run_study(content, "run", in_process=True).path, "--out", "model")
    net = ablate.load_model("model")
    assert net.preprocessing["pixel_range"][0] == 1000
    assert torch.equal(torch.stack([net.preprocess(file) for file in sorted(folder.glob("val/*/*"))]), torch.cat(seen))


def test_an_unreadable_image_costs_only_its_own_row(run, pictures, cli, tmp_path):
    cli("export", run.path, "--out", "model")
    (tmp_path / "torn.png").write_bytes((good := min(pictures.glob("val/dress/*"))).read_bytes()[:60])
    assert "cannot read torn.png" in cli("predict", "model", "torn.png", good, "--out", "a.csv", status=1)
    assert [bool(row["label"]) for row in rows_of(tmp_path / "a.csv")] == [False, True]
    for arguments, message in [
        (["model", "absent.png", "--out", "b.csv"], "does not exist"),
        (["model", "model", "--out", "b.csv"], "holds no image"),
        (["model", good, "--out", "torn.png"], "ends in .csv"),
        (["model", good, "--out", "b.csv", "--device", "tpu"], "this machine has cpu"),
        ([run.path, good, "--out", "b.csv"], "is not an export"),
    ]:
        assert message in cli("predict", *arguments, status=2)
    assert not (tmp_path / "b.csv").exists()


LINEAR = """\
from torch import nn

def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(256, num_classes))
"""


def test_an_export_names_none_of_its_authors_folders(images, cli, tmp_path, monkeypatch):
    (private := tmp_path / "private").mkdir()
    (private / "nets.py").write_text(LINEAR)
    content = study(images, train={"epochs": 1}) | {"model": {"factory": f"{private}/nets.py:linear"}}
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("export", ablate.run_study(content, "run", in_process=True).path, "--out", "~/model")
    shutil.rmtree(private)
    assert str(tmp_path) not in (tmp_path / "model" / "config.json").read_text()
    assert ablate.load_model("model", trust_code=True)(torch.zeros(1, 1, 16, 16)).shape == (1, 10)


def test_retrain_chooses_as_export_does_and_resumes_to_the_same_weights(run, cli, tmp_path, monkeypatch):
    before, budget = files_of(run.path), ["--max-params", run.trials["params"].min()]
    for name, options in (("best", []), ("small", budget)):
        cli("export", run.path, "--out", f"{name}-exported", *options)
        cli("retrain", run.path, "--out", name, "--in-process", *options)
        first, (again,) = records(run.path)[origin_of(tmp_path / f"{name}-exported")["trial"]], records(tmp_path / name)
        assert (again.model, again.train) == (first.model, first.train | {"epochs": 6})
        assert ablate.load_model(name).preprocessing == ablate.load_model(f"{name}-exported").preprocessing
    assert origin_of(tmp_path / "small")["params"] < origin_of(tmp_path / "best")["params"]

    trained, training = [], Trainer.training

    def interrupted_once(trainer):
        trained.append(trainer.epoch)
        if len(trained) == 4:
            raise Interrupted(2)
        return training(trainer)

    monkeypatch.setattr(Trainer, "training", interrupted_once)
    arguments = ["retrain", run.path, "--out", "resumed", "--in-process", "--set", "resources.checkpoint_every=1e-6"]
    assert "The same command carries on" in cli(*arguments, status=130)
    cli(*arguments)
    cli(*arguments)
    assert trained == [0, 1, 2, 3, 3, 4, 5]
    assert without_timings(tmp_path / "resumed") == without_timings(tmp_path / "best")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("best", "resumed")}) == 1

    assert "train.epochs: was 6, now 7" in cli(*arguments, "--set", "train.epochs=7", status=2)
    assert "data.train_on_val" in cli(*arguments, "--all-data", status=2)
    assert "retraining can set" in cli(*arguments, "--set", "search.trials=5", status=2)
    assert "left alone" in cli("retrain", run.path, "--out", run.path, status=2)
    assert "left alone" in cli("retrain", run.path, "--out", "best-exported", status=2)
    assert files_of(run.path) == before


def test_all_data_trains_on_validation_too_and_says_so(run, pictures, cli, tmp_path):
    cli("retrain", run.path, "--out", "all", "--in-process", "--all-data", "--set", "train.epochs=1")
    assert ablate.load_run("all").snapshot.manifest.data.train_images == len(list(pictures.glob("*/*/*.png")))
    assert origin_of(tmp_path / "all")["trained_on_val"] and ablate.load_model("all").preprocessing["eval_crop"] == 0.8
    assert "validation images were trained on" in cli("table", "all")
    assert "validation images were trained on" in cli("figure", "all", "--out", "all.pdf", status=2)
    leaky = study(pictures, data={"train_on_val": True}, space={"model.embed_dim": {"choice": [8, 16]}})
    assert "for one model alone" in cli("check", write_study(tmp_path / "leaky.yaml", leaky), status=2)


@pytest.mark.parametrize("cache_bytes", [10**9, 1])
@pytest.mark.parametrize("kind", ["files", "arrays of two sizes"])
def test_validation_images_join_training_uncropped(pictures, images, tmp_path, kind, cache_bytes):
    arrays = dict(np.load(images))
    np.savez(tmp_path / "two.npz", **arrays | {"val_images": arrays["val_images"][:, 2:]})
    source = {"source": str(pictures if kind == "files" else tmp_path / "two.npz")}

    def pixels_of(*splits, **settings):
        dataset = open_dataset(DataSpec(**source | DATA | settings))
        batches = Batches(dataset, "cpu").normalised_by([0], [1])
        loaded = [batch for split in splits for batch in batches.evaluate(getattr(dataset, split), 999)]
        return [torch.cat(part).tolist() for part in zip(*loaded, strict=True)]

    assert pixels_of("train", train_on_val=True, cache_bytes=cache_bytes) == pixels_of("train", "val", eval_crop=1)
    assert pixels_of("val", train_on_val=True, cache_bytes=cache_bytes) == pixels_of("val")


def test_the_first_releases_export_predicts_and_its_runs_retrain(images, cli, tmp_path):
    before, classes = files_of(FIXTURES), ablate.load_model(FIXTURES / "export").classes
    write_folders(images, tmp_path / "pictures", Image.fromarray, classes)
    cli("predict", FIXTURES / "export", "pictures/val", "--out", "a.csv")
    right = [row["label"] == row["path"].split("/")[-2] for row in rows_of(tmp_path / "a.csv")]
    assert np.mean(right) == origin_of(FIXTURES / "export")["accuracy"]
    for name, trial in (("run", 0), ("ablation", 7)):
        old = records(shutil.copytree(FIXTURES / name, tmp_path / name))[trial]
        same = ["--set", f"data.source={images}", "--set", f"train.epochs={old.train['epochs']}"]
        cli("retrain", name, "--out", f"{name}-again", "--trial", trial, "--in-process", *same)
        (new,) = records(tmp_path / f"{name}-again")
        assert (new.key, new.curve[-1].loss) == (old.key, pytest.approx(old.curve[-1].loss, abs=2e-3))
    assert files_of(FIXTURES) == before


def test_confirm_takes_chosen_trials_also_off_the_front_and_offers_only_keys_that_it_takes(images, cli, tmp_path):
    space = {"model.embed_dim": {"choice": [8, 16]}, "train.lr": {"choice": [0.01, 0.02]}}
    content = study(images, train={"epochs": 1}, space=space, search={"sampler": "random"})
    pretend_run(content, "run", lambda record, _: learning(record, 0.9 - record.train["lr"]))
    beaten = int(ablate.load_run("run").trials.query("not pareto")["trial"].iloc[0])
    assert "trial 9 is not in the study" in cli("confirm", "run", "--trial", 9, status=2)
    shown = cli("confirm", "run", "--trial", beaten, "--trial", beaten, "--seeds", 1, "--in-process")
    (fresh,) = [record for record in records(tmp_path / "run") if record.phase == "confirm"]
    assert fresh.key == records(tmp_path / "run")[beaten].key
    assert f"Off the front, trial {beaten} has fresh validation {100 * fresh.accuracy:.2f}" in shown

    example = " ".join(cli("confirm", "--help").split()).partition("as in ")[2].partition("=")[0]
    cli("confirm", "run", "--trial", beaten, "--seeds", 1, "--in-process", "--set", f"{example}={images}")
