"""Bad input is refused before any slow library loads."""

import json
import shutil
import subprocess
import sys

from tests.studies import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "format-2"
# One process for all the commands, so the first to load a library is the one that fails.
PROGRAM = """\
import contextlib, io, json, runpy, sys

for module, *sys.argv[1:] in json.load(sys.stdin):
    with contextlib.redirect_stderr(errors := io.StringIO()):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as exit:
            loaded = [name for name in ("torch", "ray", "pandas", "matplotlib") if name in sys.modules]
            print(json.dumps([exit.code, errors.getvalue(), loaded]))
"""
STUDIES = {
    "plain": "train: {epocs: 3}",
    "plugin": "plugins: [mine.py]\ntrain: {epocs: 3}",
    "factory": "model: {factory: 'mine.py:Net'}\nspace: {train.epocs: {choice: [1, 2]}}",
    "timm": "model: {timm: resnet18}\ntrain: {epocs: 3}",
}
REFUSALS = {
    **{
        f"{start} {name}.yaml": "did you mean"
        for name in STUDIES
        for start in ("ablate check", "ablate run", "ablate.run")
    },
    "ablate run good.yaml --set train.teacher=absent": "is not an export",
    "ablate run good.yaml --in-process --address auto": "not both",
    "ablate predict absent a.png --out a.csv": "is not an export",
    "ablate predict export absent.png --out a.csv": "does not exist",
    "ablate predict export a.png --out a.txt": "ends in .csv",
    "ablate predict export a.png --out a.csv --transform grey": "expected file.py:name",
    "ablate predict with-factory a.png --out a.csv": "--trust-code",
    "ablate predict with-plugin a.png --out a.csv": "--trust-code",
    "ablate evaluate absent mnist": "neither a run folder nor an export",
    "ablate evaluate export absent": "does not exist",
    "ablate evaluate export mnist --trial 0": "is for a run",
    "ablate evaluate export mnist --set data.image_size=8": "prepared as the model's were",
    "ablate evaluate run mnist --trial 99": "trial 99",
    "ablate evaluate with-plugin mnist": "--trust-code",
    "ablate export run --out export": "left alone",
    "ablate export absent --out new": "is not a run folder",
    "ablate export run --out new --max-flops many": "expected a number",
    "ablate export run --out new --trial 99": "trial 99",
    "ablate retrain run --out new --set search.trials=2": "retraining can set",
    "ablate retrain run --out new --trial 0 --set train.epocs=2": "did you mean",
    "ablate retrain run --out run --trial 0": "left alone",
    "ablate confirm absent": "is not a run folder",
    "ablate confirm run --trial 99": "trial 99",
    "ablate confirm run --set train.epochs=2": "can change only",
    "ablate confirm run --set resources.retrys=2": "did you mean",
    "ablate latency absent": "is not a run folder",
    "ablate table absent": "is not a run folder",
    "ablate table run --label x": "for --format latex",
    "ablate figure absent --out a.pdf": "is not a run folder",
    "ablate figure run --out a.gif": "ends in .pdf",
    "ablate figure run --out a.pdf --kind forest": "only an ablation",
}
NEEDS_STATISTICS = {"ablate export run --out new --max-flops 1": "no complete model fits"}


def test_a_refusal_loads_no_torch_ray_or_pandas(tmp_path):
    for name, text in (STUDIES | {"good": "train: {epochs: 3}"}).items():
        (tmp_path / f"{name}.yaml").write_text(text)
    (tmp_path / "mine.py").write_text("from torch.nn import Linear as Net")
    (tmp_path / "a.png").touch()
    for name in ("run", "export"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    for name, changes in {
        "with-factory": {"factories": {"mine.py:Net": "mine"}},
        "with-plugin": {"plugins": ["mine.py"], "model": config["model"] | {"block": "mine"}},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | changes))

    expected = REFUSALS | NEEDS_STATISTICS
    lines = subprocess.check_output(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{PROGRAM}"],
        input=json.dumps([command.split() for command in expected]),
        cwd=tmp_path,
        text=True,
    ).splitlines()
    for (command, words), (status, message, loaded) in zip(expected.items(), map(json.loads, lines), strict=True):
        assert status == 2 and words in message, (command, message)
        assert set(loaded) <= ({"pandas"} if command in NEEDS_STATISTICS else set()), command
