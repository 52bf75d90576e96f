import http.client
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from ablate.errors import InputError
from ablate.report.dashboard import serve
from ablate.store.records import LaunchRecord
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page  # noqa: F401

# ruff: noqa: F811
expect.set_options(timeout=30_000)


def get(address, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request("GET", path, headers={"Host": host} if host else {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def pick(page, dropdown, option):
    page.click(f"#{dropdown}")
    page.get_by_role("option", name=option, exact=True).click()
    page.keyboard.press("Escape")


def test_it_follows_a_study_and_keeps_the_zoom(page, tmp_path):
    launch = LaunchRecord(started=0, versions={}, device="cpu", ray_dashboard="127.0.0.1:8265")
    snapshot = fake.search(6, mixed=False, name=fake.HOSTILE[0], launches=[launch])
    last = snapshot.records.pop()
    with browser.dashboard(tmp_path, page):
        expect(page.locator("#problem")).to_contain_text("no run")
        folder = fake.write(tmp_path / "live", snapshot)
        browser.wait_for_models(page, 5)
        expect(page.locator("#summary")).to_contain_text(fake.HOSTILE[0])
        expect(page.locator("a >> text=Ray dashboard")).to_have_attribute("href", "http://127.0.0.1:8265")
        browser.click_model(page, 0)
        expect(page.locator("#model-name")).to_have_text("Trial 0")

        zoom = browser.zoom_in(page)
        folder.write_record(last)
        browser.wait_for_models(page, 6)
        assert browser.axis_ranges(page) == zoom
        expect(page.locator("#model-name")).to_have_text("Trial 0")

        pick(page, "axis", "Parameters")
        expect(page.locator("#pareto-figure .xtitle")).to_have_text("Parameters")
        assert browser.axis_ranges(page) != zoom


def test_it_overlays_runs_on_the_same_data_and_only_reads(page, tmp_path):
    fake.write(tmp_path / "other data", fake.search(3, fingerprint="other"))
    fake.write(tmp_path / "same data", fake.search(3, seed=1))
    fake.write(tmp_path / "broken", fake.search(0)).manifest_file.write_text("{")
    fake.write(tmp_path / "first", fake.search(4))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with browser.dashboard(tmp_path, page):
        expect(page.locator("#runs")).to_contain_text("is damaged")
        pick(page, "run", "first")
        pick(page, "others", "same data")
        expect(page.locator("#pareto-figure .legendtext")).to_have_text(["first", "same data"])
        pick(page, "others", "other data")
        expect(page.locator("#problem")).to_contain_text("first and other data used different data")
        browser.wait_for_models(page, 4)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_it_answers_only_to_local_names_and_about_its_own_runs(tmp_path):
    fake.write(tmp_path / "hidden", fake.search(1))
    with browser.dashboard(fake.write(tmp_path / "shown", fake.search(1)).path) as address:
        assert [get(address, "/", host)[0] for host in (None, "localhost:1234", "[::1]:80")] == [200] * 3
        for path in ("/", "/_dash-layout", "/report?run=shown"):
            assert [get(address, path, host)[0] for host in ("example.test", "127.0.0.1.example.test")] == [403] * 2
        assert "1 complete" in get(address, "/report?run=shown")[1]
        assert get(address, "/report?run=../hidden")[0] == 404


def test_a_busy_port_and_a_missing_folder_are_input_errors(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="another --port"):
        serve(tmp_path, port=busy.getsockname()[1])
    with pytest.raises(InputError, match="is not a folder"):
        serve(tmp_path / "absent")


def test_serve_prints_its_address_and_ends_on_interrupt(tmp_path):
    code = """
import pathlib, signal
from ablate.report.dashboard import serve
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
serve(pathlib.Path(), port=0)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            (address,) = [word for word in process.stderr.readline().split() if word.startswith("http://127.0.0.1:")]
            assert get(address, "/")[0] == 200
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()
