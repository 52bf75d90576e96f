"""`logging`, read back by each tool's own reader."""

import os
import signal
import struct
import sys
import threading
import time

import pytest

from ablate.errors import InputError, Interrupted, RunFailed
from ablate.execution.loggers import feed
from ablate.execution.loggers.to_tensorboard import TensorBoardLogger
from ablate.plan.loading import load_study
from ablate.store.writer import RunWriter
from tests import fake_runs as fake
from tests.execution.made_up import MadeUp, confirm_on, halting_in, pretend_run
from tests.proxy import proxy  # noqa: F401
from tests.studies import records, start, study, write_study


@pytest.fixture
def content(images):
    space = {"model.embed_dim": {"choice": [8, 16]}}
    return study(images, train={"epochs": 3}, space=space, search={"sampler": "random"})


def recorded(run):
    return {r.name: [(e.epoch, pytest.approx(e.accuracy)) for e in r.curve] for r in records(run)}


def in_tensorboard(run, tag="val/accuracy"):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    reader = EventMultiplexer().AddRunsFromDirectory(str(run / "logs" / "tensorboard")).Reload()
    names = [name for name, tags in reader.Runs().items() if tag in tags["scalars"]]
    return {name: [(event.step, event.value) for event in reader.Scalars(name, tag)] for name in names}


def width_in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    content = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    return metadata.parse_session_start_info_plugin_data(content).hparams["model.embed_dim"].number_value


def in_wandb(run):
    """Its files are a log of records, which is what `wandb sync` uploads."""
    from wandb.proto.wandb_internal_pb2 import Record

    curves = {}
    for file in run.glob("logs/wandb/wandb/offline-run-*/*.wandb"):
        content, entries = file.read_bytes()[7:], []
        while content:  # LevelDB's framing: a checksum, a length and a kind, which is 1 for a whole record
            _, length, kind = struct.unpack("<IHB", content[:7])
            assert kind == 1
            entries.append(Record.FromString(content[7 : 7 + length]))
            content = content[7 + length :]
        name = next(entry.run.display_name for entry in entries if entry.HasField("run"))
        steps = [entry.history for entry in entries if entry.HasField("history")]
        curves[name] = [
            (step.step.num, float(item.value_json))
            for step in steps
            for item in step.item
            if "val/accuracy" in (item.key, *item.nested_key)
        ]
    return curves


@pytest.mark.slow
def test_all_three_get_the_curves_and_settings_and_none_calls_out(content, proxy, tmp_path):  # noqa: F811
    from mlflow import MlflowClient

    address, asked = proxy
    # As on a user's machine: the libraries keep quiet by themselves where they see a test or a CI.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "http_proxy": address, "https_proxy": address}
    file = write_study(tmp_path / "s.yaml", content | {"logging": ["TensorBoard", "mlflow", "W&B"]})
    run = tmp_path / "50% of a run?"
    process = start(file, "--in-process", "--out", run, log=tmp_path / "log", cwd=tmp_path, env=environment)
    process.communicate(timeout=300)
    log = (tmp_path / "log").read_text()
    assert (process.returncode, asked, "failed" in log) == (0, [], False), log

    client = MlflowClient(log.partition("Logging to mlflow: ")[2].splitlines()[0])
    found = {
        each.info.run_name: each for each in client.search_runs([client.get_experiment_by_name("s").experiment_id])
    }
    in_mlflow = {
        name: [(point.step, point.value) for point in client.get_metric_history(each.info.run_id, "val/accuracy")]
        for name, each in found.items()
    }
    assert len(recorded(run)) == 2 and (run / "logs" / "mlflow" / "mlflow.db").exists()
    assert [in_tensorboard(run), in_mlflow, in_wandb(run)] == [recorded(run)] * 3
    for record in records(run):
        width, logged = record.model["embed_dim"], found[record.name]
        assert (logged.data.params["model.embed_dim"], logged.info.status) == (str(width), "FINISHED")
        assert width_in_tensorboard(run / "logs" / "tensorboard" / record.name) == width


def test_a_resumed_trial_has_one_whole_curve_and_a_confirmation_its_test_score(content, tmp_path):
    with pytest.raises(RunFailed):
        pretend_run(content, tmp_path, halting_in(0), at_once=1)
    assert not (tmp_path / "logs").exists()
    with pytest.raises(RunFailed):
        pretend_run(content, tmp_path, halting_in(1), at_once=1, overrides=["logging=tensorboard"])
    pretend_run(content, tmp_path, overrides=["logging=tensorboard"])
    fresh = confirm_on(MadeUp(), tmp_path, 1).records[2:]
    assert in_tensorboard(tmp_path) == recorded(tmp_path)
    assert in_tensorboard(tmp_path, "test/accuracy") == {r.name: [(3, pytest.approx(r.test_accuracy))] for r in fresh}


@pytest.mark.parametrize("fault", ["__init__", "create", "send", "hang"])
def test_a_logger_that_fails_costs_no_trial_and_catches_up(content, tmp_path, capsys, fault):
    content["logging"], released = ["tensorboard"], threading.Event()

    def broken(*arguments):
        if fault == "hang":
            released.wait()
        raise OSError("no space left")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorBoardLogger, "create" if fault == "hang" else fault, broken)
        patch.setattr(feed, "PATIENCE_SECONDS", 0.1 if fault == "hang" else 60)
        assert [record.status for record in pretend_run(content, tmp_path).records] == ["complete"] * 2
        assert capsys.readouterr().err.count("Logging to tensorboard failed") == 1
        released.set()
    pretend_run(content, tmp_path)
    assert in_tensorboard(tmp_path) == recorded(tmp_path)


@pytest.fixture
def store(tmp_path):
    return RunWriter(fake.write(tmp_path, fake.search(20)))


@pytest.fixture
def calls(monkeypatch):
    """The trials whose runs are made, and those that are sent, in place of TensorBoard's files."""
    created, sent = [], []
    monkeypatch.setattr(TensorBoardLogger, "create", lambda _, record: created.append(record.trial) or record.name)
    monkeypatch.setattr(TensorBoardLogger, "send", lambda _, run, record, epochs: sent.append(record.trial))
    return created, sent


def log_all(store):
    with feed.logging_to(["tensorboard"], store):
        pass


def test_a_send_only_adds_to_the_log_and_a_killed_launch_loses_only_its_torn_line(store, calls, monkeypatch):
    file, contents = store.folder.logs / "tensorboard" / "sent.json", []
    with monkeypatch.context() as patch:
        patch.setattr(TensorBoardLogger, "send", lambda *_: contents.append(file.read_bytes()))
        log_all(store)
    assert len(contents) == 20 and all(map(bytes.startswith, contents[1:], contents))
    file.write_bytes(contents[-1][:-3])
    log_all(store)
    log_all(store)
    assert calls == ([*range(20), 19], [19])


def test_a_run_that_took_no_epochs_is_not_made_again(store, calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TensorBoardLogger, "send", lambda *_: 1 / 0)
        log_all(store)
    log_all(store)
    assert calls == (list(range(20)), list(range(20)))


def test_an_interrupted_launch_leaves_its_backlog_to_the_next(store, calls, monkeypatch):
    """A batch job has only minutes in which to stop."""
    join, permits, (_, sent) = threading.Thread.join, threading.Semaphore(0), calls

    def send_when_permitted(logger, run, record, epochs):
        permits.acquire()
        sent.append(record.trial)

    def one_send_to_each_wait(thread, seconds):
        before = len(sent)
        permits.release()
        while len(sent) == before and thread.is_alive():
            time.sleep(0.001)
        join(thread, 0.02)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TensorBoardLogger, "send", send_when_permitted)
        patch.setattr(threading.Thread, "join", one_send_to_each_wait)
        with feed.logging_to(["tensorboard"], store):
            raise Interrupted(signal.SIGTERM)
    assert len(sent) <= 2


def test_a_misspelt_or_missing_logger_is_refused_before_training(content, monkeypatch):
    with pytest.raises(InputError, match="did you mean tensorboard"):
        load_study(content | {"logging": "tensorbord"})
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install 'ablate\[wandb\]'"):
        load_study(content | {"logging": ["wandb"]})
