"""What Slurm or PBS has granted this job. Many sites bind no job to its CPUs, and put none in a control group."""

import os
import resource

# By the variable that shows a job to be that system's. NCPUS is PBS Professional's, and PBS_NUM_PPN is Torque's.
CPU_VARIABLES = {"SLURM_JOB_ID": ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"), "PBS_JOBID": ("NCPUS", "PBS_NUM_PPN")}
MEBIBYTE = 2**20  # Slurm's unit


def _count(variable: str) -> int:
    """0 if it is not set. That is also how Slurm writes "all that the node has"."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def cpu_grants() -> list[int]:
    """On this node. The smallest holds, and outside a job there is none."""
    names = [name for job, variables in CPU_VARIABLES.items() if job in os.environ for name in variables]
    return list(filter(None, map(_count, names)))


def memory_grants() -> list[int]:
    """The same in bytes."""
    grants = []
    if "SLURM_JOB_ID" in os.environ:
        cpus = _count("SLURM_CPUS_ON_NODE") or _count("SLURM_CPUS_PER_TASK")
        grants += [
            MEBIBYTE * _count("SLURM_MEM_PER_NODE"),
            MEBIBYTE * _count("SLURM_MEM_PER_CPU") * cpus,
            MEBIBYTE * _count("SLURM_MEM_PER_GPU") * _count("SLURM_GPUS_ON_NODE"),
        ]
    if "PBS_JOBID" in os.environ:  # it has no variable for `mem`, but sets this limit, which Linux does not enforce
        grants.append(resource.getrlimit(resource.RLIMIT_RSS)[0])
    return [grant for grant in grants if grant > 0]
