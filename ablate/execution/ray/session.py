"""A connection to Ray for one launch: a private local one, or the cluster that the user named."""

import logging
import os
import shlex
import shutil
import signal
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray

from ablate.console import notify
from ablate.errors import InputError, Interrupted, RunFailed
from ablate.execution.environment import environment
from ablate.execution.ray.local import kept_local
from ablate.execution.ray.scratch import keep_logs, scratch_folder
from ablate.execution.resources import Machine

STARTS = 3  # Ray gives each of its parts 30 seconds, which a loaded machine can miss
STOP_SIGNALS = [signal.SIGTERM, signal.SIGHUP]
SPARE_OBJECT_STORE = 300_000_000
QUIET = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner at any verbosity
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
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
    had_failure: bool = False  # then a local Ray's logs are kept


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


@contextmanager
def _stop_signals_held_back() -> Iterator[None]:
    """Processes started here inherit the mask, so Ray outlives a signal to the whole job, as from Slurm or a terminal.

    With Ray gone first, the driver would wait a minute for it and die without a report.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_ray(parts: list[psutil.Process]) -> None:
    """Ray's own processes and their descendants, and no other child of this one, such as a logger's service."""
    started = list(parts)
    for part in parts:
        with suppress(psutil.NoSuchProcess):
            started += part.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in started:  # workers and agents outlive the node by some seconds otherwise
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _start_local(parts: list[psutil.Process], **options: object) -> str | None:
    for attempt in range(1, STARTS + 1):
        try:
            with _stop_signals_held_back():
                return _init(address="local", dashboard_host="127.0.0.1", **options)
        except Exception as error:  # Ray's time-outs have no type of their own
            _end_ray(parts)
            reason = " ".join(str(error).split())[:300]
        if attempt < STARTS:
            notify(f"Ray did not start, and is tried again: {reason}")
    raise RunFailed(f"Ray did not start in {STARTS} tries: {reason}")


@contextmanager
def _local(machine: Machine, shared_bytes: int, logs: Path | None) -> Iterator[Session]:
    session = Session(None)
    with kept_local() as parts, scratch_folder() as scratch:
        try:
            session.dashboard = _start_local(
                parts,
                num_cpus=machine.cpus,
                num_gpus=machine.gpus,
                object_store_memory=shared_bytes + SPARE_OBJECT_STORE,
                _temp_dir=str(scratch),
            )
            session.token_command = _token_command()
            yield session
        except Exception as error:
            session.had_failure |= not isinstance(error, InputError)
            raise
        finally:
            _end_ray(parts)
            if session.had_failure and logs:
                keep_logs(scratch, logs)


@contextmanager
def _joined(address: str) -> Iterator[Session]:
    try:
        try:
            dashboard = _init(address=address)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
        yield Session(dashboard, _token_command())
    finally:
        ray.shutdown()


@contextmanager
def ray_session(
    address: str | None, machine: Machine, shared_bytes: int, logs: Path | None = None
) -> Iterator[Session]:
    """After a failure, a local Ray's logs are copied to the folder `logs`."""
    with _quiet():
        if ray.is_initialized():
            yield Session(None)
        else:
            with _joined(address) if address else _local(machine, shared_bytes, logs) as session:
                yield session
