"""The manual's examples run as they are written, its links lead somewhere, and it and the folders stay small."""

import inspect
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ablate
import ablate.testing
from tests.studies import ROOT, command

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_LOOKING_UP = {"CHANGELOG.md", "study-reference.md", "benchmarks.md"}
CODE_BLOCK = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)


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


def test_the_readmes_examples(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = np.load(images)
    for split, folder in (("train", "photos/{}"), ("test", "new_photos")):
        for index, (pixels, label) in enumerate(zip(data[f"{split}_images"], data[f"{split}_labels"], strict=True)):
            Path(folder.format(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder.format(label)}/{index:03}.jpg")
    follow(ROOT / "README.md", capsys, images)
    assert list(ablate.load_run("runs/search").trials.status) == ["complete"] * 4
    assert (pd.read_csv("answers.csv").label == data["test_labels"]).mean() > 0.4


def test_the_example_of_your_own_model(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(ROOT / "docs" / "models.md", capsys, images)
    assert list(ablate.load_run("runs/kernel").table.n) == [5, 5]


@pytest.mark.slow
def test_the_example_of_your_own_training(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "training.md").read_text("utf-8")
    Path("page.md").write_text(text.partition("## Distillation")[0])
    follow(Path("page.md"), capsys, images)
    assert list(ablate.load_run("runs/methods").table.n) == [3] * 4


@pytest.mark.slow
def test_the_tutorial(images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(ROOT / "docs" / "tutorial.md", capsys, images)
    table = ablate.load_run("runs/average").table
    assert list(table.arm) == ["attention", "average", "no mixer"] and table.mismatch.abs().max() < 0.1
    assert table.test_mean.min() > 0.25
    assert all(f"{100 * mean:.2f}" in Path("table.tex").read_text() for mean in table.test_mean)
    assert all(Path(figure).read_bytes().startswith(b"%PDF") for figure in ("forest.pdf", "scaling.pdf"))
    review = ablate.load_run("runs/review").table
    assert len(review) == 3 * 2 * 2 and review[["test_mean", "blurred_mean"]].notna().all(axis=None)
    assert "spatial MLP" in Path("against_mlp.md").read_text() and "average.py" in Path("appendix.tex").read_text()


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"""(?:\]\(|src=")(?!http)([^)"#\s]*)#?([^)"\s]*)""", prose(page))
    broken = [(path, at) for path, at in links if not leads_somewhere(page.parent / path if path else page, at)]
    assert not broken


def test_the_code_points_to_pages_that_exist():
    folders = ("ablate", "benchmarks", "search_spaces", "tests")
    files = [file for folder in folders for kind in ("py", "yaml") for file in (ROOT / folder).rglob(f"*.{kind}")]
    pointer = re.compile(r"(docs/[\w-]+\.md)#?([\w-]*)")
    pointers = {(file, *found) for file in files for found in pointer.findall(file.read_text("utf-8"))}
    assert pointers
    assert not [(file, path, at) for file, path, at in pointers if not leads_somewhere(ROOT / path, at)]


def test_the_manual_is_short():
    words = {page.name: len(page.read_text("utf-8").split()) for page in PAGES if page.name not in FOR_LOOKING_UP}
    assert sum(words.values()) < 22_000, words


def test_no_folder_of_the_package_is_a_heap():
    files = Counter(file.parent for kind in ("py", "js") for file in (ROOT / "ablate").rglob(f"*.{kind}"))
    assert max(files.values()) <= 16, files.most_common(3)


@pytest.mark.parametrize("name", [name for name in ablate.__all__ if not name.endswith("Error")] + ["check_block"])
def test_public_functions_document_their_arguments(name):
    public = getattr(ablate.testing if name == "check_block" else ablate, name)
    methods = [each for key, each in inspect.getmembers(public, inspect.isfunction) if not key.startswith("_")]
    functions = [public, *(methods if name == "Run" else ())]
    for function in functions:
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert arguments <= set(re.findall(r"^\s+\**(\w+): ", inspect.getdoc(function), re.MULTILINE))
