import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The library reads its environment on import, so these are set where it keeps them."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.setattr(constants, name, True)
