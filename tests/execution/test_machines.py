"""A local run on the machines that users have: in a container, under a batch system, over a terminal that closes."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import boto3
import psutil
import pytest
import ray
import safetensors.torch
import torch
from moto.server import create_backend_app
from sklearn import metrics
from werkzeug.serving import make_server

import ablate
from ablate.errors import RunFailed
from ablate.execution.environment import environment
from ablate.execution.ray.session import starting_ray
from ablate.execution.resources import Machine
from ablate.store.folder import RunFolder
from tests.execution.ray.test_local_run import is_loopback
from tests.faults import living
from tests.studies import ROOT, command, records, study, wait_for, write_class_folders, write_study

pytestmark = [pytest.mark.xdist_group("other ray"), pytest.mark.slow]  # the slow tests' second half

TROUBLES = str(ROOT / "tests" / "execution" / "troubles.py")
RUN = [sys.executable, "-m", "ablate.run"]
SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k none /dev/shm && exec "$@"', "sh"]
SURROUNDINGS = """\
import json, os, pathlib, psutil
from huggingface_hub import constants

if "RAY_RAYLET_PID" in os.environ:
    found = psutil.Process().environ()["HOME"], constants.HF_HOME
    pathlib.Path({folder!r}, f"worker-{{os.getpid()}}").write_text(json.dumps(found))
"""


@pytest.fixture(scope="module")
def bucket():
    """An S3 server that, as Amazon's does, denies a request with no signature."""
    s3 = create_backend_app("s3")

    def guarded(request, respond):
        if "Credential=from-home/" in request.get("HTTP_AUTHORIZATION", ""):
            return s3(request, respond)
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    server = make_server("127.0.0.1", 0, guarded, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint, keys = f"127.0.0.1:{server.port}", {"aws_access_key_id": "from-home", "aws_secret_access_key": "x"}
    boto3.client("s3", endpoint_url=f"http://{endpoint}", region_name="us-east-1", **keys).create_bucket(Bucket="runs")
    yield f"s3://runs/here?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    server.shutdown()


def bare_environment(home):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "HF_", "RAY_", "XDG_"))}
    return kept | {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def job(images, bucket, tmp_path_factory):
    """One launch with all of it: data-parallel, streamed, to S3, with a long TMPDIR and nobody reading its output."""
    root = tmp_path_factory.mktemp("job")
    (root / "home" / ".aws").mkdir(parents=True)
    (root / "home/.aws/credentials").write_text("[default]\naws_access_key_id=from-home\naws_secret_access_key=x\n")
    (root / "surroundings.py").write_text(SURROUNDINGS.format(folder=str(root)))
    (scratch := root / ("slurm-" * 20)).mkdir()
    options = {"trouble": "gate", "folder": str(root)}
    content = study(
        write_class_folders(images, root / "images"),
        plugins=[TROUBLES, "surroundings.py"],
        data={"cache_bytes": 1, "image_size": 128, "channels": 3},  # a process's share of a batch is 492 kB or more
        model={"block": ["attention", "troubled"], "depths": [2, 1], "patch_size": 32, "options": options},
        # 400 images in batches of 21 leave a last batch of one, so that a process gets nothing.
        train={"batch_size": 21, "optimizer": "sgd", "lr": 0.02},
        resources={"workers_per_trial": 2, "loader_workers": 1, "gpus_per_trial": 0, "storage": bucket},
    )
    has_small_shm = subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode == 0
    # Two processes with a loader each need four CPUs.
    program = "import joblib, sys, ablate.cli; joblib.cpu_count = lambda: 4; ablate.cli.main(sys.argv[1:])"
    arguments = [sys.executable, "-c", program, "run", write_study(root / "s.yaml", content), "--out", root / "run"]
    process = subprocess.Popen(
        SMALL_SHM * has_small_shm + arguments,
        env=bare_environment(root / "home") | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        process.stdout.readline()
        process.stdout.close()
        wait_for(lambda: len(list(root.glob("waiting-*"))) == 2, process, seconds=600)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        sockets = {member.pid: member.net_connections("inet") for member in living(family)}
        (root / "open").touch()
        status = process.wait(300)
    finally:
        process.kill()
    return SimpleNamespace(root=root, scratch=scratch, status=status, sockets=sockets, has_small_shm=has_small_shm)


def test_every_socket_of_a_data_parallel_trial_is_on_loopback(job):
    for trainer in job.root.glob("waiting-*"):
        assert any(socket.status == "LISTEN" for socket in job.sockets[int(trainer.name.removeprefix("waiting-"))])
    ends = [end for sockets in job.sockets.values() for socket in sockets for end in (socket.laddr, socket.raddr)]
    assert [end for end in ends if end and not is_loopback(end.ip)] == []


def test_two_processes_train_the_weights_that_one_does_and_score_as_scikit_learn(job, capsys):
    alone = ["data.cache_bytes=1G", "resources={}"]
    one = ablate.run_study(job.root / "s.yaml", job.root / "alone", overrides=alone, in_process=True)
    two = ablate.load_run(job.root / "run")
    weights = [safetensors.torch.load_file(RunFolder(run.path).weights_file(0)) for run in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    curves = [run.snapshot.records[0].curve for run in (one, two)]
    assert [epoch.accuracy for epoch in curves[0]] == [epoch.accuracy for epoch in curves[1]]
    assert curves[1][0].loss == pytest.approx(curves[0][0].loss, abs=1e-5)

    command(capsys, "export", two.path, "--out", job.root / "model")
    net, files = ablate.load_model(job.root / "model"), sorted(job.root.glob("images/val/*/*.png"))
    with torch.no_grad():
        shares = net(torch.stack([net.preprocess(file) for file in files])).softmax(1)
    labels, predicted = [file.parent.name for file in files], [net.classes[at] for at in shares.argmax(1)]
    assert two.predictions(0).predicted.tolist() == predicted
    assert two.snapshot.records[0].scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "auc": metrics.roc_auc_score(labels, shares, multi_class="ovr"),
        }
    )


def test_streamed_batches_need_no_room_in_dev_shm(job):
    if not job.has_small_shm:
        pytest.skip("needs the right to mount a /dev/shm of its own")
    (record,) = records(job.root / "run")
    assert record.status == "complete" and record.accuracy > 0.2


def test_a_study_ends_well_although_its_pipe_was_closed(job):
    assert job.status == 0
    assert "complete" in (job.root / "run" / "trials.csv").read_text()


def test_a_long_tmpdir_is_used_and_no_session_is_left(job):
    left = [path.name for path in job.scratch.iterdir() if path.name.startswith(("ablate", "ray"))]
    assert left == [f"ablate-ray-{0 if job.has_small_shm else os.getuid()}"]
    assert not (job.root / "run" / "logs").exists()


def test_workers_have_the_users_credentials_and_caches(job):
    """The bucket took their checkpoints, so they were signed."""
    home, seen = job.root / "home", [json.loads(path.read_text()) for path in job.root.glob("worker-*")]
    assert seen == [[str(home), str(home / ".cache" / "huggingface")]] * 2
    assert (job.root / "run" / "weights" / "00000.safetensors").exists()


def test_without_credentials_the_error_says_how_to_turn_instance_roles_on(images, bucket, tmp_path):
    file = write_study(tmp_path / "s.yaml", study(images, resources={"storage": bucket}))
    ended = subprocess.run([*RUN, file], cwd=tmp_path, env=bare_environment(tmp_path), capture_output=True, text=True)
    assert ended.returncode == 2 and "set AWS_EC2_METADATA_DISABLED=false" in ended.stderr


def test_instance_roles_are_off_unless_the_user_turns_them_on(images, tmp_path, capsys, monkeypatch):
    def noted(*_):
        seen.append(os.environ["AWS_EC2_METADATA_DISABLED"])
        raise RunFailed("it goes no further")

    seen, file = [], write_study(tmp_path / "s.yaml", study(images))
    monkeypatch.setattr("ablate.execution.launch.open_storage", noted)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    command(capsys, "run", file, "--out", tmp_path / "run", status=1)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    command(capsys, "run", file, "--out", tmp_path / "run", status=1)
    assert seen == ["false", "true"]


def test_closing_the_terminal_ends_every_process_and_keeps_the_logs_of_a_failure(images, tmp_path):
    content = study(
        images,
        plugins=[TROUBLES],
        model={"block": "troubled", "options": {"trouble": "raise", "folder": str(tmp_path)}},
        ablation={"arms": {"held": {"model.options.trouble": "gate"}}, "seeds": 1},
        resources={"retries": 0, "max_concurrent": 1},
    )
    (scratch := tmp_path / "tmp").mkdir()
    window, terminal = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *RUN, write_study(tmp_path / "s.yaml", content), "--out", tmp_path / "run"],
        env=os.environ | {"TMPDIR": str(scratch), "TERM": "dumb"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
    )
    try:
        wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
        family = psutil.Process(process.pid).children(recursive=True)
        os.close(window), os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)  # as the shell passes it on to its jobs
        assert process.wait(120) == 128 + signal.SIGHUP
        wait_for(lambda: not living(family), seconds=10)
    finally:
        process.kill()
    assert [record.status for record in records(tmp_path / "run")] == ["failed", "running"]
    assert any("this mixer is broken" in log.read_text() for log in (tmp_path / "run/logs/ray").glob("worker-*.err"))
    assert not list(scratch.glob("*/session_*"))


def test_a_start_that_times_out_is_tried_again(monkeypatch, capsys):
    def impatient_at_first(**options):
        with environment({"RAY_gcs_server_port_wait_time_s": waits.pop(0)}):
            return start(**options)

    start, waits, before = ray.init, ["0", "60"], psutil.Process().children(recursive=True)
    monkeypatch.setattr(ray, "init", impatient_at_first)
    with starting_ray(Machine(1)) as session:
        session.wait()
        assert ray.get(ray.put(7)) == 7
        bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE)  # as a logger starts its service
        assert sum(child.name() == "gcs_server" for child in living(psutil.Process().children())) == 1
    bystander.stdin.close()
    assert bystander.wait() == 0, "it was not ended with Ray"
    assert "Ray did not start, and is tried again" in capsys.readouterr().err

    waits = ["0"] * 3
    with pytest.raises(RunFailed, match="did not start in 3 tries"), starting_ray(Machine(1)) as session:
        session.wait()
    wait_for(lambda: not living(set(psutil.Process().children(recursive=True)) - set(before)), seconds=10)


def test_a_programs_own_sigterm_handler_outlasts_a_local_ray_that_started_in_the_background():
    program = """
import os, signal, time
from ablate.execution.ray.session import starting_ray
signal.signal(signal.SIGTERM, lambda *_: print("heard"))
with starting_ray(None) as session:
    session.wait()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(4)  # Ray's own handler would abort after three"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "heard\n") and "SIGTERM received" not in done.stderr
