"""Places that cannot be written and models that cannot fit are named before any work is done."""

import subprocess
import sys

import pytest
import torch

import ablate
from ablate.execution.memory_use import cpu_bytes
from ablate.execution.resources import Machine
from ablate.training.loss.objective import Objective
from ablate.training.trainer import Trainer
from tests.execution.made_up import by_size, pretend_run
from tests.studies import ROOT, command, planner_for, records, study, write_study

HUGE = {"block": "attention", "embed_dim": 8192, "depths": [6], "mlp_ratio": 4}  # 4.8 billion parameters


@pytest.fixture(autouse=True)
def machine_of_24_gb(tmp_path, monkeypatch, limit_memory):
    limit_memory(24 * 10**9)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("arguments", [["check"], ["check", "--time"], ["run"]])
def test_a_model_that_cannot_fit_is_rejected(arguments, images, tmp_path, capsys):
    file = write_study(tmp_path / "s.yaml", study(images, model=HUGE, resources={"gpus_per_trial": 0}))
    message = command(capsys, *arguments, file, status=2)
    assert "training 4.83 G parameters takes 77.3 GB or more, and a trial can have" in message
    assert not (tmp_path / "runs").exists()


def test_a_card_that_is_named_decides_what_fits(images, tmp_path, capsys):
    file = write_study(tmp_path / "s.yaml", study(images, model=HUGE, resources={"gpus_per_trial": 1}))
    assert "1 distinct model" in command(capsys, "check", file, "--set", "resources.gpu_memory=141G")
    assert "can have 40.0 GB" in command(capsys, "check", file, "--set", "resources.gpu_memory=40G", status=2)


def test_a_search_is_told_how_to_leave_out_what_cannot_fit(images, tmp_path, capsys):
    content = study(images, model=HUGE, space={"model.embed_dim": {"choice": [8, 8192]}})
    file = write_study(tmp_path / "s.yaml", content | {"resources": {"gpus_per_trial": 0}})
    assert "search.max_params" in command(capsys, "check", file, status=2)
    assert "1 distinct model" in command(capsys, "check", file, "--set", "search.max_params=1M")


def test_a_model_that_the_first_check_missed_fails_without_being_built(images, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.execution.resources.require_fit", lambda *_: None)
    content = study(images, model=HUGE, space={"model.embed_dim": {"choice": [8, 8192]}})
    pretend_run(content, tmp_path / "run", machine=Machine(4, memory=24 * 10**9))
    small, large = sorted(records(tmp_path / "run"), key=lambda record: record.params)
    assert (small.status, large.status, large.device) == ("complete", "failed", None)
    assert large.reason.endswith("a trial can have 24.0 GB")


def test_a_users_model_is_stopped_before_its_weights_fill_the_memory(limit_memory):
    def wide():
        for _ in range(100):
            layers.append(torch.nn.Linear(1000, 1000))
        return torch.nn.Sequential(*layers)

    layers = []
    limit_memory(50_000_000)
    with pytest.raises(ablate.InputError, match="over half of this machine's"):
        ablate.measure({"factory": wide}, 32)
    assert len(layers) == 6


def test_frozen_weights_are_counted_apart():
    def net():
        return torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(4, 3).requires_grad_(False), torch.nn.Linear(3, 2)
        )

    counts = ablate.measure({"factory": net}, 2, 1, 2)
    assert (counts.params, counts.frozen) == (23, 15)


def test_an_estimate_times_scoring_as_a_trial_does_it(images, tmp_path, capsys, monkeypatch):
    calls, build = set(), Trainer.__init__

    def watched(trainer, *arguments, **options):
        build(trainer, *arguments, **options)
        trainer.step.dtype = torch.bfloat16
        trainer.net.register_forward_hook(lambda net, _, logits: calls.add((net.training, len(logits), logits.dtype)))

    monkeypatch.setattr(Trainer, "__init__", watched)
    file = write_study(tmp_path / "s.yaml", study(images, train={"batch_size": 4}))
    assert "Estimated time" in command(capsys, "check", file, "--time")
    assert calls == {(True, 4, torch.bfloat16), (False, 8, torch.bfloat16)}


@pytest.mark.parametrize("out", ["file/run", "/proc/run", "x" * 300, "dangling"])
def test_an_unusable_out_gets_one_line(out, images, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "gone" / "away")
    file = write_study(tmp_path / "s.yaml", study(images))
    for arguments in (["run", file], ["retrain", "run"], ["export", "run"], ["predict", "model", "images"]):
        message = command(capsys, *arguments, "--out", out, status=2)
        assert message.startswith("error: cannot write to ") and message.count("\n") == 1


@pytest.mark.parametrize("folder", ["file", "file/below", "/proc"])
def test_an_unusable_tmpdir_gets_one_line(folder, images, tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    message = command(capsys, "run", write_study(tmp_path / "s.yaml", study(images)), status=2)
    assert message.startswith("error: cannot write to the temporary folder") and message.count("\n") == 1
    assert "Set TMPDIR" in message and not (tmp_path / "runs").exists()


MEASURE = r"""
import re, sys, torch, ablate
def resident(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])
net = ablate.build_model(eval(sys.argv[1]), 16, 1, 10)
optimiser = torch.optim.AdamW(net.parameters())
net(torch.zeros(2, 1, 16, 16)).sum().backward()
before = resident("VmRSS")
net(torch.zeros(64, 1, 16, 16)).sum().backward()
optimiser.step()
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_of_a_step_is_near_what_a_process_really_takes(images):
    content = study(images, model={"patch_size": 1, "embed_dim": 32, "depths": [8]}, train={"batch_size": 64})
    measured = int(subprocess.check_output([sys.executable, "-c", MEASURE, repr(content["model"])], cwd=ROOT))
    estimated = cpu_bytes(planner_for(content).candidate({}), parts=1, load=0)
    assert 0.9 < estimated / measured < 1.6


@pytest.fixture
def a_gigabyte_an_image(monkeypatch):
    monkeypatch.setattr(
        "ablate.execution.resources.cpu_bytes", lambda trial, parts, load=1: 10**9 * trial.train.batch_size / parts
    )


@pytest.mark.parametrize(("gigabytes", "at_once", "passes"), [(320, 4, 1), (128, 2, 1), (64, 1, 1), (63, 1, 2)])
def test_cpus_run_no_more_at_once_than_the_memory_holds(
    images, tmp_path, capsys, a_gigabyte_an_image, gigabytes, at_once, passes
):
    def counted(record, resources):
        running.add(record.trial)
        for event in by_size(record, resources):
            seen.add((len(running), resources.micro_batches))
            if event.kind == "complete":
                running.remove(record.trial)
            yield event

    running, seen = set(), set()
    content = study(images, train={"batch_size": 64, "epochs": 3}, space={"train.lr": {"choice": [1, 2, 3, 4, 5]}})
    done = pretend_run(content, tmp_path / "run", counted, at_once=4, machine=Machine(4, memory=gigabytes * 10**9))
    assert [record.status for record in done.records] == ["complete"] * 5
    assert max(seen) == (at_once, passes)
    said = capsys.readouterr().err
    assert (said.count("Fewer trials run"), "each batch in 2 passes" in said) == (at_once < 4, passes == 2)


def test_each_process_of_a_trial_needs_its_own_weights(images, tmp_path, capsys):
    file = write_study(
        tmp_path / "s.yaml", study(images, model=HUGE | {"depths": [1]}, resources={"gpus_per_trial": 0})
    )
    command(capsys, "check", file)
    assert "can have 12.0 GB" in command(capsys, "check", file, "--set", "resources.workers_per_trial=2", status=2)


def test_an_estimate_splits_or_rejects_a_batch_too_large(images, tmp_path, capsys, monkeypatch, a_gigabyte_an_image):
    sizes, loss = set(), Objective._cross_entropy
    monkeypatch.setattr(Objective, "_cross_entropy", lambda trainer, x, y: sizes.add(len(x)) or loss(trainer, x, y))
    content = study(images, train={"batch_size": 40})
    monkeypatch.setattr("ablate.execution.estimate.this_machine", lambda: Machine(1, memory=12 * 10**9))
    file = write_study(tmp_path / "s.yaml", content)
    assert "Estimated time" in command(capsys, "check", file, "--time")
    assert sizes == {10}
    assert "lower train.batch_size" in command(capsys, "check", file, "--time", "--set", "model.norm=batch", status=2)


def test_a_model_that_cannot_be_timed_for_want_of_memory_gets_one_line(images, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ablate.execution.stopwatch.timing_of", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    content = study(images, space={"model.embed_dim": {"choice": [8, 12]}}, search={"cost": "latency"})
    message = command(capsys, "run", write_study(tmp_path / "s.yaml", content), "--in-process", status=1)
    assert message.endswith("lower search.latency_batch_size\n")


@pytest.mark.parametrize("arguments", [["check"], ["run"]])
def test_a_batch_that_batch_norm_cannot_split_is_rejected(arguments, images, tmp_path, capsys):
    model = {"norm": "batch", "embed_dim": 2048, "patch_size": 1}
    content = study(images, model=model, train={"batch_size": 1024}, resources={"gpus_per_trial": 0})
    file = write_study(tmp_path / "s.yaml", content)
    assert "so lower train.batch_size" in command(capsys, *arguments, file, status=2)
    command(capsys, "check", file, "--set", "model.norm=layer")
