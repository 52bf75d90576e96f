"""Each kind of source through a whole run: training, resuming, confirming and exporting."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import ablate
from ablate.data.images.preparation import Preparation, prepare
from ablate.training.batches.batches import Batches
from tests.data.made_up import clothes, files, opened, sheet, tall_frames, write_parquet
from tests.studies import ROOT, command, records, study, without_timings, write_class_folders, write_study

FACTORY = """
import readers

def make():
    print("Files already downloaded")
    return {split: readers.Photos(f"photos/{split}") for split in ("train", "test")}
"""
READERS = """
from torchvision.datasets import ImageFolder

class Photos(ImageFolder):
    def __getitem__(self, row):
        import late
        return super().__getitem__(row)
"""
FORMS = {
    "csv": {"source": "flat.csv"},
    "parquet": {"source": "parquet"},
    "file": {"factory": "code/my_data.py:make"},
    "module": {"factory": "package.my_data:make"},
}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("ablate.api.write_report", lambda folder: folder.report_file)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project, rows = tmp_path_factory.mktemp("project"), []
    for split in ("train", "test"):
        write_parquet(project / f"parquet/{split}.parquet", paths := files(clothes(project / "photos"), split))
        for path in paths:  # all in one folder, with the classes mixed
            shutil.copy(path, project / (name := f"{path.name}-{path.parent.name}.png"))
            rows.append(f"{name},{path.parent.name},{split}")
    sheet(project / "flat.csv", "path,label,split", rows)
    for place, start in (("code", ""), ("package", "from . ")):
        sheet(project / place / "my_data.py", FACTORY.replace("import", f"{start}import"), [])
        sheet(project / place / "readers.py", READERS.replace("import late", f"{start}import late"), [])
        sheet(project / place / "late.py", "", [])
    return project


def small(data):
    content = study("", search={"trials": 1}, space={"train.lr": {"choice": [0.01, 0.02]}})
    return content | {"data": {"image_size": 8} | data}


def outcome(run):
    trials = [(r.key, r.phase, r.accuracy, r.test_accuracy, r.curve[-1].loss) for r in records(run)]
    return ablate.load_run(run).snapshot.manifest.data.fingerprint, trials


def whole_run(capsys, file, out):
    command(capsys, "run", file, "--in-process", "--out", out)
    command(capsys, "run", out / "study.yaml", "--in-process", "--out", out, "--set", "search.trials=2")
    command(capsys, "confirm", out, "--in-process", "--seeds", 1)
    command(capsys, "export", out, "--out", out.with_name(f"{out.name}-export"))
    return outcome(out), ablate.load_model(out.with_name(f"{out.name}-export")).preprocessing


def test_every_form_of_the_same_images_gives_the_same_run_from_any_folder(project, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, expected = list(sys.path), None
    for name, data in ({"folder": {"source": "photos"}} | FORMS).items():
        found = whole_run(capsys, write_study(project / f"{name}.yaml", small(data)), tmp_path / name)
        assert found == (expected := expected or found), name
    assert [(phase, test is None) for _, phase, _, test, _ in expected[0][1]][1:] == [
        ("main", True),
        ("confirm", False),
    ]
    assert (
        json.loads(command(capsys, "check", project / "file.yaml", "--json"))["data"]["splits"]["test"]["images"] == 12
    )
    assert sys.path == path and not {"readers", "late", "package.readers"} & sys.modules.keys()

    datasets = {split: ImageFolder(project / "photos" / split) for split in ("train", "test")}
    for trials in (1, 2):  # in place of the file's own source
        options = {"overrides": [f"search.trials={trials}"], "in_process": True, "datasets": datasets}
        ablate.run_study(project / "csv.yaml", "notebook", **options)
    confirm = "confirm", "notebook", "--in-process", "--seeds", 1
    assert "--set data.factory=" in command(capsys, *confirm, status=2)
    command(capsys, *confirm, "--set", f"data.factory={project}/code/my_data.py:make")
    assert outcome(tmp_path / "notebook") == expected[0]


def test_an_edited_helper_is_run_and_other_images_stop_a_resumption(project, tmp_path, capsys):
    project = shutil.copytree(project, tmp_path / "project")
    run = "run", write_study(project / "a.yaml", small(FORMS["file"])), "--in-process", "--out", tmp_path / "run"
    command(capsys, *run)
    sheet(project / "code/readers.py", READERS, ["    def __len__(self): return len(self.samples) - 1"])
    assert "my_data.py:make have changed" in command(capsys, *run, status=2)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (None, "there is no file"),
        ("def build(): pass", "has no class or function 'make'"),
        ("def make():\n    open('gone.txt')", "(mine.py, line 2: open('gone.txt')). Its relative paths start from"),
        ("import sys\nsys.exit(2)", "SystemExit: 2 (mine.py, line 2: "),
        ("def make(): return 1, 2", 'expected {"train"'),
    ],
)
def test_a_faulty_factory_is_refused_with_the_cause(tmp_path, capsys, code, cause):
    if code:
        sheet(tmp_path / "mine.py", code, [])
    assert cause in command(
        capsys, "check", write_study(tmp_path / "a.yaml", small({"factory": "mine.py:make"})), status=2
    )


def exported(capsys, run, paths):
    """An export's preparation, and the class that it gives each image."""
    command(capsys, "export", run, "--out", run.with_name("export"), "--trial", 0)
    net = ablate.load_model(run.with_name("export"))
    preparation = Preparation(**{key: net.preprocessing[key] for key in Preparation.model_fields})
    pixels = torch.tensor(np.array([prepare(path.decode(), preparation) for path in paths])) / 255
    return preparation, net((pixels - net.preprocessing["mean"][0]) / net.preprocessing["std"][0]).argmax(1).numpy()


def test_an_export_carries_the_fit_the_crop_and_the_range(tmp_path, capsys):
    settings = {"fit": "pad", "eval_crop": 0.8, "val_fraction": 0.25}
    ablate.run_study(small({"source": str(tall_frames(tmp_path / "a"))} | settings), tmp_path / "run", in_process=True)
    val = opened(tmp_path / "a", cache_bytes=1, **settings).val
    preparation, predicted = exported(capsys, tmp_path / "run", val.images)
    assert (preparation.fit, preparation.eval_crop, preparation.pixel_range) == ("pad", 0.8, (20_000, 28_100))
    assert (predicted == val.labels).mean() == pytest.approx(records(tmp_path / "run")[0].accuracy)


def test_a_run_of_format_1_on_tall_16_bit_images_resumes_confirms_and_exports(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/frames", tmp_path / "run")
    (old,), moved = records(run), ("--in-process", "--set", f"data.source={tall_frames(tmp_path / 'frames')}")
    more = "--set", "search.trials=2", "--set", "space.model.block={choice: [spatial_mlp, pooling]}"
    command(capsys, "run", run / "study.yaml", "--out", run, *moved, *more)
    command(capsys, "confirm", run, "--in-process", "--seeds", 1)
    assert records(run)[0] == old and records(run)[1].status == "complete" and records(run)[-1].test_accuracy > 0.9
    val = opened(tmp_path / "frames", cache_bytes=1, val_fraction=0.25).val
    preparation, predicted = exported(capsys, run, val.images)
    assert preparation == Preparation(image_size=(8, 8), channels=1, fit="crop")
    assert (predicted == val.labels).mean() == old.accuracy
    changed = command(capsys, "run", run / "study.yaml", "--out", run, *moved, "--set", "data.fit=stretch", status=2)
    assert "data.fit: was crop, now stretch" in changed


def test_streamed_files_train_as_cached_ones_do(images, tmp_path):
    content = study(write_class_folders(images, tmp_path / "images"), train={"crop": True, "flip": True})
    runs = [
        ablate.run_study(content, tmp_path / size, overrides=[f"data.cache_bytes={size}"], in_process=True)
        for size in ("1k", "1G")
    ]
    assert [run.snapshot.manifest.data.streamed for run in runs] == [True, False]
    assert without_timings(runs[0].path) == without_timings(runs[1].path)


def test_a_file_overwritten_in_mid_run_stops_it_and_no_trial_is_the_worse(images, tmp_path, monkeypatch, capsys):
    root = write_class_folders(images, tmp_path / "images")
    content = study(root, data={"cache_bytes": 1})
    expected = ablate.run_study(content, tmp_path / "clean", in_process=True)
    victim, other = (next(root.glob(f"train/{label}/*")) for label in (0, 1))
    original, train = victim.read_bytes(), Batches.train

    def overwriting(self, recipe, seed, epoch):
        if epoch == 1:
            shutil.copyfile(other, victim)
        return train(self, recipe, seed, epoch)

    arguments = "run", write_study(tmp_path / "a.yaml", content), "--out", tmp_path / "run", "--in-process"
    with monkeypatch.context() as patch:
        patch.setattr(Batches, "train", overwriting)
        assert f"{victim} has changed" in command(capsys, *arguments, status=1)
    assert [(record.ended, len(record.curve)) for record in records(tmp_path / "run")] == [(False, 1)]
    victim.write_bytes(original)
    command(capsys, *arguments)
    assert without_timings(tmp_path / "run") == without_timings(expected.path)
