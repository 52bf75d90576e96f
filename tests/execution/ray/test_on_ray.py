"""Real studies on one shared local Ray, which has four logical GPUs."""

import gc
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest
import safetensors.torch
import torch
from ray import get, put, remote
from ray.tune.experiment import Trial

import ablate
from ablate.execution.events import Event
from ablate.execution.ray.session import starting_ray
from ablate.execution.ray.tuner import SteppedTuner
from ablate.execution.resources import Machine
from ablate.execution.storage import CheckpointStorage
from ablate.store.folder import RunFolder
from tests.execution.test_own_models import NET, lab  # noqa: F401
from tests.plan.test_code_changes import project  # noqa: F401
from tests.studies import ROOT, TINY, command, files_of, records, study, without_timings

pytestmark = pytest.mark.xdist_group("ray")  # one Ray at a time

TROUBLES = str(ROOT / "tests" / "execution" / "troubles.py")
CROWD = str(ROOT / "tests" / "execution" / "crowd.py")
ON_CPUS = {"gpus_per_trial": 0}


@pytest.fixture(scope="module", autouse=True)
def ray():
    with starting_ray(Machine(cpus=5, gpus=4)) as session:
        session.wait()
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
        resources=ON_CPUS | {"retries": 1, "hang_timeout": 30, "max_concurrent": 1, "checkpoint_every": 1e-6},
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
def test_six_small_trials_use_all_four_cards_with_one_process_each(images, tmp_path):
    model = {"factory": f"{CROWD}:Meeting", "args": {"notes": str(tmp_path), "cards": 4}}
    content = study(images, space={"train.lr": {"choice": [1e-3, 2e-3, 3e-3, 4e-3, 5e-3, 6e-3]}})
    content |= {"model": model, "train": {"epochs": 12}, "resources": {"gpu_memory": "16G"}}
    assert list(ablate.run_study(content, out=tmp_path / "run").trials["status"]) == ["complete"] * 6
    trials = Counter((note.name.partition("-")[0], note.read_text()) for note in tmp_path.glob("*.note"))
    assert sorted(card for _, card in trials) == ["[0]", "[1]", "[2]", "[3]"]
    assert sorted(trials.values()) == [1, 1, 2, 2]


@pytest.mark.slow
def test_a_trial_that_kills_its_worker_costs_no_neighbour_a_result_or_a_retry(images, tmp_path, capsys):
    model = {"factory": f"{CROWD}:Meeting", "args": {"notes": str(tmp_path), "cards": 2}}  # which are never there
    arms = {"calm": {}, "other": {"train.lr": 0.02}, "fatal": {"model.args.fatal": True}}
    resources = ON_CPUS | {"cpus_per_trial": 3, "trials_per_worker": 3, "retries": 0}  # one worker
    content = study(images, ablation={"arms": arms, "seeds": 1}, resources=resources, train={"batch_size": 40})
    run = ablate.run_study(content | {"model": model}, out=tmp_path / "run")
    assert list(run.trials["status"]) == ["complete", "complete", "failed"]
    said = capsys.readouterr().err
    assert "000-calm-seed0 goes on from its checkpoint" in said and "is retried" not in said


@pytest.mark.slow
def test_a_notebooks_block_starts_from_weights_in_a_worker_and_tunes_trial_loads_no_torch(images, tmp_path):
    @ablate.register_mixer("from_a_notebook")
    class Looking(torch.nn.Module):
        def __init__(self, spec):
            super().__init__()

        def forward(self, x, allowed):
            import signal

            import psutil

            if self.training and len(x) > 2 and not (tmp_path / "seen").exists():
                assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []), "a trial must be stoppable"
                siblings = psutil.Process().parent().children()
                (thin,) = (each for each in siblings if " ".join(each.cmdline()).startswith("ray::000-from_a_note"))
                loaded = [any("libtorch" in part.path for part in p.memory_maps()) for p in (psutil.Process(), thin)]
                (tmp_path / "seen").write_text(json.dumps([*loaded, torch.get_num_threads()]))
            return x

    source = ablate.build_model(TINY | {"block": "from_a_notebook"}, 16, 3, 1000)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "pretrained.safetensors")
    model = {"block": "from_a_notebook", "weights": str(tmp_path / "pretrained.safetensors")}
    content = study(images, model=model, train={"lr": 1e-9})
    run = ablate.run_study(content, out=tmp_path / "run")
    assert json.loads((tmp_path / "seen").read_text()) == [True, False, 1]
    tuned, name = safetensors.torch.load_file(RunFolder(run.path).weights_file(0)), "stages.0.blocks.0.mlp.fc1.weight"
    torch.testing.assert_close(tuned[name], source.state_dict()[name], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_tune_keeps_no_trial_that_has_ended(tmp_path):
    class Ending:
        def follow(self, trial):
            if trial % 5 == 4:
                raise RuntimeError("which Tune takes for its trial's")
            return [Event(trial, "complete")]

    dispatcher, kinds = remote(num_cpus=0)(Ending).remote(), Counter()
    with closing(SteppedTuner(CheckpointStorage.at(str(tmp_path), "s"), reuse_actors=True)) as tuner:
        for trial in range(9):
            tuner.submit({"trial": trial, "name": "counted", "epoch": 1, "route": put((None, dispatcher, trial))})
            while not (event := tuner.step()):
                pass
            kinds[event.kind] += 1
            tuner.release(trial)
        gc.collect()
        held = [each.config["trial"] for each in gc.get_objects() if type(each) is Trial and str(each) == "counted"]
    assert kinds == {"complete": 8, "lost": 1} and min(held) >= 7


def test_a_worker_finds_its_own_ray_among_several():
    """As Ray Train must, to free what a data-parallel trial held."""

    def own_state():
        from unittest import mock

        from ray import get_runtime_context
        from ray.util.state import get_node

        with mock.patch("ray._private.services.find_gcs_addresses", return_value={"127.0.0.1:1", "127.0.0.1:2"}):
            return get_node(get_runtime_context().get_node_id()).state

    assert get(remote(own_state).remote()) == "ALIVE"
