"""From the manual's own model to an ONNX file that is timed, shipped and run without torch."""

import errno
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import ablate
from ablate.execution import stopwatch
from ablate.store.records import Timing
from tests.studies import ROOT, command, files_of, records, study, write_class_folders

NET = re.search(r"# net\.py\n(.*?)```", (ROOT / "docs" / "models.md").read_text("utf-8"), re.DOTALL)[1]
WITHOUT_TORCH = """\
import sys
from ablate.cli import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "timm", "torchvision", "net"} & sys.modules.keys()
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(command, capsys)


def search_of(images, folder, code=NET, **search):
    (folder / "net.py").write_text(code)
    space = {"model.args.kernel": {"choice": [3, 7]}}
    content = study(images, space=space, train={"epochs": 1}, search={"sampler": "random"} | search)
    return content | {"model": {"factory": f"{folder}/net.py:net"}}


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return ablate.run_study(search_of(images, folder), folder / "run", in_process=True)


@pytest.fixture(scope="module")
def model(run):
    return run.export(run.path.parent / "model", onnx=True)


@pytest.fixture(scope="module")
def pictures(images, tmp_path_factory):
    return write_class_folders(images, tmp_path_factory.mktemp("pictures")) / "val"


def test_the_file_alone_predicts_as_its_folder_does_with_no_torch(run, model, pictures, cli, tmp_path):
    cli("predict", model, pictures, "--out", "folder.csv", "--all-classes", "--trust-code")
    alone = shutil.copy(model / "model.onnx", tmp_path / "alone.onnx")
    arguments = ["predict", alone, pictures, "--out", tmp_path / "file.csv", "--all-classes"]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], cwd=ROOT, check=True)
    by_file, by_folder = pd.read_csv("file.csv"), pd.read_csv("folder.csv")
    pd.testing.assert_frame_equal(by_file, by_folder, atol=1e-5)
    shares = by_file[[f"probability_{label}" for label in range(10)]].to_numpy()
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-5)
    assert (shares.argmax(axis=1) == by_file.label).all() and (shares.max(axis=1) == by_file.probability).all()
    truth = [int(path.split("/")[-2]) for path in by_file.path]
    assert (by_file.label == truth).mean() == pytest.approx(run.trials.accuracy.max())


def test_a_file_without_its_config_needs_the_right_one_beside_it(model, pictures, cli, tmp_path):
    released = onnx.load(model / "model.onnx")
    del released.metadata_props[:]
    onnx.save(released, "model.onnx")
    predict = ["predict", "model.onnx", pictures, "--out", "a.csv"]
    assert "put its export's config.json beside it" in cli(*predict, status=2)
    config = (model / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('"channels": 1', '"channels": 3'))
    assert "is not the model that" in cli(*predict, status=2)
    (tmp_path / "config.json").write_text(config)
    cli(*predict)
    cli("predict", model / "model.onnx", pictures, "--out", "b.csv")
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
    assert "CPU alone" in cli(*predict, "--device", "cuda", status=2)
    (tmp_path / "model.onnx").write_bytes(b"torn")
    assert "cannot open" in cli(*predict, status=2)


def test_a_search_goes_by_the_file_that_it_would_ship(images, cli, tmp_path, monkeypatch):
    def kernel_as_milliseconds(file, batch, threads):
        assert (len(batch), threads) == (4, 2)
        graphs.append(graph := onnx.load(file).graph)
        side = next(weight.dims[-1] for weight in graph.initializer if len(weight.dims) == 4)
        return Timing(median_ms=side, p95_ms=side, images_per_second=1)

    graphs = []
    monkeypatch.setattr(stopwatch, "onnx_timing_of", kernel_as_milliseconds)
    monkeypatch.setattr(stopwatch, "timing_of", lambda *_: Timing(median_ms=50, p95_ms=50, images_per_second=1))
    limit = {"max_latency": "5ms", "latency_runtime": "onnx", "latency_batch_size": 4, "latency_threads": 2}
    content = search_of(images, tmp_path, cost="latency", latency_device="cpu", **limit)
    run = ablate.run_study(content, "run", in_process=True)
    cli("latency", "run", "--runtime", "torch", "--batch-size", 4, "--threads", 2, "--device", "cpu")
    front = ablate.load_run("run").front
    assert front[["model.args.kernel", "latency_ms", "latency_runtime"]].to_numpy().tolist() == [[3, 3, "onnx"]]
    assert len(list(run.path.glob("latency/*"))) == 2 and "2 threads, in onnxruntime" in cli("table", "run")
    shipped = onnx.load(run.export("model", max_latency=5, onnx=True) / "model.onnx").graph
    assert [list(shipped.node), shipped.input] in [[list(graph.node), graph.input] for graph in graphs]

    in_torch = {"search.latency_runtime": "torch", "search.max_latency": 60}
    assert set(ablate.run_study(content, "run", overrides=in_torch, in_process=True).trials.latency_ms) == {50}
    with pytest.raises(ablate.InputError, match="onnx is timed on the CPU"):
        ablate.run_study(content, "other", overrides={"search.latency_device": "cuda"})


@pytest.mark.slow
def test_a_released_measurement_is_torchs_and_keeps_its_file(cli):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-2" / "run", "run")
    before = files_of(ablate.load_run(folder).path / "latency")
    assert "in onnxruntime" in cli("latency", folder, "--runtime", "onnx")
    run = ablate.load_run(folder)
    old, new = sorted(run.snapshot.latencies, key=lambda latency: latency.runtime != "torch")
    assert (old.runtime, new.runtime) == ("torch", "onnx") and new.timings.keys() == old.timings.keys()
    assert before.items() < files_of(run.path / "latency").items()
    key = "latency-batch-1-on-amd-epyc-cpu-1-thread"
    assert "0.231 ms" in cli("table", folder, "--cost", key)


def test_a_layer_that_onnx_lacks_is_refused_before_training(images, cli, tmp_path):
    code = NET.replace("nn.ReLU()", "Gamma()") + (
        "\n\nclass Gamma(nn.Module):\n    def forward(self, x):\n        return (1 + x.abs()).digamma()\n"
    )
    content = search_of(images, tmp_path, code, trials=1)
    with pytest.raises(ablate.InputError, match=r"^net\S*: layer 1 \(Gamma\) cannot be written as ONNX: .*$"):
        ablate.run_study(content, "timed", overrides={"search": {"cost": "latency", "latency_runtime": "onnx"}})
    ablate.run_study(content, "run", in_process=True)
    assert "layer 1 (Gamma)" in cli("retrain", "run", "--out", "final", "--onnx", "--in-process", status=2)
    assert not (tmp_path / "timed").exists() and not (tmp_path / "final").exists()


@pytest.fixture
def fill_disk(monkeypatch):
    """There is no room for the file of this name, and for all others there is."""

    def fill(name):
        def fsync(descriptor):
            if name in Path(f"/proc/self/fd/{descriptor}").readlink().name:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)

    return fill


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", [pytest.param("model.safetensors", marks=pytest.mark.slow), "config.json"])
def test_a_full_disk_leaves_no_export_and_the_retry_works(run, name, fill_disk, cli, tmp_path):
    commands = [["export", run.path, "--out", "new/model"], ["retrain", run.path, "--out", "final", "--in-process"]]
    fill_disk(name)
    for arguments in commands:
        assert f"{name}: No space left" in cli(*arguments, status=1)
    assert not Path("new").exists()
    assert not [file for file in Path("final").iterdir() if re.search(r"model|config|net\.py|partial", file.name)]
    trained = records("final")
    fill_disk("no such file")
    for arguments in commands:
        assert ablate.load_model(cli(*arguments).strip(), trust_code=True).classes
    assert records("final") == trained
