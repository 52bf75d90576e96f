import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from ablate.errors import InputError
from ablate.plan.loading import load_study, study_for_run
from ablate.study.problems import section_type
from ablate.study.reading import read_document
from ablate.study.sections import StudySpec
from ablate.study.study import json_schema
from tests.studies import ROOT

CLEAN = """\
model:
  block: spatial_mlp
  embed_dim: 24
  depths: [2, 2]
  heads: [2, 4]
train:
  lr: 0.001
  flip: true
space:
  model.mlp_ratio: {choice: [1, 2]}
search:
  max_flops: 3000000
  time_limit: 5400
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_study(tmp_path / "s.yaml", assignments)

    return load


@pytest.mark.parametrize(
    "text",
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
        ("\ufeff" + CLEAN).encode("utf-16-le"),
        f"---\n# café\n{CLEAN}\n\ndata:\n",
        *(CLEAN.replace("0.001", spelling) for spelling in ("1e-3", "1E-3", ".001", '"1e-3"', "1.e-3")),
        *(CLEAN.replace("spatial_mlp", spelling) for spelling in ("Spatial-MLP", "spatial mlp", "SpatialMLP")),
        *(CLEAN.replace("3000000", spelling) for spelling in ("3M", "3e6", "3,000,000", "3_000_000", "0.003 GFLOPs")),
        *(CLEAN.replace("5400", spelling) for spelling in ("1h30m", "90 min", "1.5 hours")),
        CLEAN.replace("true", "yes"),
        CLEAN.replace("24", "24.0"),
        CLEAN.replace("model.mlp_ratio:", "model:\n    mlp_ratio:"),
        CLEAN.replace("[1, 2]}", "[1,2,2.0]}"),
    ],
)
def test_a_file_as_people_type_it_reads_as_the_clean_one(load, text):
    clean, typed = load(CLEAN), load(text)
    assert typed.space == clean.space
    assert typed.spec.model_dump(exclude={"space"}) == clean.spec.model_dump(exclude={"space"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("embed_dim", "embed_dmi", r":3: model.embed_dmi: unknown key; did you mean embed_dim"),
        ("train:", "trian:", r":6: trian: unknown key; did you mean train"),
        ("  embed_dim: 24", "  epochs: 24", r":3: model.epochs: .*belongs under `train`"),
        ("  heads: [2, 4]", "  depths: [4, 4]", r":5: model.depths: duplicate key; it is also on line 4"),
        ("[2, 4]", "[5, 4]", r":5: model.heads: 5 heads do not divide width 24"),
        ("[2, 4]", "[2, 4, 8]", r":5: model.heads: 3 values for 2 stages"),
        ("[2, 4]", "{choice: [2, 4]}", r":5: model.heads: .*belongs under `space`"),
        ("24", "true", r":3: model.embed_dim: expected a number"),
        ("24", "", r":3: model.embed_dim: has no value"),
        ("24", "100000", r":3: model.embed_dim: .*8192"),
        ("[2, 2]", "[2, 100000]", r":4: model.depths: .*256"),
        ("spatial_mlp", "atention", r":2: model.block: .*did you mean attention"),
        ("0.001", "0,001", r":7: train.lr: .*decimals with a point"),
        ("0.001", ".nan", r":7: train.lr: .*finite"),
        ("{choice: [1, 2]}", "[1, 2]", r":10: space.model.mlp_ratio: .*\{choice: \[1, 2\]\}"),
        ("{choice: [1, 2]}", "{choice: [1,05, 2]}", r":10: space.model.mlp_ratio.choice: .*decimals with a point"),
        ("{choice: [1, 2]}", "{choices: [1, 2]}", r":10: .*did you mean choice"),
        ("{choice: [1, 2]}", "{choice: [1, -2]}", r":10: .*greater than 0"),
        ("{choice: [1, 2]}", "{low: 4, high: 1}", r":10: .*low \(4\) is above"),
        ("model.mlp_ratio", "mlp_ratio", r":10: .*did you mean model.mlp_ratio"),
        ("model.mlp_ratio", "search.seed", r":10: .*only keys of `model`, `train` and `data`"),
        ("model.mlp_ratio", "data.image_size", r":10: .*only in `space` beside named arms"),
        ("3000000", "3,000", r":12: search.max_flops: .*comma"),
        ("block: ", "block:\xa0", r":3: not valid YAML.*line 2 has a no-break space"),
        ("  lr", "\tlr", r":7: not valid YAML.*spaces, not tabs"),
        ("search:", "ablation: {}\nsearch:", r":11: ablation: .*not both"),
        ("search:", "data: {source: nowhere}\nsearch:", r":11: data.source: .*nowhere does not exist"),
        ("search:", "data: {image_size: 99999}\nsearch:", r":11: data.image_size: .*4096"),
        ("search:", "plugins: [absent.py]\nsearch:", r":11: plugins: there is no file"),
        ("search:", "resources: {storage: 's3://me:secret@b'}\nsearch:", r":11: resources.storage: .*credentials"),
        ("24", "!!python/object/apply:print [1]", r":3: not valid YAML"),
    ],
)
def test_a_fault_is_named_with_its_file_line_and_key(load, old, new, message):
    with pytest.raises(InputError, match=r"s\.yaml" + message):
        load(CLEAN.replace(old, new))


def test_all_the_faults_of_a_file_come_at_once(load):
    text = CLEAN.replace("[2, 4]", "[5, 4]").replace("0.001", "-1").replace("flip", "flop")
    with pytest.raises(InputError) as error:
        load(text.replace("{choice: [1, 2]}", "[1, 2]") + "  time_limit: 1\n")
    assert [line.split(":")[1] for line in str(error.value).splitlines()] == ["5", "7", "8", "10", "14"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 200_000, "100,000 bytes"),
        ("a: " + "[" * 40_000, "12 levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)), "20,000 values"),
        ("a: &a [*a]", "20,000 values"),
        ("a: &a 1\nb: [" + "*a, " * 300 + "]", "200 aliases"),
        ("name: café".encode("cp1252"), "UTF-8"),
        ("", "expected sections"),
    ],
    ids=range(7),
)
def test_input_past_a_limit_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 2.5, 1e400, "", "global", "x", "3M"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["choice", "low", "high", "step", "log", "model", "lr"]), inner, max_size=4)
    ),
    max_leaves=6,
)


def all_keys(section=StudySpec, prefix=""):
    for key in section.model_fields:
        yield prefix + key
        if inner := section_type(section, key):
            yield from all_keys(inner, f"{prefix}{key}.")


@settings(max_examples=600)
@given(key=st.sampled_from([*all_keys(), "space.model.depths", "space.train.lr", "ablation.arms.a"]), value=VALUES)
def test_any_value_is_read_or_refused_with_a_message(key, value):
    try:
        study = load_study({}, [f"{key}={json.dumps(value)}"])
    except InputError as error:
        assert str(error)
    else:
        assert json.loads(json.dumps(study.filled_in()))["name"]


def test_set_overrides_the_file_and_pins_a_factor(load):
    study = load(CLEAN, "train.epochs=8", "model.mlp_ratio=3", "space.train.lr={low: 1e-3, high: 1e-2, log: true}")
    assert (study.spec.train.epochs, study.spec.model.mlp_ratio, study.factors) == (8, 3, ["train.lr"])
    with pytest.raises(InputError, match=r"--set: train\.epoch: unknown key; did you mean epochs"):
        load(CLEAN, "train.epoch=8")


def test_set_pins_a_factor_however_the_space_spells_it():
    space = {"train": {"epochs": {"choice": [2, 30]}}, "model.heads": {"choice": [1, 2]}}
    assert load_study({"space": space}, ["train.epochs=1", "model.head_dim=6"]).factors == []


def test_paths_start_from_the_study_file(load, tmp_path):
    (tmp_path / "my images").mkdir()
    assert load(CLEAN + "data: {source: .\\my images}").spec.data.source == str(tmp_path / "my images")


def test_a_name_cannot_lead_out_of_the_runs_folder():
    assert study_for_run({"name": "../../etc; rm"}, (), None)[1].path == Path.cwd() / "runs" / "etc_rm"


def test_the_published_schema_is_current_and_takes_the_shipped_studies():
    schema = json.loads((ROOT / "docs" / "study.schema.json").read_text())
    assert schema == json.loads(json_schema()), "run: ablate schema > docs/study.schema.json"
    for path in (ROOT / "search_spaces").glob("*.yaml"):
        jsonschema.validate(read_document(path).content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": {"mlp_raito": 2}}, schema)


def test_the_reference_page_has_every_key_with_its_default_and_meaning():
    def rows(section: type[BaseModel], prefix=""):
        for key, field in section.model_fields.items():
            if inner := section_type(section, key):
                yield from rows(inner, f"{prefix}{key}.")
            else:
                default = "" if field.default is None or key == "name" else f"`{json.dumps(field.default)}`"
                yield f"| `{prefix}{key}` | {default.replace(chr(34), '')} | {' '.join(field.description.split())} |"

    page = (ROOT / "docs" / "study-reference.md").read_text().splitlines()
    assert sorted(line for line in page if line.startswith("| `")) == sorted(rows(StudySpec))


@pytest.mark.parametrize(("depths", "cause"), [("[257]", "equal to 256"), ("[]", "at least 1 item")])
def test_a_list_is_called_empty_only_if_it_is(load, depths, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load(CLEAN.replace("[2, 2]", depths))
    assert str(raised.value).count("model.depths") == 1
