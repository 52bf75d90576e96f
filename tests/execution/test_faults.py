import pytest

from tests.faults import run_faults

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]  # one Ray at a time


def test_a_study_that_is_killed_and_interrupted_ends_as_an_undisturbed_one(images, tmp_path):
    assert [record.status for record in run_faults(tmp_path, images, kills=4, seed=0, crowd=2)] == ["complete"] * 8
