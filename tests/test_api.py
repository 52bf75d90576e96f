"""The commands as methods of `Run`, in this process and in a notebook's kernel."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ablate
from ablate.registry import REFERENCES
from ablate.study.reading import as_assignments, read_document
from tests.studies import ROOT, command, study

NOTEBOOK = """\
import numpy as np
from torch import nn
import ablate

class Net(nn.Module):
    def __init__(self, num_classes, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(256, width), nn.ReLU(), nn.Linear(width, num_classes))

    def forward(self, images):
        return self.layers(images)

arrays = np.load(IMAGES)
datasets = {s: list(zip(arrays[f"{s}_images"], arrays[f"{s}_labels"].tolist())) for s in ("train", "val", "test")}
study = {
    "model": {"factory": Net},
    "data": {"image_size": 16},
    "space": {"model.args.width": {"choice": [8, 32]}},
    "search": {"sampler": "random"},
}
run = ablate.run_study(study, "run", overrides={"train.epochs": 1}, datasets=datasets, in_process=True)
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def origin_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["origin"]


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
words = st.text(st.characters(categories=["L", "N", "P", "S"], include_characters=" \n"))


@settings(max_examples=40)
@given(st.recursive(leaves | words, lambda inner: st.lists(inner, max_size=3), max_leaves=5))
def test_a_dict_of_overrides_keeps_its_values_and_their_neighbours(value):
    for overrides in ({"model.args.x": value}, {"model": {"args": {"x": value}}}):
        document = read_document({"model": {"args": {"y": 1}}})
        document.apply(as_assignments(overrides))
        assert document.content == {"model": {"args": {"y": 1, "x": value}}}


def test_a_programs_own_class_and_data_go_through_every_command(images, capfd, monkeypatch):
    import torch

    cell = {"__name__": "__main__", "IMAGES": images}
    definitions, _, last = NOTEBOOK.rpartition("run = ")
    exec(definitions, cell)
    monkeypatch.setattr(sys.modules["__main__"], "Net", cell["Net"], raising=False)
    run, threads = eval(last, cell), torch.get_num_threads()

    assert "test_mean" not in run.table and run.confirm(seeds=1, in_process=True).table.test_mean.notna().all()
    timed = run.latency(threads=threads + 1, device="cpu")
    assert sorted(timed.trial) == [0, 1] and set(timed.runtime) == {"torch"} and "pareto_latency" in run.figures
    assert torch.get_num_threads() == threads
    small = run.trials.params.idxmin()
    assert origin_of(run.export("small", max_params=run.trials.params.min()))["trial"] == small
    final = run.retrain("final", trial=np.int64(small), overrides={"train": {"epochs": 2}}, in_process=True)
    assert final.trials.epochs.tolist() == [2] and isinstance(ablate.load_model(final.path), cell["Net"])
    assert capfd.readouterr().out == ""

    del REFERENCES["__main__:Net"]  # as after a restart, with the class defined again
    later = ablate.load_run("run")
    with pytest.raises(ablate.InputError, match="pass them again as datasets="):
        later.confirm(seeds=2, in_process=True)
    with pytest.raises(ablate.InputError, match="no longer what the run was trained on"):
        later.confirm(seeds=2, in_process=True, datasets=cell["datasets"] | {"train": cell["datasets"]["train"][9:]})
    later.confirm(seeds=2, trials=[small], in_process=True, datasets=cell["datasets"])
    del REFERENCES["__main__:Net"]
    later.export("later")
    for call in (
        lambda: run.confirm(seeds=0),
        lambda: run.latency(batch_size=1.5),
        lambda: run.latency(runtime="tensorrt"),
        lambda: run.export("x", max_flops=[1]),
    ):
        with pytest.raises(ablate.InputError, match="expected"):
            call()
    monkeypatch.delattr(sys.modules["__main__"], "Net")
    assert "Net belongs to a script or notebook" in command(capfd, "export", "run", "--out", "x", status=2)


def test_the_best_is_never_chosen_across_data_sets(images):
    arms = {"arms": {"narrow": {}, "wide": {"model.embed_dim": 16}}, "seeds": 2}
    space = {"data.image_size": {"choice": [8, 16]}}
    content = study(images, data={"folds": 2}, train={"epochs": 1}, space=space, ablation=arms)
    del content["data"]["image_size"]
    run = ablate.run_study(content, "run", in_process=True)
    for ship in (run.export, run.retrain):
        with pytest.raises(ablate.InputError, match="several data sets") as raised:
            ship("model")
    offers = [line.split() for line in str(raised.value).splitlines()[1:]]
    trials = {int(offer[4]): int(offer[1]) for offer in offers}
    for size, trial in trials.items():
        own = run.trials[run.trials["data.image_size"] == size]
        assert own.arm[own.trial == trial].item() == own.groupby("arm").score.mean().idxmax()
        assert ablate.load_model(run.export(f"at-{size}", trial=trial)).preprocessing["image_size"] == (size, size)
    assert trials.keys() == {8, 16} and len(run.latency(device="cpu")) == 4
    for size, trial in trials.items():
        final = run.retrain(f"final-{size}", trial=trial, overrides={"train.teacher": "best"}, in_process=True)
        assert Path(origin_of(final.path)["train"]["teacher"]).name.endswith(f"teacher-{trial:03d}")


@pytest.mark.slow
def test_a_notebooks_class_goes_from_run_study_to_an_onnx_file(images, tmp_path, capsys, monkeypatch):
    from jupyter_client.manager import start_new_kernel
    from PIL import Image

    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):  # so that the kernel is this Python's
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    cells = [
        f"IMAGES = {str(images)!r}",
        NOTEBOOK,
        "assert run.confirm(seeds=1).table.test_mean.notna().all()",  # on Ray, whose workers lack the notebook
        "assert run.latency(runtime='onnx').median_ms.min() > 0",
        "run.export('model', max_latency='1s', onnx=True)",
        "run.retrain('final', in_process=True)",
    ]
    manager, client = start_new_kernel(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    try:
        assert manager.ip == "127.0.0.1"
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=300, output_hook=lambda message: None)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel()

    arrays = np.load(images)
    for at, pixels in enumerate(arrays["val_images"]):
        Image.fromarray(pixels).save(f"{at:03d}.png")
    files = sorted(tmp_path.glob("*.png"))
    command(capsys, "predict", "model/model.onnx", *files, "--out", "a.csv", "--transform", "none")
    said = np.loadtxt("a.csv", delimiter=",", skiprows=1, usecols=1)
    assert (said == arrays["val_labels"]).mean() == pytest.approx(origin_of("model")["accuracy"])
    assert origin_of("final")["params"] == origin_of("model")["params"]
