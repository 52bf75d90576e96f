import pytest

from ablate.models.windowed.kernels import choice


@pytest.fixture
def nothing_is_set_aside():
    verdicts = choice._verdicts  # a test that breaks a kernel swaps these for its own
    yield
    assert [key for key, agrees in verdicts.items() if not agrees] == []
