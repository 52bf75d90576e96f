import os
import time

from ablate.store import folder as folders
from ablate.store.heartbeat import SILENCE_SECONDS
from ablate.store.watching import RunWatcher
from tests import fake_runs as fake


def test_a_look_reads_only_what_changed(tmp_path, monkeypatch):
    folder = fake.write(tmp_path, fake.search(30))
    fake.beat(folder)
    folder.write_record(fake.record(30, status="running"))
    watcher, opened, read_bytes = RunWatcher(folder), [], folders.Path.read_bytes
    first = watcher.look()
    monkeypatch.setattr(folders.Path, "read_bytes", lambda path: opened.append(path.name) or read_bytes(path))
    assert watcher.look() == first and opened == [".heartbeat.json"]

    folder.write_record(fake.record(30, status="running", curve=fake.record(0).curve[:2]))
    an_epoch_on = watcher.look()
    assert opened[2:] == ["00030.json"]
    assert an_epoch_on.results_version == first.results_version and an_epoch_on.version != first.version

    folder.write_record(fake.record(30))
    folder.record_file(2).write_text("{")
    folder.record_file(3).unlink()
    last, whole = watcher.look(), folder.read()
    assert last.results_version != first.results_version
    assert (last.snapshot.records, last.snapshot.damaged) == (whole.records, [folder.record_file(2)])


def test_a_launch_on_another_machine_is_alive_while_its_heartbeat_changes(tmp_path, monkeypatch):
    folder, now = fake.write(tmp_path, fake.search(1)), time.time()
    watcher, elsewhere = RunWatcher(folder), {"host": "elsewhere", "pid": 2**22 + os.getpid()}
    fake.beat(folder, **elsewhere)
    assert RunWatcher(folder).look().alive
    fake.beat(folder, written=now - 3600, **elsewhere)
    assert not watcher.look().alive
    fake.beat(folder, written=now - 3590, **elsewhere)  # so it was its clock
    assert watcher.look().alive
    monkeypatch.setattr(time, "time", lambda: now + 10 * SILENCE_SECONDS)
    assert not watcher.look().alive
    assert not (tmp_path / ".lock").exists()
