import pytest
from ruamel.yaml import YAML

from ablate.report.page.cards import cards
from ablate.report.page.document import report_html
from ablate.report.page.panels import findings
from ablate.report.page.progress import progress_of, tally
from ablate.store.folder import Snapshot
from ablate.store.watching import RunState
from tests import fake_runs as fake

SPACE = {"model.block": ["spatial_mlp", "attention"], "train.epochs": [2, 8]}


def grid():
    return fake.grid(SPACE, lambda block, epochs: 0.8 - 0.16 / epochs * (block == "attention"))


def test_a_searchs_findings_name_the_cost_that_they_account_for():
    importance, _, progress = findings(fake.search(study={"search": {"cost": "params"}}))
    assert "once parameter count is" in importance.title and "log parameter count" in progress.text
    assert "FLOPs" not in " ".join([importance.text, *importance.table.headings])


@pytest.mark.parametrize("make", [fake.search, grid])
@pytest.mark.parametrize("kept", [0, 1, 2, 11])
def test_a_partial_run_has_a_report(make, kept):
    snapshot = make()
    running = [r.model_copy(update={"status": "running", "scores": {}}) for r in snapshot.records[-1:] if kept]
    page = report_html(RunState(Snapshot(snapshot.manifest, snapshot.records[:kept] + running)))
    assert ("1 interrupted" if kept else "no trials yet") in page


def test_the_yaml_reads_back_as_the_trials_sections():
    odd = {"model.a": "no", "model.b": None, "model.c": [[1, 2], "global"], "model.d": {"e": True}, "train.lr": 1e-5}
    record = fake.record(0, factors=odd | {f"model.name_{i}": name for i, name in enumerate(fake.HOSTILE)})
    snapshot = Snapshot(fake.manifest(), [record])
    text = cards(snapshot)[0]["yaml"]
    assert YAML(typ="safe").load(text).items() >= {"model": record.model, "train": record.train}.items()


def test_paused_trials_of_a_finished_search_are_neither_running_nor_interrupted():
    snapshot = fake.search(3)
    snapshot.records.append(fake.record(3, status="paused"))
    assert progress_of(RunState(snapshot)) is None
    assert tally(snapshot, alive=False) == "3 complete, 1 paused"
