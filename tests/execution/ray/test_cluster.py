"""A real Ray cluster of three nodes on loopback, of which one is removed in the middle of a trial."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import boto3
import numpy as np
import pytest
import ray
from moto.server import ThreadedMotoServer
from ray.cluster_utils import Cluster

from ablate.data.dataset import Split
from ablate.data.loading import open_dataset
from ablate.errors import InputError
from ablate.execution.environment import environment
from ablate.execution.executor import LaunchContext, TrialData
from ablate.execution.ray.cluster import inspect_nodes
from ablate.execution.ray.local import kept_local
from ablate.execution.ray.session import joined_ray
from ablate.execution.storage import CheckpointStorage
from ablate.study.data import DataSpec
from tests.studies import ROOT, records, start, study, wait_for, write_study

pytestmark = [pytest.mark.xdist_group("other ray"), pytest.mark.slow]  # the slow tests' second half

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def cluster():
    with kept_local(), environment(CREDENTIALS):
        nodes = {}

        def add(name, **options):
            with environment({"TEST_NODE": name}):
                nodes[name] = cluster.add_node(object_store_memory=100_000_000, node_ip_address="127.0.0.1", **options)

        cluster = Cluster()
        try:
            # Ports of its own, since the slow tests run beside another Ray.
            add("head", num_cpus=0, include_dashboard=True, dashboard_port=0, dashboard_agent_listen_port=0)
            add("stays", num_cpus=1)
            yield cluster, nodes, add
        finally:
            cluster.shutdown()


@pytest.fixture
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "{}:{}".format(*server.get_host_and_port())
    client = boto3.client("s3", endpoint_url=f"http://{endpoint}", region_name="us-east-1")
    client.create_bucket(Bucket="runs")
    yield f"s3://runs/here?endpoint_override={endpoint}&scheme=http&region=us-east-1", client
    server.stop()


@pytest.mark.parametrize("storage", ["shared folder", "s3"])
def test_a_study_completes_although_a_node_is_removed(cluster, bucket, storage, images, tmp_path):
    cluster, nodes, add = cluster
    add("leaves", num_cpus=1)
    uri, client = bucket
    # Only the driver gets to read these.
    plugin, data = (shutil.copy(path, tmp_path) for path in (ROOT / "tests" / "execution" / "troubles.py", images))
    content = study(
        data,
        plugins=[plugin],
        model={"block": "troubled", "options": {"trouble": "gate", "folder": str(tmp_path)}},
        space={"model.mlp_ratio": {"choice": [1, 2]}},
        resources={"checkpoint_every": 1e-6} | ({"storage": uri} if storage == "s3" else {}),
    )
    file, out, log = write_study(tmp_path / "s.yaml", content), tmp_path / "run", tmp_path / "log"
    if storage == "s3":
        process = start(file, "--out", out, log=log, env=os.environ | {"RAY_ADDRESS": cluster.address})
    else:
        process = start(file, "--out", out, "--address", cluster.address, log=log)
    try:
        wait_for(lambda: log.exists() and "Training on" in log.read_text(), process)
        os.remove(plugin), os.remove(data)  # noqa: PTH107
        wait_for(lambda: {path.read_text() for path in tmp_path.glob("waiting-*")} == {"stays", "leaves"}, process)
        first_epochs = [record.curve for record in records(out)]
        keys = [entry["Key"] for entry in client.list_objects_v2(Bucket="runs").get("Contents", [])]
        assert sum(key.endswith(".checkpoint") for key in keys) == (2 if storage == "s3" else 0)
        assert (out / "checkpoints").exists() == (storage != "s3")
        cluster.remove_node(nodes["leaves"], allow_graceful=False)
        wait_for(lambda: "died" in log.read_text(), process)  # a worker outlives its node by a moment
        (tmp_path / "open").touch()
        process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, log.read_text()
    # The node had one worker, and may have had the thin Tune trial of either task.
    assert log.read_text().count("process or node died") in (1, 2) and log.read_text().count("is retried") <= 1
    assert [record.status for record in records(out)] == ["complete"] * 2
    assert [record.curve[:1] for record in records(out)] == first_epochs, "with their timings, so not trained again"
    assert len(list(out.glob("weights/*.safetensors"))) == 2


def test_a_submitted_job_runs_on_the_cluster(cluster, images, tmp_path):
    (job := tmp_path / "job").mkdir()
    write_study(job / "s.yaml", study(Path(shutil.copy(images, job)).name))
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", job]
    command = [sys.executable, "-m", "ablate.run", "s.yaml", "--out", tmp_path / "run"]
    address = f"http://{cluster[1]['head'].webui_url}"
    output = subprocess.run([*submit, "--address", address, "--", *command], capture_output=True, text=True)
    assert [record.status for record in records(tmp_path / "run")] == ["complete"], output
    assert f"Ray dashboard: {address}" in output.stdout, "it joined, and started no Ray of its own"


def test_a_node_that_lacks_the_data_says_so(cluster, images, tmp_path):
    gone = Split(np.array([os.fsencode(tmp_path / "gone.png")]), np.zeros(1, int), np.zeros(1, "u8"), streamed=True)
    dataset = replace(open_dataset(DataSpec(source=str(images))), train=gone)
    storage = CheckpointStorage.at(str(tmp_path), "checkpoints")
    with joined_ray(cluster[0].address), pytest.raises(InputError, match=r"lacks the data.*gone\.png"):
        inspect_nodes(ray.put(LaunchContext({None: TrialData(dataset)}, {}, storage, "accuracy", None)), storage, ())
