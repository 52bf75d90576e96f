"""Which worker each task goes to."""

from collections.abc import Iterable, Sequence

FULL = 1 + 1e-9  # a worker's load; nine ninths add up to a little more than 1


def place(waiting: Iterable[float], held: Sequence[float]) -> list[int]:
    """From the tasks' loads and the workers', a worker for each of the first tasks: the least loaded, or of those
    the first. No task overtakes one that has no room yet, or a large one might never get it."""
    loads, chosen = list(held), []
    for load in waiting:
        worker = min(range(len(loads)), key=loads.__getitem__, default=None)
        if worker is None or loads[worker] + load > FULL:
            break
        loads[worker] += load
        chosen.append(worker)
    return chosen
