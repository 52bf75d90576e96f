import json
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from ablate.errors import InputError
from tests.data.hub import serving
from tests.data.made_up import (
    as_parquet,
    opened,
    outcome,
    spec,
)
from tests.studies import command, study, write_study


@pytest.fixture
def hub(tmp_path, monkeypatch):
    @contextmanager
    def start(folder):
        with serving(folder) as (address, asked), monkeypatch.context() as patch:
            patch.setenv("no_proxy", "127.0.0.1")
            patch.setattr(constants, "ENDPOINT", address)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
            )
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            yield asked

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return start


def test_the_hub_equals_the_folder_also_offline_and_sends_no_script(photos, folder_outcome, tmp_path, hub):
    (as_parquet(photos, tmp_path / "repo") / "pets.py").write_text("raise SystemExit")
    with hub(tmp_path / "repo") as asked:
        assert outcome(spec("hf://owner/pets")) == folder_outcome
    assert all("owner/pets" in path and not path.endswith(".py") for path in asked)
    assert outcome(spec("hf://datasets/owner/pets")) == folder_outcome


def test_a_study_file_takes_the_hubs_address_for_no_path(photos, tmp_path, hub, capsys):
    file = write_study(tmp_path / "a.yaml", study("hf://owner/pets"))
    with hub(as_parquet(photos, tmp_path / "repo")):
        splits = json.loads(command(capsys, "check", file, "--json"))["data"]["splits"]
    assert [split["images"] for split in splits.values()] == [81, 9, 12]


def test_a_wrong_address_is_refused_before_any_download(photos, folder_outcome, tmp_path, hub):
    as_parquet(photos, tmp_path / "repo/large"), as_parquet(photos, tmp_path / "repo/small")
    causes = {
        "owner/pets": "several data sets",
        "owner/pets/x": "no Parquet",
        "owner/x": "cannot download",
        "x": "expected",
        "owner/pets/../x": "expected",
    }
    with hub(tmp_path / "repo") as asked:
        for address, cause in causes.items():
            with pytest.raises(InputError, match=cause):
                opened(f"hf://{address}")
        assert not any("/resolve/" in path for path in asked)
        assert opened("hf://owner/pets@v2/small").fingerprint == folder_outcome[1]
        assert not any("large" in path for path in asked)


@pytest.mark.parametrize(
    "address", ["refs/convert/parquet", "refs/convert/parquet/default", "refs%2Fconvert%2Fparquet"]
)
def test_the_hubs_own_conversion_is_one_revision(photos, folder_outcome, tmp_path, hub, address):
    with hub(as_parquet(photos, tmp_path / "repo", "default/{}/000{}.parquet")) as asked:
        assert opened(f"hf://owner/pets@{address}").fingerprint == folder_outcome[1]
    assert "/api/datasets/owner/pets/revision/refs/convert/parquet" in asked
