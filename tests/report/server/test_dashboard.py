import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ablate.errors import InputError
from ablate.report.server.dashboard import bind, serve
from ablate.report.server.live import PARTS
from tests import browser
from tests import fake_runs as fake
from tests.studies import ROOT, files_of


def get(address, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request("GET", path, headers={"Host": host} if host else {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_it_answers_only_to_local_names_and_about_its_own_runs(tmp_path):
    fake.write(tmp_path / "hidden", fake.search(1))
    with browser.dashboard(fake.write(tmp_path / "shown", fake.search(1)).path) as address:
        assert [get(address, "/", host)[0] for host in (None, "localhost:1234", "[::1]:80")] == [200] * 3
        for path in ("/", "/parts/status", "/report?run=shown"):
            assert [get(address, path, host)[0] for host in ("example.test", "127.0.0.1.example.test")] == [403] * 2
        assert "1 complete" in get(address, "/report?run=shown")[1]
        assert get(address, "/report?run=../hidden")[0] == 404


def test_links_out_of_the_folder_are_not_followed(tmp_path):
    fake.write(tmp_path / "runs" / "a" / "b", fake.search(1))
    (tmp_path / "runs" / "link").symlink_to(fake.write(tmp_path / "elsewhere", fake.search(1)).path)
    with browser.dashboard(tmp_path / "runs") as address:
        assert json.loads(get(address, "/parts/status")[1])["runs"] == ["a/b"]
        for name in ("link", "../elsewhere", tmp_path / "elsewhere"):
            assert "there is no run named" in json.loads(get(address, f"/parts/results?run={name}")[1])["error"]


@pytest.mark.parametrize("options", [{}, {"host": "0.0.0.0"}, {"host": "0.0.0.0", "no_token": True}])
def test_by_default_and_beyond_loopback_everything_needs_the_token(tmp_path, options):
    server, token = bind(fake.write(tmp_path / "a", fake.search(1)).path, port=0, **options)
    server.server_close()
    paths = ["/", "/plotly.js", "/report?run=a", "/parts/status", "/parts/card?run=a&model=0"]
    client = server.app.test_client()
    assert len(token) >= 32 and {client.get(path).status_code for path in [*paths, "/?token=é", "/?token="]} == {401}
    assert client.get("/parts/status", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert "HttpOnly" in client.get(f"/?token={token}").headers["Set-Cookie"]
    assert {client.get(path).status_code for path in paths} == {200}


def test_every_part_of_a_format_1_run_is_served(tmp_path):
    runs = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "runs")
    before = files_of(runs)
    with browser.dashboard(runs) as address:
        for run in ("run", "ablation", "interrupted"):
            parts = {name: json.loads(get(address, f"/parts/{name}?run={run}&model=0")[1]) for name in PARTS}
            assert not any("error" in part for part in parts.values())
            assert ("Interrupted" in str(parts["status"])) == (run == "interrupted")
    assert files_of(runs) == before


def test_a_busy_port_and_a_file_are_input_errors(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="another --port"):
        serve(tmp_path, port=busy.getsockname()[1])
    with pytest.raises(InputError, match="is not a folder"):
        serve(Path(__file__))


def test_serve_prints_its_address_and_ends_on_interrupt(tmp_path):
    code = """
import pathlib, signal
from ablate.report.server.dashboard import bind, serve
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
serve(pathlib.Path(), port=0)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            (address,) = [word for word in process.stderr.readline().split() if word.startswith("http://127.0.0.1:")]
            assert [get(address, path)[0] for path in ("/", f"/?{urlsplit(address).query}")] == [401, 303]
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()
