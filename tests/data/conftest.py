import pytest
import torch
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The library reads its environment on import, so these are set where it keeps them."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.setattr(constants, name, True)


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes threads only wait for one another."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
