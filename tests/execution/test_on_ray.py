"""Real studies on one shared local Ray, which has four logical GPUs."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from ray import get, remote

import ablate
from ablate.execution.ray.session import ray_session
from ablate.execution.resources import Machine
from ablate.store.folder import RunFolder
from tests.execution.test_changed_code import project  # noqa: F401
from tests.execution.test_own_models import NET, lab  # noqa: F401
from tests.studies import ROOT, TINY, command, files_of, records, study, without_timings

pytestmark = pytest.mark.xdist_group("ray")  # one Ray at a time

TROUBLES = str(ROOT / "tests" / "execution" / "troubles.py")
ON_CPUS = {"gpus_per_trial": 0}


@pytest.fixture(scope="module", autouse=True)
def ray():
    with ray_session(None, Machine(cpus=5, gpus=4)):
        yield


def test_the_example_plugin_from_ablation_to_export(images, tmp_path, capsys):
    arms = {"sigmoid": {}, "tanh": {"model.options.gate": "tanh"}}
    content = study(images, model={"block": "gated"}, ablation={"arms": arms, "seeds": 2})
    content |= {
        "plugins": [str(ROOT / "search_spaces" / "gated_mixer.py")],
        "resources": ON_CPUS | {"max_concurrent": 1},
    }
    run = ablate.run_study(content, out=tmp_path / "my run [1] é", in_process=True)
    assert list(run.trials["status"]) == ["complete"] * 4
    assert run.trials["accuracy"].min() > 0.2 and run.trials["accuracy"].nunique() > 1
    assert list(run.table["mean"]) == pytest.approx(list(run.trials.groupby("arm")["accuracy"].mean()))

    assert "Test" in command(capsys, "confirm", run.path, "--seeds", 1)  # on Ray, with the run's copy of the plugin
    assert not (run.path / "checkpoints").exists()
    assert [record.test_accuracy > 0.2 for record in records(run.path) if record.phase == "confirm"] == [True] * 2

    command(capsys, "export", run.path, "--out", tmp_path / "model", "--trial", 3)
    script = f"""
import ablate, gated_mixer, numpy, torch
net, data = ablate.load_model("."), numpy.load({str(images)!r})
pixels = (torch.tensor(data["val_images"])[:, None] / 255 - net.preprocessing["mean"][0]) / net.preprocessing["std"][0]
print((net(pixels).argmax(1).numpy() == data["val_labels"]).mean())"""
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "model", capture_output=True, check=True)
    assert float(output.stdout) == run.trials["accuracy"][3]


def test_a_users_class_is_ablated_exported_and_reloaded_in_a_new_process(lab, images, tmp_path, capsys):  # noqa: F811
    overrides = [f"model={{factory: {NET}}}", "ablation.arms={wide: {model.args.width: 12}}"]
    run = ablate.run_study(lab, tmp_path / "run", overrides=[*overrides, "resources.max_concurrent=1"])
    assert list(run.trials["model.args.width"]) == [8, 12] and run.trials["accuracy"].min() > 0.4
    command(capsys, "export", run.path, "--out", tmp_path / "model", "--trial", 1)
    script = f"""
import ablate, numpy, torch, lab.nets
data = numpy.load({str(images)!r})
for trust in (False, True):
    net = ablate.load_model({str(tmp_path / "model")!r}, trust_code=trust)
    (mean,), (std,) = net.preprocessing["mean"], net.preprocessing["std"]
    logits = net((torch.tensor(data["val_images"])[:, None] / 255 - mean) / std)
    print((logits.argmax(1).numpy() == data["val_labels"]).mean())"""
    output = subprocess.run([sys.executable, "-c", script], cwd=lab.parent, capture_output=True, check=True)
    assert list(map(float, output.stdout.split())) == [run.trials["accuracy"][1]] * 2


@pytest.mark.slow
def test_a_grid_gives_the_same_records_and_weights_on_ray_and_in_this_process(project):  # noqa: F811
    overrides = ["ablation.seeds=2", "ablation.tune=[0.01, 0.02]", "train.flip=true", "resources.gpus_per_trial=0"]
    overrides.append("resources.max_concurrent=2")  # each further worker takes longer to start than all trials do
    on_ray, here = (
        ablate.run_study(project / "s.yaml", project.parent / str(inline), overrides=overrides, in_process=inline).path
        for inline in (False, True)
    )
    assert "ray" not in os.environ.get("PYTHONBREAKPOINT", "")
    assert without_timings(on_ray) == without_timings(here) and len(records(here)) == 8
    assert sorted(files_of(on_ray / "weights").values()) == sorted(files_of(here / "weights").values())


@pytest.mark.slow
def test_each_kind_of_trouble_ends_as_it_should(images, tmp_path, capsys):
    troubles = ["none", "raise", "nan", "memory", "tear", "hang"]
    content = study(
        images,
        plugins=[TROUBLES],
        model={"block": "troubled", "options": {"folder": str(tmp_path)}},
        space={"model.options.trouble": {"choice": troubles}},
        ablation={"seeds": 1},
        resources=ON_CPUS | {"retries": 1, "hang_timeout": 30, "max_concurrent": 1},
    )
    content["space"]["model.options.trouble"]["choice"].remove("hang")
    ablate.run_study(content, out=tmp_path / "run")
    troubles.append("hang")
    ablate.run_study(content, out=tmp_path / "run", overrides=["resources.retries=0", "resources.hang_timeout=2"])
    none, raised, nan, memory, tear, hang = records(tmp_path / "run")
    assert (raised.status, raised.accuracy) == ("failed", None)
    assert raised.reason.startswith("ValueError: this mixer is broken (troubles.py, line")
    assert (nan.status, nan.reason) == ("diverged", "the training loss was nan in epoch 1")
    assert memory.curve[0].loss == pytest.approx(none.curve[0].loss, abs=1e-3)
    assert [(e.loss, e.accuracy) for e in tear.curve] == [(e.loss, e.accuracy) for e in none.curve]
    assert (hang.status, hang.reason) == ("failed", "timed out: no step for 2 s")
    messages = capsys.readouterr().err
    assert "each batch in 4 passes" in messages and "is damaged, so trial 4 starts again" in messages


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs must be logical ones")
def test_five_small_trials_use_all_four_cards_and_start_from_weights(images, tmp_path):
    @ablate.register_mixer("from_a_notebook")
    class Meeting(torch.nn.Module):
        """Notes its card, and goes on only when five trials run at once."""

        def __init__(self, spec):
            super().__init__()

        def forward(self, x, allowed):
            import signal
            import time

            import ray

            if self.training:
                assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []), "a trial must be stoppable"
                (tmp_path / f"{os.getpid()}.card").write_text(json.dumps([ray.get_gpu_ids(), torch.get_num_threads()]))
                while len(list(tmp_path.glob("*.card"))) < 5:
                    time.sleep(0.1)
            return x

    source = ablate.build_model(TINY | {"block": "from_a_notebook"}, 16, 3, 1000)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "pretrained.safetensors")
    model = {"block": "from_a_notebook", "weights": str(tmp_path / "pretrained.safetensors")}
    space = {"train.lr": {"choice": [1e-9, 2e-9, 3e-9, 4e-9, 5e-9]}}
    content = study(images, model=model, space=space, resources={"gpu_memory": "16G", "hang_timeout": 120})
    run = ablate.run_study(content, out=tmp_path / "run")
    assert list(run.trials["status"]) == ["complete"] * 5
    assert {path.read_text() for path in tmp_path.glob("*.card")} == {f"[[{card}], 1]" for card in range(4)}
    tuned, name = safetensors.torch.load_file(RunFolder(run.path).weights_file(0)), "stages.0.blocks.0.mlp.fc1.weight"
    torch.testing.assert_close(tuned[name], source.state_dict()[name], atol=1e-6, rtol=0)


def test_a_worker_finds_its_own_ray_among_several():
    """As Ray Train must, to free what a data-parallel trial held."""

    def own_state():
        from unittest import mock

        from ray import get_runtime_context
        from ray.util.state import get_node

        with mock.patch("ray._private.services.find_gcs_addresses", return_value={"127.0.0.1:1", "127.0.0.1:2"}):
            return get_node(get_runtime_context().get_node_id()).state

    assert get(remote(own_state).remote()) == "ALIVE"
