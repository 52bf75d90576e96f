"""A connection to Ray for one launch: a private local one, or the cluster that the user named."""

import logging
import os
import shlex
import shutil
import signal
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private.node import Node
from ray._private.utils import resolve_object_store_memory

from ablate.console import notify
from ablate.errors import InputError, Interrupted, RunFailed
from ablate.execution.environment import environment
from ablate.execution.ray.local import kept_local
from ablate.execution.ray.remote import STOP_SIGNALS
from ablate.execution.ray.scratch import keep_logs, scratch_folder
from ablate.execution.resources import Machine, usable_cpus
from ablate.memory import free_bytes

STARTS = 3  # Ray gives each of its parts 30 seconds, which a loaded machine can miss
QUIET = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the records are the checkpoint
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # the loop limits them
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",
}


@dataclass
class Session:
    dashboard: str | None
    token_command: str | None = None
    had_failure: bool = False
    logs: Path | None = None  # where a local Ray's are kept after a failure
    start: Future[None] | None = None  # of a local Ray; the first two are set when it is done

    def wait(self) -> None:
        if self.start:
            self.start.result()


def cluster_address(address: str | None) -> str | None:
    """The cluster that was asked for, or None for a private local Ray."""
    if ray.is_initialized():
        return "auto"  # the user's program has made the connection
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address.startswith(("ray://", "http://", "https://")):
        raise InputError(f"{address}: run on a node of the cluster with --address HOST:PORT, or use `ray job submit`")
    return None if not address or address == "local" else address


def _token_command() -> str:
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    program = "ray" if shutil.which("ray") else f"{sysconfig.get_path('scripts')}/ray"
    return (f"RAY_AUTH_TOKEN_PATH={shlex.quote(path)} " if path else "") + f"{shlex.quote(program)} get-auth-token"


@contextmanager
def _quiet() -> Iterator[None]:
    loggers = {logging.getLogger(name): logging.getLogger(name).level for name in ("ray", "ray.tune", "optuna")}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with environment(QUIET), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(ray|optuna)\b")
            warnings.filterwarnings("ignore", category=FutureWarning)
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _init(**options: object) -> str | None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts its own debugger behind `breakpoint()`, which would spoil a later run in this process.
        with environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
            started = ray.init(log_to_driver=False, configure_logging=False, **options)  # type: ignore[arg-type]
    except SystemExit:  # from the SIGTERM handler that Ray puts in place of ours
        raise Interrupted(signal.SIGTERM) from None
    finally:
        with suppress(ValueError):  # not in the main thread
            signal.signal(signal.SIGTERM, handler)
    return f"http://{started.dashboard_url}" if started.dashboard_url else None


def _end_ray(parts: list[psutil.Process]) -> None:
    """Ray's own processes and their descendants, and no other child of this one, such as a logger's service."""
    started = list(parts)
    for part in parts:
        with suppress(psutil.NoSuchProcess):
            started += part.children(recursive=True)
    kill_all = Node.kill_all_processes
    try:
        # They have SIGTERM blocked, so Ray would wait a second in vain for each.
        with mock.patch.object(Node, "kill_all_processes", lambda node, **_: kill_all(node, check_alive=False)):
            ray.shutdown()
    finally:
        for process in started:  # workers and agents outlive the node by some seconds otherwise
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _memory() -> dict[str, int]:
    """Shared out as Ray does it. Ray itself sees a container's limit, and not a batch job's."""
    free = free_bytes()
    objects = resolve_object_store_memory(free)
    return {"object_store_memory": objects, "_memory": free - objects}


def _start_local(parts: list[psutil.Process], **options: object) -> str | None:
    for attempt in range(1, STARTS + 1):
        try:
            return _init(address="local", dashboard_host="127.0.0.1", **options)
        except Exception as error:  # Ray's time-outs have no type of their own
            _end_ray(parts)
            reason = " ".join(str(error).split())[:300]
        if attempt < STARTS:
            notify(f"Ray did not start, and is tried again: {reason}")
    raise RunFailed(f"Ray did not start in {STARTS} tries: {reason}")


@contextmanager
def starting_ray(machine: Machine | None, then: Callable[[], None] = lambda: None) -> Iterator[Session]:
    """A private local Ray, which starts in the background and calls `then`. Without a machine, it counts the GPUs."""
    session, cpus, gpus = Session(None), machine.cpus if machine else usable_cpus(), machine.gpus if machine else None

    def start() -> None:
        # Ray's processes inherit the mask, and so outlive a signal to the whole job, as from Slurm or a terminal.
        # With Ray gone first, the driver would wait a minute for it and die without a report.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        session.dashboard = _start_local(parts, num_cpus=cpus, num_gpus=gpus, _temp_dir=str(scratch), **_memory())
        session.token_command = _token_command()
        then()

    # The thread stays to the end: Linux ends Ray's processes with the thread that started them.
    with (
        _quiet(),
        kept_local() as parts,
        scratch_folder() as scratch,
        ThreadPoolExecutor(1) as thread,
    ):
        try:
            session.start = thread.submit(start)
            yield session
        except Exception as error:
            session.had_failure |= not isinstance(error, InputError)
            raise
        finally:
            thread.submit(_end_ray, parts).result()  # after the start, if that is still under way
            if session.had_failure and session.logs:
                keep_logs(scratch, session.logs)


@contextmanager
def joined_ray(address: str) -> Iterator[Session]:
    """The cluster at this address. A connection that the user's program has made is used, and left open."""
    with _quiet():
        if ray.is_initialized():
            yield Session(None)
            return
        try:
            try:
                dashboard = _init(address=address)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
            yield Session(dashboard, _token_command())
        finally:
            ray.shutdown()
