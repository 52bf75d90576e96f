"""Each destination gets every trial once, wherever the library's own settings point."""

import json
import os

import pytest

from tests.execution.loggers.servers import MLflowServer, WandbHost, serving
from tests.execution.loggers.test_loggers import in_wandb, recorded
from tests.execution.made_up import pretend_run
from tests.proxy import proxy  # noqa: F401
from tests.studies import study


@pytest.fixture
def launch(images, tmp_path, monkeypatch, proxy, capsys):  # noqa: F811
    """With these variables, and a home of its own. Gives the messages."""
    import wandb

    address, asked = proxy
    space = {"model.embed_dim": {"choice": [8]}}
    content = study(images, name="s", train={"epochs": 3}, space=space, search={"sampler": "random"})
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLFLOW", "NETRC"))}
    kept |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    kept |= dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], address)
    kept |= dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def run(logger, **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name in os.environ.keys() - kept.keys():
                patch.delenv(name)
            for name, value in (kept | variables).items():
                patch.setenv(name, value)
            try:
                pretend_run(content | {"logging": logger}, tmp_path / "run")
            finally:
                wandb.teardown()  # as the end of a process does
        output = capsys.readouterr()
        assert (output.out, asked) == ("", [])
        return output.err

    return run


def as_released(folder, destination):
    file = folder / "sent.json"
    (trials,) = json.loads(file.read_text())["by_address"].values()
    file.write_text(json.dumps({"destination": destination, "trials": trials}))


@pytest.fixture
def mlflow():
    with serving(MLflowServer()) as server:
        yield server


@pytest.fixture
def to_mlflow(launch, mlflow):
    return lambda **variables: launch("mlflow", MLFLOW_TRACKING_URI=mlflow.address, **variables)


def test_each_mlflow_experiment_gets_the_trials_once_by_name_or_by_id(mlflow, to_mlflow):
    team = mlflow.add("team")
    for variables in ({}, {"MLFLOW_EXPERIMENT_ID": team}, {"MLFLOW_EXPERIMENT_NAME": "other"}, {}):
        assert "failed" not in to_mlflow(**variables)
    assert [mlflow.runs_in(name) for name in ("s", "team", "other")] == [1, 1, 1]
    to_mlflow(MLFLOW_EXPERIMENT_NAME="team")
    assert len(mlflow.runs) == 3


def test_a_released_log_counts_for_the_experiment_that_holds_its_runs(mlflow, to_mlflow, tmp_path):
    to_mlflow()
    as_released(tmp_path / "run/logs/mlflow", mlflow.address)
    to_mlflow(MLFLOW_EXPERIMENT_NAME="other")
    to_mlflow()
    assert [mlflow.runs_in(name) for name in ("s", "other")] == [1, 1]


def test_an_experiment_that_cannot_take_runs_gets_advice_that_works(mlflow, to_mlflow):
    deleted = mlflow.add("s", "deleted")
    assert f"`mlflow experiments restore -x {deleted}`" in to_mlflow()
    assert "no experiment 7. Change MLFLOW_EXPERIMENT_ID" in to_mlflow(MLFLOW_EXPERIMENT_ID="7")
    assert "is of 's', and not of 'b'" in to_mlflow(MLFLOW_EXPERIMENT_ID=deleted, MLFLOW_EXPERIMENT_NAME="b")
    assert not mlflow.runs
    mlflow.experiments[deleted]["lifecycle_stage"] = "active"
    to_mlflow()
    assert mlflow.runs_in("s") == 1


def test_the_password_of_a_server_that_is_down_stays_out_of_the_messages(launch):
    with serving(MLflowServer()) as server:
        uri = server.address.replace("://", "://me:secret@")
        server.answer = lambda *_: 1 / 0  # which drops the connection
        said = launch("mlflow", MLFLOW_TRACKING_URI=uri, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert f"API request to {server.address}" in said and "secret" not in said


@pytest.fixture
def host(tmp_path):
    """With what `wandb login --host` leaves."""
    with serving(WandbHost()) as server:
        (tmp_path / ".config/wandb").mkdir(parents=True)
        (tmp_path / ".config/wandb/settings").write_text(f"[default]\nbase_url = {server.address}\n")
        machine = server.address.removeprefix("http://")
        (tmp_path / ".netrc").write_text(f"machine {machine}\n  login user\n  password local-{'0' * 40}\n")
        (tmp_path / ".netrc").chmod(0o600)
        yield server


def test_a_disabled_wandb_is_sent_nothing_and_a_self_hosted_one_then_gets_it_all(launch, host):
    assert "Not logging to wandb" in launch("wandb", WANDB_MODE="disabled")
    assert not host.runs
    assert f"Logging to wandb: {host.address}/ablate" in launch("wandb")
    assert (len(host.runs), host.epochs) == (1, 3)


@pytest.mark.slow
def test_each_wandb_host_and_entity_gets_the_trials_once_and_under_one_id(launch, host, tmp_path):
    launch("wandb")
    as_released(tmp_path / "run/logs/wandb", "the project ablate")
    launch("wandb")
    assert host.epochs == 3
    launch("wandb", WANDB_ENTITY="team")
    with serving(WandbHost()) as other:
        launch("wandb", WANDB_BASE_URL=other.address, WANDB_API_KEY="1" * 40)
    launch("wandb")
    ((_, _, run),) = other.runs
    assert (host.runs, host.epochs, other.epochs) == ({("me", "ablate", run), ("team", "ablate", run)}, 6, 3)


@pytest.mark.slow
@pytest.mark.parametrize("destination", ["", "the project ablate"])  # the second was written after `wandb offline`
def test_without_a_login_files_are_written_and_a_released_log_keeps_them_single(launch, tmp_path, destination):
    assert "(offline)" in launch("wandb")
    as_released(tmp_path / "run/logs/wandb", destination)
    launch("wandb")
    assert len(list(tmp_path.glob("run/logs/wandb/wandb/offline-run-*/*.wandb"))) == 1
    assert in_wandb(tmp_path / "run") == recorded(tmp_path / "run")
