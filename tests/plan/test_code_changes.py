"""A model is judged by what it computes, wherever its code lives."""

import importlib
import shutil
import subprocess
import sys

import pytest
import torch

import ablate
from ablate.errors import InputError, RunFailed
from ablate.execution.workers.inline import InlineExecutor
from tests.execution.made_up import confirm_on, run_on
from tests.studies import ROOT, command, files_of, records, study, write_study

PLUGIN = """\
import torch
import ablate

@ablate.register_mixer("mine", options={"gain": 1.0})
class Mine(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        from parts.layers import inner
        self.inner, self.options = inner(spec.width), spec.options

    def forward(self, x, allowed):
        return self.options["gain"] * self.inner(x)
"""
HELPER = """\
from torch import nn
from .sizes import GROWTH

def inner(width):
    return nn.Sequential(nn.Linear(width, GROWTH * width), nn.GELU(), nn.Dropout(0.0), nn.Linear(GROWTH * width, width))
"""


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def project(images, tmp_path):
    (folder := tmp_path / "project" / "parts").mkdir(parents=True)
    (folder / "layers.py").write_text(HELPER)
    (folder / "sizes.py").write_text("GROWTH = 1\n")
    (folder.parent / "mine.py").write_text(PLUGIN)
    arms = {"theirs": {"model.block": "mine"}}
    write_study(folder.parent / "s.yaml", study(images, plugins=["mine.py"], ablation={"arms": arms, "seeds": 1}))
    return folder.parent


def run(project, seeds=1, overrides=()):
    out = project.parent / "run"
    return run_on(InlineExecutor(), project / "s.yaml", out, overrides=[f"ablation.seeds={seeds}", *overrides]).records


def run_on_word(project):
    out = project.parent / "run"
    return records(ablate.run_study(project / "s.yaml", out, in_process=True, same_model=True).path)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("parts/sizes.py", "1", "2", "it had 1,[0-9]+ parameters"),
        ("parts/layers.py", "GELU()", "GELU('tanh')", "its outputs differ"),
        ("parts/layers.py", "0.0", "0.1", "its outputs in training differ"),
        ("mine.py", "self.inner(x)", "self.inner(x.detach())", "its gradients differ"),
        (
            "mine.py",
            "spec.options\n",
            "spec.options\n        self.inner[3].weight.data *= 0\n",
            "its initial weights differ",
        ),
    ],
)
def test_an_edit_that_changes_the_network_is_refused_and_names_the_arm(project, file, old, new, named):
    run(project)
    before = files_of(project.parent / "run")
    edit(project / file, old, new)
    with pytest.raises(InputError, match=f"the arm theirs has changed: {named}"):
        run_on_word(project)
    assert files_of(project.parent / "run") == before


def test_a_comment_or_a_new_option_that_is_vouched_for_keeps_the_trials(project):
    old = run(project)
    edit(project / "mine.py", "import torch", "# Mine.\nimport torch")
    edit(project / "mine.py", '{"gain": 1.0}', '{"gain": 1.0, "offset": 0.0}')
    edit(project / "mine.py", "self.inner(x)", 'self.inner(x) + self.options["offset"]')
    assert run_on_word(project) == old
    new = run(project, 2, ["ablation.arms.moved={model.block: mine, model.options.offset: 1.0}"])
    assert new[:2] == old and len(new) == 6
    assert ablate.load_run(project.parent / "run").table["n"].tolist() == [2, 2, 2]
    assert len(confirm_on(InlineExecutor(), project.parent / "run", 1).records) == 9


def test_a_new_default_of_an_option_is_another_model(project):
    run(project)
    edit(project / "mine.py", '{"gain": 1.0}', '{"gain": 2.0}')
    assert [record.model["options"] for record in run(project)] == [{}, {"gain": 1.0}, {"gain": 2.0}]
    assert ablate.load_run(project.parent / "run").trials["trial"].tolist() == [0, 2]


def test_the_code_of_an_arm_that_is_gone_may_change(project):
    run(project)
    edit(project / "parts" / "sizes.py", "1", "2")
    assert len(run(project, overrides=["ablation.arms={other: {model.block: pooling}}"])) == 3
    with pytest.raises(InputError, match="the arm theirs has changed"):
        run(project)


def test_a_run_and_its_export_hold_the_helpers(project, capsys):
    run(project)
    out, model = project.parent / "run", project.parent / "model"
    shutil.rmtree(project)
    assert len(run_on(InlineExecutor(), out / "study.yaml", out, overrides=["ablation.seeds=2"]).records) == 4
    command(capsys, "confirm", out, "--seeds", 1, "--in-process")
    command(capsys, "export", out, "--out", model, "--trial", 1)
    script = "import ablate, mine; print(sum(p.numel() for p in ablate.load_model('.').parameters()))"
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=model)) == records(out)[1].params


def test_a_fault_in_a_helper_is_named_with_its_line(project):
    edit(project / "mine.py", "import torch\n", "import torch\nimport parts.sizes\n")
    edit(project / "parts" / "sizes.py", "1", "1 / 0")
    with pytest.raises(InputError, match=r"ZeroDivisionError: .* \(sizes\.py, line 1: GROWTH = 1 / 0\)"):
        run(project)


@pytest.fixture
def installed(project, monkeypatch):
    """The plugin as a package on the path, away from the study file."""
    (site := project.parent / "site").mkdir()
    for name in ("mine.py", "parts"):
        shutil.move(project / name, site)
    edit(project / "s.yaml", "mine.py", "mine")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "parts")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    yield site, forget
    forget()


def test_an_edit_to_a_module_of_an_installed_plugin_is_refused_by_every_command(project, installed, capsys):
    run(project)
    site, forget = installed
    edit(site / "parts" / "layers.py", "GELU", "ReLU")
    forget()
    with pytest.raises(InputError, match="the arm theirs has changed"):
        run(project, seeds=2)
    out = project.parent / "run"
    for arguments in (["confirm", out, "--in-process"], ["export", out, "--out", site / "x", "--trial", 1]):
        assert "its outputs differ" in command(capsys, *arguments, status=2)


def test_an_edit_in_the_middle_of_a_launch_pools_nothing(project, installed):
    site, forget = installed

    class EditsMeanwhile(InlineExecutor):
        def submit(self, task, resources):
            if task.record.trial == 2:  # and a fresh worker imports it
                edit(site / "parts" / "layers.py", "GELU", "ReLU")
                forget()
                self._worker._shared.signature.cache_clear()
            super().submit(task, resources)

    with pytest.raises(RunFailed, match="theirs is now another network"):
        run_on(EditsMeanwhile(), project / "s.yaml", project.parent / "run", overrides=["ablation.seeds=2"])
    assert [len(record.curve) for record in records(project.parent / "run")] == [2, 2, 2, 0]


def test_a_notebook_cell_replaces_its_own_block_and_an_edit_to_it_is_noticed(images, tmp_path):
    cell = "import ablate, torch\n@ablate.register_block('cell')\ndef make(spec): return torch.nn.{}()"
    content = study(images, model={"block": "cell"})
    for _ in range(2):
        exec(cell.format("Tanh"), {"__name__": "notebook"})
        assert len(ablate.run_study(content, tmp_path, in_process=True).trials) == 1
    exec(cell.format("Sigmoid"), {"__name__": "notebook"})
    with pytest.raises(InputError, match=r"trial 000-cell.* has changed: its outputs differ"):
        ablate.run_study(content, tmp_path, in_process=True)


def test_a_plugin_that_was_fixed_is_trained_and_counted_anew(project):
    edit(project / "mine.py", "        return self", "        assert not self.training\n        return self")
    with pytest.raises(RunFailed, match="no comparison was possible"):
        run(project)
    baseline, failed = records(project.parent / "run")
    edit(project / "mine.py", "        assert not self.training\n", "")
    edit(project / "parts" / "sizes.py", "1", "2")
    kept, fixed = run(project)
    assert (kept, failed.status, fixed.status) == (baseline, "failed", "complete")
    assert fixed.flops == ablate.measure(fixed.model, 16, 1, 10).flops > failed.flops


def test_an_edit_that_no_probe_shows_needs_the_users_word_once(project, capsys):
    edit(project / "mine.py", "self.inner(x)", "self.inner(x).clamp(max=1e6)")
    old, out = run(project), project.parent / "run"
    before = files_of(out)
    edit(project / "mine.py", "1e6", "1e7")
    with pytest.raises(InputError, match=r"(?s)the arm theirs has changed: mine\.Mine\.forward\n.*--same-model"):
        run(project, seeds=2)
    assert files_of(out) == before
    command(capsys, "run", project / "s.yaml", "--out", out, "--in-process", "--same-model")
    assert run(project, seeds=2)[:2] == old
    edit(project / "mine.py", "1e7", "1e6")  # back to a version that was declared equal
    assert len(run(project, seeds=2)) == 4
    edit(project / "mine.py", "1e6", "1e8")
    with pytest.raises(InputError, match="has changed"):
        run(project, seeds=2)


def test_every_command_takes_the_users_word_for_an_installed_module(project, installed, capsys):
    run(project)
    (site, forget), out = installed, project.parent / "run"
    commands = [
        ["confirm", out, "--in-process", "--seeds", 1],
        ["export", out, "--out", site / "x", "--trial", 1],
        ["retrain", out, "--out", site / "y", "--trial", 1, "--in-process", "--set", "train.epochs=1"],
    ]
    for arguments in commands:
        edit(site / "parts" / "layers.py", "Linear(width", "Linear(width + 0")
        forget()
        assert "has changed: parts.layers.inner" in command(capsys, *arguments, status=2)
        command(capsys, *arguments, "--same-model")
        assert len(run(project)) == 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_tells_an_edit_from_its_own_copies(version, images, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / f"format-{version}" / "ablation", tmp_path / "run")
    plugin = shutil.copytree(folder / "plugins", tmp_path / "plugins") / "gated_mixer.py"
    file, before = shutil.copy(folder / "study.yaml", tmp_path), files_of(folder)
    edit(plugin, "return x *", "return x.clamp(max=1e6) *")
    with pytest.raises(InputError, match=r"has changed: gated_mixer\.Gated\.forward"):
        run_on(InlineExecutor(), file, folder, overrides=[f"data.source={images}"])
    assert files_of(folder) == before


def test_a_constant_in_another_cell_is_noticed(images, tmp_path):
    notebook = {"__name__": "notebook"}
    cell = "import ablate, torch\n@ablate.register_block('cell')\ndef make(spec): return torch.nn.Hardtanh(-TOP, TOP)"
    exec(f"TOP = 1e6\n{cell}", notebook)
    content = study(images, model={"block": "cell"}, train={"epochs": 1})
    ablate.run_study(content, tmp_path, in_process=True)
    notebook["TOP"] = 1e7
    with pytest.raises(InputError, match=r"has changed: notebook\.TOP"):
        ablate.run_study(content, tmp_path, in_process=True)


@pytest.mark.parametrize("before", ["", "torch.nn.GELU.forward = lambda self, x: x.relu()"])
def test_a_plugin_that_only_patches_what_a_built_in_model_calls_is_noticed(before, images, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.GELU, "forward", torch.nn.GELU.forward)
    content = study(images, plugins=[str(plugin := tmp_path / "patch.py")], train={"epochs": 1})
    for comment in ("", "# tidied"):
        plugin.write_text(f"import torch\n{before}\n{comment}")
        assert len(run_on(InlineExecutor(), content, tmp_path / "run").records) == 1
    plugin.write_text("import torch\ntorch.nn.GELU.forward = lambda self, x: x.tanh()")
    with pytest.raises(InputError, match="has changed: what is replaced in a library"):
        run_on(InlineExecutor(), content, tmp_path / "run")
