import os
import sys

import pytest
from hypothesis import settings

from ablate.registry import KINDS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are so small that more threads only wait on each other
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # here, so that it also holds in fixtures of a wider scope
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """No test, nor any process that it starts, writes to the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABLATE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No test joins a cluster of the machine's, or leaves a block registered or more threads at work."""
    from ablate.usercode import plugins

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    before = [(registry, dict(registry)) for registry in KINDS.values()]
    yield
    plugins.load_plugins([])
    for registry, entries in before:
        registry.clear()
        registry.update(entries)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A little of the shipped sample, as an .npz: real images that train in a moment."""
    from tests.studies import write_images

    return write_images(tmp_path_factory.mktemp("images") / "little.npz")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def limit_memory(tmp_path, monkeypatch):
    """As Slurm does it: on the job's control group, which lies above this process's."""

    def limit(nbytes):
        (root / "job" / "memory.max").write_text(f"{nbytes}\n")

    root = tmp_path / "cgroup"
    (root / "job" / "step").mkdir(parents=True)
    (root / "job" / "step" / "memory.max").write_text("max\n")
    (root / "own").write_text("3:cpu:/elsewhere\n0::/job/step\n")
    monkeypatch.setattr("ablate.memory.CGROUPS", root)
    monkeypatch.setattr("ablate.memory.MEMBERSHIPS", root / "own")
    return limit
