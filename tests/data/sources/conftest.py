"""Real images in class folders, which every other form of them must equal."""

import pytest

from tests.data.made_up import clothes, outcome, spec


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return clothes(tmp_path_factory.mktemp("clothes"))


@pytest.fixture(scope="session")
def folder_outcome(photos):
    found = outcome(spec(photos))
    assert found[2][0] > 0.75
    return found
