"""The README's examples and the tutorial run as they are written, and the manual's links lead somewhere."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ablate
import ablate.testing
from tests.studies import ROOT, command

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def follow(page, capsys, images):
    """Saves the page's files, and then runs its commands: without Ray, and on fewer of the shipped images."""
    text = page.read_text("utf-8")
    for content, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", text, re.DOTALL):
        Path(name).write_text(content)
    for inline, whole in re.findall(r"with `(ablate [^`]+)`|^((?:ablate|python -c) .+)$", text, re.MULTILINE):
        line, _, file = (inline or whole).partition(" > ")
        program, *arguments = shlex.split(line)
        if program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
            continue
        if arguments[0] in ("run", "check") and "data.source" not in line:
            arguments += ["--set", f"data.source={images}"]
        if arguments[0] in ("run", "confirm"):
            arguments.append("--in-process")
        Path(file or "output").write_text(command(capsys, *arguments))


def test_the_readmes_three_examples(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = np.load(images)
    for split, folder in (("train", "photos/{}"), ("test", "new_photos")):
        for index, (pixels, label) in enumerate(zip(data[f"{split}_images"], data[f"{split}_labels"], strict=True)):
            Path(folder.format(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder.format(label)}/{index:03}.jpg")
    follow(ROOT / "README.md", capsys, images)
    assert list(ablate.load_run("runs/search").trials.status) == ["complete"] * 4
    assert list(ablate.load_run("runs/kernel").table.n) == [5, 5]
    assert (pd.read_csv("answers.csv").label == data["test_labels"]).mean() > 0.4


def test_the_tutorial(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(ROOT / "docs" / "tutorial.md", capsys, images)
    table = ablate.load_run("runs/average").table
    assert list(table.arm) == ["attention", "average", "no mixer"] and table.mismatch.abs().max() < 0.1
    assert table.test_mean.min() > 0.25
    assert all(f"{100 * mean:.2f}" in Path("table.tex").read_text() for mean in table.test_mean)
    assert Path("forest.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


@pytest.mark.parametrize("name", [name for name in ablate.__all__ if not name.endswith("Error")] + ["check_block"])
def test_public_functions_document_their_arguments(name):
    public = getattr(ablate.testing if name == "check_block" else ablate, name)
    functions = [public, *[ablate.Run.predictions] * (name == "Run")]
    for function in functions:
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert arguments <= set(re.findall(r"^\s+\**(\w+): ", inspect.getdoc(function), re.MULTILINE))
