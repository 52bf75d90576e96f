"""Starting Ray so that a local run stays local.

Left alone, Ray listens on the machine's outward address. Its dashboard also asks cloud metadata addresses who the
provider is, unless HOME holds a cluster's settings file. So that one process is started with a private HOME that holds
an empty one. Workers keep the user's HOME, with its credentials and caches, and none of the user's files is touched.
"""

import os
import secrets
import site
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config

from ablate.errors import RunFailed
from ablate.execution.environment import environment, without_instance_roles
from ablate.execution.ray.scratch import temporary_folder
from ablate.store.files import write_atomically

LOOPBACK = "127.0.0.1,localhost,::1"


def _private_home() -> Path:
    home = temporary_folder() / f"ablate-ray-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    found = home.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise RunFailed(f"{home} must be a folder that only you can open; remove it, or set TMPDIR")
    write_atomically(home / "ray_bootstrap_config.yaml", "{}\n")
    return home


def _token_setting(home: Path) -> dict[str, str]:
    """The user's own token where there is one."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    token = Path.home() / ".ray" / "auth_token"
    if not token.is_file() and not (token := home / "auth_token").is_file():
        write_atomically(token, secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(token)}


def _own_settings(kind: str, command: list[str], home: Path) -> dict[str, str]:
    """For one of Ray's processes, and those that it starts."""
    if kind == ray_constants.PROCESS_TYPE_DASHBOARD:
        return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    if kind == ray_constants.PROCESS_TYPE_RAYLET:
        # Ray Train looks for its Ray among the machine's processes. Finding two, it would never free a trial's CPUs.
        address = next(part.partition("=")[2] for part in command if part.startswith("--gcs-address="))
        return {"RAY_ADDRESS": address, **without_instance_roles()}
    return {}


@contextmanager
def kept_local() -> Iterator[list[psutil.Process]]:
    """Start a local Ray inside this, and stay for as long as it runs. The list gets each process that Ray starts."""
    home = _private_home()
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere:",  # a cluster reports even that its reports are off
        "RAY_AUTH_MODE": "token",
        "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # a file takes the place of a /dev/shm that is too small
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo" if Path("/sys/class/net/lo").exists() else "lo0",
        # Or parts of Ray would talk to each other through the user's proxy.
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK])),
        **_token_setting(home),
    }
    start_process, started = services.start_ray_process, list[psutil.Process]()

    def start(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        options["env_updates"] = (options.get("env_updates") or {}) | _own_settings(kind, command, home)
        info = start_process(command, kind, *arguments, **options)
        started.append(psutil.Process(info.process.pid))
        return info

    with (
        environment(settings),
        mock.patch.object(services, "start_ray_process", start),
        # Ray reads this and the next two once, and the user's program may have imported it already.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Its handler would abort the process three seconds after a SIGTERM, in the middle of our cleaning up.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        yield started
