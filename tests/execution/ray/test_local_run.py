"""The main command as a user starts it: what it prints, and that it stays on this machine."""

import ipaddress
import os
import re
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest
import ray
from playwright.sync_api import expect

import ablate
from tests.browser import chromium, dashboard, page, plotted, wait_for_models  # noqa: F401
from tests.execution.crowd import mixed_ablation
from tests.faults import living
from tests.proxy import proxy  # noqa: F401
from tests.studies import ROOT, files_of, records, start, study, wait_for, without_timings, write_study

pytestmark = pytest.mark.xdist_group("ray")  # one Ray at a time


def is_loopback(host):
    address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def status_of(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_run_stays_local_and_the_dashboard_follows_it(images, proxy, chromium, page, tmp_path):  # noqa: F811
    address, asked = proxy
    (home := tmp_path / "home").mkdir()
    # Shows that a request from one of Ray's processes would be recorded.
    control = f"{address.replace('127.0.0.1', '127.0.0.2')}/control"
    (tmp_path / "control.py").write_text(
        f"import os, requests\nif 'RAY_RAYLET_PID' in os.environ: requests.get({control!r})"
    )
    content = study(
        images,
        plugins=[str(ROOT / "tests" / "execution" / "troubles.py"), "control.py"],
        model={"options": {"trouble": "gate", "folder": str(tmp_path)}},
        space={"model.block": {"choice": ["spatial_mlp", "troubled"]}},
        resources={"max_concurrent": 1},
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") and "proxy" not in k.lower()}
    environment |= {"HOME": str(home), "RAY_AUTH_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "1"}
    environment |= dict.fromkeys(["http_proxy", "https_proxy"], address)
    content["search"] = {"sampler": "random", "seed": 1}
    log, out = tmp_path / "log", tmp_path / "runs" / "live"
    process = start(write_study(tmp_path / "live.yaml", content), log=log, cwd=tmp_path, env=environment)
    try:
        wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [s for p in [psutil.Process(process.pid), *family] if p.is_running() for s in p.net_connections()]
        assert sum(socket.status == "LISTEN" for socket in sockets) >= 4
        assert [s for s in sockets for end in (s.laddr, s.raddr) if end and not is_loopback(end.ip)] == []
        assert any(re.match(r"ray::00\d-troubled-mask-c8-d2-w2 epoch 2", " ".join(p.cmdline())) for p in family)

        url, command = re.search(r"dashboard: (\S+)\n.*run: (.*)", log.read_text()).groups()
        token = subprocess.check_output(command, shell=True, env=environment, text=True).strip()
        assert status_of(f"{url}/api/jobs/") in (401, 403)
        assert status_of(f"{url}/api/jobs/", token) == 200

        with dashboard(out, page):
            expect(page.locator("#activity")).to_contain_text(re.compile(r"Running:\s+[01] of 2 trials done"))
            expect(page.locator(".training")).to_contain_text(re.compile(r"troubled\S+\s+epoch 2 of 2"))
            with chromium.new_page() as other:  # Ray's page has errors of its own until it gets its token
                other.goto(link := page.get_attribute("#activity a", "href"), wait_until="domcontentloaded")
                assert link == url and other.title().endswith("Ray Dashboard")
            assert len(plotted(page)) < 2
            (tmp_path / "open").touch()
            wait_for_models(page, 2, seconds=120)
            expect(page.locator("#activity")).to_have_count(0)
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()

    assert process.returncode == 0
    assert set(asked) == {control}
    assert list(home.iterdir()) == []
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert output.lstrip().startswith("Pareto front") and output.endswith(f"Report: {out / 'report.html'}\n")
    expected = r"The metric is |For 2 epochs|Training on |Ray dashboard: |  for its token"
    expected += r"|\[\d/2\] 00\d-|The space is"
    assert [line for line in log.read_text().splitlines() if not re.match(expected, line)] == []
    assert [record.status for record in records(out)] == ["complete"] * 2


def test_four_trials_to_a_worker_give_the_records_of_one_at_a_time(images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    crowd = ablate.run_study(
        mixed_ablation(images), tmp_path / "crowd", overrides=["resources.trials_per_worker=4"]
    ).path
    assert "4 at a time, up to 4 sharing 1 CPU" in capsys.readouterr().err
    alone = ablate.run_study(mixed_ablation(images), tmp_path / "alone", in_process=True).path
    assert without_timings(crowd) == without_timings(alone) and len(records(crowd)) == 8
    assert sorted(files_of(crowd / "weights").values()) == sorted(files_of(alone / "weights").values())


def test_bad_data_ends_the_ray_that_was_started_early_and_leaves_nothing(tmp_path):
    before, environment = set(psutil.Process().children(recursive=True)), dict(os.environ)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ablate.InputError, match="needs a folder of images"):
        ablate.run_study({"data": {"source": str(tmp_path / "empty")}}, tmp_path / "run")
    wait_for(lambda: not living(set(psutil.Process().children(recursive=True)) - before), seconds=10)
    assert not ray.is_initialized() and not (tmp_path / "run").exists()
    assert [name for name in os.environ if name not in environment and name.startswith(("RAY_AUTH", "TUNE_"))] == []
