"""Any setting may refer to the user's code, and a fault in that code is named with their line."""

import sys
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter, ValidationError

from ablate.errors import InputError, blamed_on
from ablate.plan.code_changes import code_behind
from ablate.plan.loading import load_study
from ablate.study.values import Reference, word
from ablate.usercode.fingerprint import changed_names
from ablate.usercode.local import LocalCode
from ablate.usercode.plugins import load_plugins
from ablate.usercode.references import callable_named, find_references
from tests.studies import write_study

LOSSES = "from scales import SCALE\ndef mine(x): return SCALE * x\ndef other(x): return x\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    (tmp_path / "scales.py").write_text("SCALE = 2\n")
    return tmp_path


def test_a_setting_takes_a_word_or_a_reference():
    read = TypeAdapter(word("cross_entropy", otherwise=Reference)).validate_python
    assert [read(text) for text in ("Cross-Entropy", "losses.py:mine", "a.b:C.d")] == [
        "cross_entropy",
        "losses.py:mine",
        "a.b:C.d",
    ]
    with pytest.raises(ValidationError, match=r"or file\.py:name"):
        read("losses.py")


def test_a_study_loads_what_any_listed_key_refers_to_with_its_helpers(project, monkeypatch):
    monkeypatch.setattr("ablate.study.building.REFERENCE_KEYS", ("model.weights",))  # which takes any text
    space = {"model.weights": {"choice": ["plain.pth", "losses.py:mine"]}}
    study = load_study(write_study(project / "s.yaml", {"space": space}))
    assert study.factories == {"losses.py:mine": "losses"}
    assert [set(plugin.files) for plugin in study.plugins] == [{"losses.py", "scales.py"}]
    assert callable_named("losses.py:mine")(4) == 8


def test_an_edit_to_what_a_recipe_refers_to_is_named_with_its_key(project, monkeypatch):
    monkeypatch.setattr("ablate.study.study.REFERENCE_KEYS", ("train.loss",))

    def code():
        load_plugins(find_references(["losses.py:mine"], [project]))
        record = SimpleNamespace(model={}, train={"loss": "losses.py:mine"})
        return code_behind(SimpleNamespace(entry_points=()), record)

    before = code()
    (project / "losses.py").write_text(LOSSES.replace("return x", "return -x"))
    assert changed_names(before, code()) == []
    (project / "scales.py").write_text("SCALE = 3\n")
    assert changed_names(before, code()) == ["losses.SCALE (in train.loss)"]


def test_a_faulty_reference_is_named_where_the_file_gives_it(project):
    arms = {"good": {"model.factory": "losses.py:mine"}, "bad": {"model.factory": "scales.py:mine"}}
    with pytest.raises(InputError, match=r"arms\.bad\.model\.factory: scales\.py has no class or function 'mine'"):
        load_study(write_study(project / "s.yaml", {"ablation": {"arms": arms}}))


@pytest.mark.parametrize("place", ["losses.py", "losses"])
def test_local_code_names_the_users_line_and_leaves_nothing_imported(project, place):
    code, modules, path = LocalCode(f"{place}:mine", project), set(sys.modules), list(sys.path)
    expected = r"data\.tests: TypeError: .* \(losses\.py, line 2: def mine"
    with pytest.raises(InputError, match=expected), blamed_on("data.tests"), code.entered():
        code.load()(None)
    assert not {"losses", "scales", "ablate_local_file"} & (set(sys.modules) - modules) and sys.path == path
