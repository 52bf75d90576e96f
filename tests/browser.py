"""Chromium and a dashboard server for tests. Import the fixtures `chromium` and `page` where they are needed."""

import re
import shutil
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ablate.report.page.document import write_report
from ablate.report.server.dashboard import bind
from tests import fake_runs as fake

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-gpu",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PLOT = "document.getElementById('pareto-figure')"
MODELS = f"({PLOT}?.data ?? []).filter(trace => trace.legendgroup && trace.customdata)"
expect.set_options(timeout=60_000)


@contextmanager
def launched():
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def watched_page(browser, width=1280, height=800, **options):
    """A page that can load only files and loopback. Any other request, or a script's error, fails the test."""
    problems = []

    def block(route):
        problems.append(f"requested {route.request.url}")
        route.abort()

    def note(message):
        if message.type == "error" and not re.search("ERR_(CONNECTION|EMPTY|SOCKET)|status of 401", message.text):
            problems.append(message.text)

    def is_outside(url):
        return urlsplit(url).scheme != "file" and urlsplit(url).hostname != "127.0.0.1"

    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.route(is_outside, block)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", note)
        yield page
    assert not problems, problems


@pytest.fixture(scope="module")
def chromium():
    with launched() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    with watched_page(chromium) as page:
        yield page


@contextmanager
def dashboard(folder, page=None, view="", port=0):
    """Serve `folder` on a free loopback port and give the address. A `page` opens it at `view`, by its token."""
    server, token = bind(folder, port=port, no_token=page is None)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,))
    thread.start()
    address = f"http://127.0.0.1:{server.port}/"
    try:
        if page:
            page.goto(f"{address}?token={token}{view}")
            page.wait_for_selector("body[data-ready]")
        yield address
    finally:
        server.shutdown()
        thread.join()


def open_report(page, path, view=""):
    page.goto(path.as_uri() + view)
    page.wait_for_selector("body[data-ready]")


def show(page, tmp_path, snapshot, view=""):
    open_report(page, write_report(fake.write(tmp_path / "run", snapshot)), view)


def shows_model(page, name):
    expect(page.locator("#model-name")).to_have_text(name)


def wait_until(page, expression, seconds=60):
    """Playwright's wait_for_function uses eval, which the report's content security policy forbids."""
    for _ in range(10 * seconds):
        if page.evaluate(expression):
            return
        page.wait_for_timeout(100)
    raise AssertionError(f"never true: {expression}")


def plotted(page):
    """The ids of the models on the Pareto plot."""
    return sorted(page.evaluate(f"{MODELS}.flatMap(trace => trace.customdata)"))


def wait_for_models(page, count, seconds=60):
    """Wait until the Pareto plot has at least `count` models."""
    wait_until(page, f"{MODELS}.flatMap(trace => trace.customdata).length >= {count}", seconds)


def axis_ranges(page):
    return page.evaluate(f"[{PLOT}._fullLayout.xaxis.range, {PLOT}._fullLayout.yaxis.range]")


def _plot_area(page):
    area = page.locator("#pareto-figure .nsewdrag")
    area.evaluate("area => area.scrollIntoView({block: 'center'})")
    return area.bounding_box()


def zoom_in(page):
    """Drag a box over the middle of the Pareto plot, and give the new axis ranges."""
    box = _plot_area(page)
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.3 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 0.7 * box["height"], steps=3)
    page.mouse.up()
    wait_until(page, f"{PLOT}._fullLayout.xaxis.autorange === false")
    return axis_ranges(page)


def place_of(page, model_id, run=None):
    """A model's point, in the window."""
    box = _plot_area(page)
    x, y = page.evaluate(
        f"""([id, run]) => {{
            const trace = {MODELS}.find(each => each.customdata.includes(id) && (!run || each.meta.run === run));
            const at = trace.customdata.indexOf(id), {{ xaxis, yaxis }} = {PLOT}._fullLayout;
            return [xaxis.d2p(trace.x[at]), yaxis.d2p(trace.y[at])];
        }}""",
        [model_id, run],
    )
    return box["x"] + x, box["y"] + y


def click_model(page, model_id, run=None):
    """Put the mouse on a model's point, wait for its label, and click."""
    page.mouse.move(*(place := place_of(page, model_id, run)))
    label = page.locator("#pareto-figure .hovertext").text_content()
    page.mouse.click(*place)
    return label


def swipe(page, x, start, end):
    """A finger, which Playwright itself can only tap with."""
    session = page.context.new_cdp_session(page)
    moves = [("touchMove", start + (end - start) * step / 8) for step in range(1, 9)]
    for kind, y in [("touchStart", start), *moves, ("touchEnd", None)]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}] if y else []})


def hidden_rows(page, within):
    """How many tables have rows that only scrolling inside them would show."""
    boxes = page.locator(f"{within} .scroll")
    return boxes.evaluate_all("boxes => boxes.filter(box => box.scrollHeight > box.clientHeight + 1).length")


def cut_off(page, selector):
    """The texts of the elements that reach beyond the window's sides, or beyond their figure or scrolling box."""
    return page.locator(selector).evaluate_all(
        """nodes => nodes.filter(node => {
            const own = node.getBoundingClientRect();
            const box = (node.closest('.main-svg, .scroll') ?? document.body).getBoundingClientRect();
            return own.left < Math.max(box.left, 0) - 1 || own.right > Math.min(box.right, innerWidth) + 1
                || own.top < box.top - 1 || own.bottom > box.bottom + 1;
        }).map(node => node.textContent)"""
    )


def column(page, within, heading):
    """The cells under a heading of the first table."""
    table = page.locator(f"{within} table").first
    at = table.locator("th").all_text_contents().index(heading)
    return table.locator(f"td:nth-child({at + 1})").all_text_contents()
