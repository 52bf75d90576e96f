"""How soon the live page shows a running search of 2,000 made-up trials, and what an update costs the server.

python -m benchmarks.speed.live_page
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests import browser
from tests import fake_runs as fake

TRIALS = 2000


def _browser_seconds() -> float:
    spent = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            spent += sum(process.cpu_times()[:2]) if "chrom" in process.name() else 0
    return spent


@contextmanager
def timed(what: str) -> Iterator[None]:
    clocks = time.perf_counter, time.process_time, _browser_seconds
    before = [clock() for clock in clocks]
    yield
    wall, server, page = (clock() - start for clock, start in zip(clocks, before, strict=True))
    print(f"{what:<34} {wall:5.1f} s; CPU: server {server:4.2f} s, browser {page:4.1f} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, browser.launched() as chromium:
        folder = fake.write(Path(scratch), fake.search(TRIALS))
        last = fake.record(TRIALS, 0.9, fake.search(1).records[0].factors)
        folder.write_record(last.model_copy(update={"status": "running", "scores": {}, "curve": last.curve[:1]}))
        fake.beat(folder, done=TRIALS, total=TRIALS + 1, training=(TRIALS,))
        with browser.dashboard(folder.path) as address, browser.watched_page(chromium) as page:
            page.wait_for_timeout(3000)  # for the browser's own start
            with timed("Progress, front and card"):
                page.goto(address)
                page.wait_for_selector("#model-name:not(:empty)")
            with timed("The rest of the page"):
                page.wait_for_selector("#runs", state="attached")
            with timed("An epoch, with the wait for it"):
                folder.write_record(
                    last.model_copy(update={"status": "running", "scores": {}, "curve": last.curve[:2]})
                )
                page.wait_for_selector("#activity >> text=epoch 3 of 4")
            with timed("A trial, with the wait for it"):
                folder.write_record(last)
                page.wait_for_selector(f"#trials [data-model='{TRIALS}'] >> text=complete", state="attached")


if __name__ == "__main__":
    main()
