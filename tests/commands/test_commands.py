import json
import shutil
import subprocess
import sys
from functools import partial
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import torch

import ablate
from ablate.store.folder import RunFolder
from ablate.store.integrity import digests
from tests.execution.made_up import pretend_run
from tests.studies import ROOT, command, records, study, write_study

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(command, capsys)


@pytest.fixture
def run(images, tmp_path):
    """Eight models with made-up accuracies that rise with FLOPs, and random weights."""
    space = {"model.embed_dim": {"choice": [8, 16]}}
    space["model.block"] = {"choice": ["attention", "spatial_mlp", "pooling", "identity"]}
    content = study(images, model={"shift": "pad", "window_size": 3, "depths": [2, 1]}, space=space)
    for record in pretend_run(content, tmp_path / "run", overrides=["search.sampler=random"]).records:
        net = ablate.build_model(record.model, 16, 1, 10)
        safetensors.torch.save_file(
            net.state_dict(), (folder := RunFolder(tmp_path / "run")).weights_file(record.trial)
        )
        folder.write_record(record.model_copy(update={"files": digests(folder, record)}))
    return ablate.load_run(tmp_path / "run")


def heavy_imports(code):
    report = "import sys; print([name for name in ('torch', 'ray', 'optuna', 'pandas') if name in sys.modules])"
    script = f"import contextlib\nwith contextlib.suppress(SystemExit):\n    {code}\n{report}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.splitlines()[-1]


def test_light_commands_load_no_heavy_library(tmp_path):
    (tmp_path / "bad.yaml").write_text("model: {depths: [100000]}")
    for arguments in (["--help"], ["list"], ["run", str(tmp_path / "bad.yaml")]):
        assert heavy_imports(f"from ablate.cli import main; main({arguments})") == "[]"
    assert heavy_imports(f"import ablate; ablate.load_run({str(FIXTURE / 'run')!r}).trials") == "['pandas']"
    assert heavy_imports("import benchmarks.speed.steps, ablate.training.trainer") == "['torch']"


def test_version_is_the_installed_one(cli):
    assert cli("--version") == f"ablate {metadata.version('ablate')}\n"


def test_a_run_in_this_process_stops_at_a_breakpoint_in_a_block_and_loads_no_ray(images, tmp_path):
    plugin = (ROOT / "search_spaces" / "gated_mixer.py").read_text()
    (tmp_path / "mine.py").write_text(
        plugin.replace("        return x", "        if len(x) == 16: breakpoint()\n        return x")
    )
    content = study(images, plugins=["mine.py"], model={"block": "gated"}, train={"epochs": 1})
    script = (
        "import atexit, sys; atexit.register(lambda: print('ray' in sys.modules)); from ablate.cli import main; main()"
    )
    arguments = [sys.executable, "-c", script, "run", write_study(tmp_path / "s.yaml", content), "--in-process"]
    done = subprocess.run(arguments, cwd=tmp_path, input="p x.shape\n" + "c\n" * 9, capture_output=True, text=True)
    assert "torch.Size([16, 4, 4, 8])" in done.stdout and done.stdout.endswith("False\n"), done
    assert [record.status for record in records(tmp_path / "runs" / "s")] == ["complete"]


def test_init_copies_a_study_that_checks_and_never_overwrites(cli):
    assert all(name in cli("list") for name in ("spatial_mlp", "cyclic", "swin_tiny", "cost_aware", "vit_vs_swin"))
    assert cli("init", "plugin").split() == ["plugin.yaml", "gated_mixer.py"]
    assert "3 distinct models" in cli("check", "plugin.yaml")
    assert "exists already" in cli("init", "plugin", status=2)
    assert "did you mean mixer" in cli("init", "mixr", status=2)


def test_check_shows_the_data_the_models_and_the_stages(cli, images, tmp_path):
    space = {"model.heads": {"choice": [2, 3, 4]}, "model.position": {"choice": ["relative", "none"]}}
    file = write_study(tmp_path / "s.yaml", study(images, model={"window_size": 16}, space=space))
    facts = json.loads(cli("check", file, "--json", "--time", "--set", "train.epochs=5000"))
    flops = ablate.measure(facts["study"]["model"], 16, 1, 10).flops
    assert (facts["distinct"], facts["flops"]) == (2, {"min": flops, "max": flops})
    assert (facts["study"]["train"]["epochs"], facts["study"]["search"]["sampler"]) == (5000, "cost_aware")
    assert facts["seconds"] > 0
    text = " ".join(cli("check", file).split())
    assert "all 400 106 106" in text and "3 heads do not divide width 8" in text
    assert "model.position: relative, none <- changes nothing" in text and "1 spatial_mlp 2 8 4×4 2 4×4 none 4" in text
    endless = json.loads(cli("check", file, "--json", "--set", "space.train.lr={low: 0.1, high: 1}"))
    assert endless["distinct"] is None


def test_bad_input_exits_with_2_and_leaves_nothing(cli, images, tmp_path):
    file = write_study(tmp_path / "s.yaml", study(images, search={"max_flops": "1k"}))
    assert "cheapest model has" in cli("run", file, status=2)
    assert "cannot read absent.yaml" in cli("run", "absent.yaml", status=2)
    for name in ("report", "table", "confirm", "latency"):
        assert "is not a run folder" in cli(name, "absent", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["s.yaml"]


def test_export_takes_the_most_accurate_model_that_fits(cli, run):
    def exported(*options):
        shutil.rmtree("out", ignore_errors=True)
        cli("export", run.path, "--out", "out", *options)
        return json.loads((run.path.parent / "out" / "config.json").read_text())["origin"]["trial"]

    trials = run.trials
    assert exported() == trials["accuracy"].idxmax()
    for measure in ("flops", "params"):
        budget = sorted(trials[measure])[4]
        fitting = trials[trials[measure] <= budget]["accuracy"]
        assert fitting[exported(f"--max-{measure}", budget)] == fitting.max()
    assert "left alone" in cli("export", run.path, "--out", "out", status=2)
    assert f"{trials['flops'].min():,} FLOPs" in cli("export", run.path, "--out", "x", "--max-flops", "1k", status=2)
    assert "ablate latency" in cli("export", run.path, "--out", "x", "--max-latency", "5", status=2)

    assert "95th percentile" in cli("latency", run.path, "--batch-size", 3, "--device", "cpu")
    (latency,) = RunFolder(run.path).read().latencies
    assert (latency.batch_size, len(latency.timings)) == (3, 8) and "CPU" in latency.device
    assert all(0 < timing.median_ms <= timing.p95_ms for timing in latency.timings.values())
    quickest = min(records(run.path), key=lambda record: latency.timings[record.key].median_ms)
    assert exported("--max-latency", f"{latency.timings[quickest.key].median_ms}ms") == quickest.trial


@pytest.mark.parametrize("block", ["attention", "spatial_mlp", "pooling"])
def test_onnx_gives_pytorchs_logits_at_any_batch(cli, run, block):
    import onnxruntime

    cli("export", run.path, "--out", "out", "--onnx", "--trial", (run.trials["model.block"] == block).idxmax())
    net, images = ablate.load_model("out"), torch.randn(7, 1, 16, 16)
    logits = onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(logits, net(images).detach(), atol=1e-5)
    assert not net.training
