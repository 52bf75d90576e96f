"""What must be in view, and whole, at any width."""

import math

import pytest

from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page, show  # noqa: F401
from tests.studies import command

# ruff: noqa: F811
NAMES = ["baseline", "window_size=global, shift=none, position=absolute", "norm=rms", "block=spatial_mlp, mlp_ratio=4"]


def confirmed_ablation():
    scores = [[0.8 + n / 150 + noise for noise in (0, 0.004, -0.003)] for n in range(len(NAMES))]
    arms = {name: ({"model.embed_dim": 16 + 4 * n}, scores[n]) for n, name in enumerate(NAMES)}
    return fake.confirmed_arms(fake.ablation(arms), dict(zip(NAMES, scores, strict=True)))


def test_a_confirmed_ablation_has_its_verdicts_in_view_and_its_labels_whole(page, tmp_path):
    show(page, tmp_path, confirmed_ablation())
    assert page.locator("#forest th:nth-child(2)").all_text_contents() == ["Verdict", "Test verdict"]
    assert "Accuracy difference from the baseline" in page.text_content("#forest-figure .xtitle")
    assert browser.cut_off(page, "#forest td") == []
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        plots = "[...document.querySelectorAll('#forest-figure, #pareto-figure')]"
        browser.wait_until(page, f"{plots}.every(plot => Math.abs(plot._fullLayout.width - plot.offsetWidth) < 2)")
        browser.wait_until(page, "drawnLabels === labelsThatFit()")
        assert browser.cut_off(page, "#forest td:nth-child(-n + 2), .annotation-text, #forest .xtitle") == []
        assert sorted(page.locator("#pareto-figure .annotation-text").all_text_contents()) == sorted(NAMES)


def test_with_conditions_the_verdicts_are_still_in_view_on_a_phone(page, tmp_path):
    arms = {"attention": {"model.block": "attention"}, "spatial MLP": {}}
    page.set_viewport_size({"width": 390, "height": 800})
    show(page, tmp_path, fake.at_lengths(arms, lambda name, epochs: 0.7 + epochs / 100))
    assert page.locator("#scaling th").all_text_contents()[:3] == ["Arm", "epochs", "Verdict"]
    assert browser.cut_off(page, "#scaling td:nth-child(-n + 3), #forest .annotation-text") == []


@pytest.mark.parametrize(("name", "has_key"), [("a{}", False), ("window_size={}, shift=cyclic", True)])
def test_a_narrow_front_has_each_name_by_its_own_point_or_a_key(page, tmp_path, capsys, name, has_key):
    names = [name.format(n) for n in range(12)]
    arms = {arm: ({"model.embed_dim": 8 + 2 * n}, [0.7 + n / 100] * 2) for n, arm in enumerate(names)}
    run = fake.write(tmp_path / "run", fake.ablation(arms))
    command(capsys, "figure", run.path, "--kind", "front", "--out", tmp_path / "front.svg")
    page.set_content((tmp_path / "front.svg").read_text())
    boxes = "nodes => nodes.map(node => ({text: node.textContent, ...node.getBoundingClientRect().toJSON()}))"
    markers = page.locator("#axes_1 > [id^=line2d] use").evaluate_all(boxes)
    points = sorted((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in markers)
    texts = {box["text"]: box for box in page.locator("text").evaluate_all(boxes)}
    labels = list("ABCDEFGHIJKL") if has_key else names
    assert len(points) == 12
    if has_key:
        assert {f"{letter}: {arm}" for letter, arm in zip(labels, names, strict=True)} <= texts.keys()

    def gap(box, x, y):
        return math.hypot(max(box["left"] - x, 0, x - box["right"]), max(box["top"] - y, 0, y - box["bottom"]))

    assert [min(points, key=lambda point, label=label: gap(texts[label], *point)) for label in labels] == points
