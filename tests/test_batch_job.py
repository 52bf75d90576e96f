"""A job that is bound to no CPUs and lies in no control group, with the variables that Slurm and PBS set."""

import os
import resource

import psutil
import pytest

from ablate.execution.resources import usable_cpus
from ablate.memory import total_bytes

SLURM, PBS, GIB = {"SLURM_JOB_ID": "1"}, {"PBS_JOBID": "1.server"}, 2**30


@pytest.fixture
def job(monkeypatch, limit_memory):
    """On a node of 64 CPUs and 256 GiB."""

    def enter(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "NCPUS"))]:
        monkeypatch.delenv(name)
    memory = psutil.virtual_memory()._replace(total=256 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    return enter


@pytest.mark.parametrize(
    ("variables", "cpus", "gibibytes"),
    [
        (SLURM | {"SLURM_CPUS_PER_TASK": "1", "SLURM_CPUS_ON_NODE": "2", "SLURM_MEM_PER_NODE": "4096"}, 1, 4),
        (SLURM | {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "2048"}, 8, 16),
        (SLURM | {"SLURM_GPUS_ON_NODE": "4", "SLURM_MEM_PER_GPU": "10240"}, 64, 40),
        (SLURM | {"SLURM_CPUS_PER_TASK": "128", "SLURM_MEM_PER_NODE": "0"}, 64, 256),
        (SLURM | {"SLURM_CPUS_PER_TASK": "", "SLURM_MEM_PER_NODE": "lots"}, 64, 256),
        (PBS | {"NCPUS": "4"}, 4, 256),
        (PBS | {"PBS_NUM_PPN": "6"}, 6, 256),
        ({"NCPUS": "4"}, 64, 256),
    ],
)
def test_a_job_has_what_it_was_granted(job, variables, cpus, gibibytes):
    job(variables)
    assert (usable_cpus(), total_bytes()) == (cpus, gibibytes * GIB)


def test_pbs_grants_memory_by_a_limit_on_the_process(job):
    before = resource.getrlimit(resource.RLIMIT_RSS)
    resource.setrlimit(resource.RLIMIT_RSS, (8 * GIB, before[1]))
    try:
        assert total_bytes() == 256 * GIB
        job(PBS)
        assert total_bytes() == 8 * GIB
    finally:
        resource.setrlimit(resource.RLIMIT_RSS, before)


def test_the_local_ray_is_started_with_no_more(job, monkeypatch):
    from ablate.execution.ray import session

    options = {}
    monkeypatch.setattr(session, "_init", lambda **given: options.update(given))
    job(SLURM | {"SLURM_CPUS_PER_TASK": "3", "SLURM_MEM_PER_NODE": "1024"})
    with session.starting_ray(None) as started:
        started.wait()
    assert options["num_cpus"] == 3
    assert 0 < options["object_store_memory"] < options["_memory"] <= GIB - options["object_store_memory"]
