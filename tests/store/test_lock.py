"""The lock on a file system without `flock`, held by real processes that pass for other nodes'."""

import errno
import fcntl
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ablate.errors import InputError
from ablate.store import lock
from ablate.store.folder import RunFolder
from ablate.store.heartbeat import HEARTBEAT, Heartbeat
from tests import fake_runs as fake
from tests.studies import ROOT

HOLDER = """
import errno, fcntl, socket, sys
from ablate.store import lock
from ablate.store.folder import RunFolder
def missing(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = missing, lambda: "another-node"
lock.SILENCE_SECONDS, lock.RENEWAL_SECONDS = map(float, sys.argv[2:])
with (folder := RunFolder(sys.argv[1])).locked():
    manifest = folder.manifest()
    print("held", flush=True)
    input()
    folder.write_manifest(manifest.model_copy(update={"name": "the holder's"}))
"""


@pytest.fixture
def folder(tmp_path):
    return fake.write(tmp_path, fake.search(2))


@pytest.fixture
def lose_flock(monkeypatch):
    def lose(number=errno.ENOSYS):
        def missing(*_):
            raise OSError(number, "no locks here")

        monkeypatch.setattr(fcntl, "flock", missing)

    return lose


@pytest.fixture
def held(folder, monkeypatch):
    @contextmanager
    def hold(lease, renewal):
        monkeypatch.setattr(lock, "SILENCE_SECONDS", lease)
        monkeypatch.setattr(lock, "RENEWAL_SECONDS", renewal)
        command = [sys.executable, "-c", HOLDER, str(folder.path), str(lease), str(renewal)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as holder:
            try:
                assert holder.stdout.readline() == "held\n"
                yield holder
            finally:
                holder.kill()

    return hold


def test_a_live_holder_keeps_out_a_node_with_flock_and_one_without(folder, held, lose_flock):
    with held(lease=90, renewal=0.05) as holder:
        with pytest.raises(InputError, match="another ablate process"), folder.locked():
            pass
        lose_flock()
        with pytest.raises(InputError, match="another ablate process"), folder.locked():
            pass
        holder.communicate("\n")
    with folder.locked():
        assert (holder.returncode, folder.manifest().name) == (0, "the holder's")


def test_a_job_that_is_requeued_on_another_node_gets_in(folder, held, lose_flock):
    with held(lease=1, renewal=0.05) as holder:
        holder.kill(), holder.wait()
    assert "another-node" in (folder.path / lock.LEASE).read_text()
    (folder.path / lock.LOCK).write_text("4242\nanother-node\n")  # the marker that a release would have left
    lose_flock()
    with folder.locked():
        folder.write_record(fake.record(2))
    assert len(folder.read().records) == 3 and not (folder.path / lock.LEASE).exists()


def test_a_suspended_holder_that_has_lost_its_lease_writes_nothing_more(folder, held, lose_flock):
    name = folder.manifest().name
    with held(lease=1, renewal=0.5) as holder:
        holder.send_signal(signal.SIGSTOP)
        lose_flock()
        with folder.locked():
            holder.send_signal(signal.SIGCONT)
            _, said = holder.communicate("\n")
            assert (holder.returncode, folder.manifest().name) == (1, name) and "lost its hold" in said
            folder.write_record(fake.record(2))


def test_a_node_without_flock_sees_the_heartbeat_of_one_with_it(folder, lose_flock):
    lose_flock()
    (folder.path / HEARTBEAT).write_text(Heartbeat(host="login-node", done=0, total=2).model_dump_json())
    with pytest.raises(InputError, match="another ablate process"), folder.locked():
        pass
    assert not (folder.path / lock.LEASE).exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_new_folder_is_not_foreign_for_its_lease(tmp_path, lose_flock, number):
    lose_flock(number)
    with (folder := RunFolder(tmp_path / "new")).locked(new=True):
        assert (folder.path / lock.LEASE).exists()
        folder.refuse_foreign()
