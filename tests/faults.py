"""Kill the driver or a worker at seeded random moments of a study, and compare the end with an undisturbed run's.

python -m tests.faults --kills 20 [--trials-per-worker 4]
"""

import argparse
import contextlib
import os
import random
import re
import signal
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from ablate.store.folder import RunFolder
from tests.studies import records, start, study, wait_for, without_timings, write_images, write_study

# Ctrl-C and a scheduler's SIGTERM reach the whole process group.
FAULTS = ["kill worker", "kill driver", "terminate all", "kill trial", "ctrl-c", "kill worker", "terminate driver"]
TITLES = {"kill worker": r"ray::RemoteWorker.advance", "kill trial": r"ray::\d+-"}  # the second is Tune's thin one
EXIT_STATUS = {"kill driver": -9, "ctrl-c": 130, "terminate driver": 143, "terminate all": 143}


def epochs_done(out):
    return sum(len(record.curve) for record in records(out))


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def workers(driver, fault="kill worker"):
    found = []
    for process in psutil.Process(driver.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if re.match(TITLES[fault], " ".join(process.cmdline())) else []
    return found


def strike(fault, driver, rng):
    if fault in TITLES:
        return rng.choice(wait_for(lambda: workers(driver, fault), driver)).kill()
    family = psutil.Process(driver.pid).children(recursive=True)
    number = {"kill driver": signal.SIGKILL, "ctrl-c": signal.SIGINT}.get(fault, signal.SIGTERM)
    (os.killpg if fault in ("ctrl-c", "terminate all") else os.kill)(driver.pid, number)
    assert driver.wait(120) == EXIT_STATUS[fault], fault
    driver.stdout.close()
    wait_for(lambda: not living(family), seconds=120 if fault == "kill driver" else 5)


def run_faults(folder, images, kills, seed, crowd=1):
    rng, seeds, epochs = random.Random(seed), 1 + crowd + kills // 4, 8
    train = {"epochs": epochs, "batch_size": 8, "crop": True, "flip": True, "mixup": 0.2}
    space = {"model.block": {"choice": ["spatial_mlp", "attention"]}}
    content = study(images, model={"drop_path": 0.1}, train=train, space=space, ablation={"seeds": seeds})
    content["resources"] = {"trials_per_worker": crowd, "checkpoint_every": 0.5}
    file, log = write_study(folder / "study.yaml", content), folder / "log"
    out, calm, finished = folder / "disturbed", folder / "undisturbed", {}
    # The last trials are left alone, so that the study is sure to be still running at each moment.
    moments = sorted(rng.sample(range(1, 2 * (seeds - crowd) * epochs), kills))
    driver, restarted = start(file, "--out", out, log=log), False
    try:
        for moment, fault in zip(moments, islice(cycle(FAULTS), kills), strict=True):
            if fault not in TITLES and restarted and rng.random() < 0.5:
                wait_for(lambda of=driver: psutil.Process(of.pid).children(), driver)
                time.sleep(rng.uniform(0, 6))  # while Ray starts
            else:
                wait_for(lambda due=moment, of=driver: epochs_done(out) >= due and workers(of), driver)
                time.sleep(rng.uniform(0, 0.3))
            print(f"{fault}, after {epochs_done(out)} epochs", flush=True)
            strike(fault, driver, rng)
            finished = {r.trial: r for r in records(out) if r.status == "complete"} | finished
            if restarted := fault not in TITLES:
                assert RunFolder(out).report_file.read_text().rstrip().endswith("</html>")
                driver = start(file, "--out", out, log=log)
        assert driver.wait(600) == 0, log.read_text()
        driver = start(file, "--out", calm, "--in-process", "--set", "resources={}", log=log)
        assert driver.wait(600) == 0, log.read_text()
    finally:
        driver.kill()
    assert all(records(out)[trial] == record for trial, record in finished.items()), "a finished trial was run again"
    assert without_timings(out) == without_timings(calm)
    assert not (out / "checkpoints").exists()
    for weights in calm.glob("weights/*"):
        assert weights.read_bytes() == (out / "weights" / weights.name).read_bytes()
    assert "Traceback" not in log.read_text(), log.read_text()
    return records(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials-per-worker", type=int, default=1)
    arguments, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="ablate-faults-"))
    print(f"Working in {scratch}")
    images = write_images(scratch / "images.npz")
    trials = run_faults(scratch, images, arguments.kills, arguments.seed, arguments.trials_per_worker)
    print(f"After {arguments.kills} faults, all {len(trials)} records and their weights equal an undisturbed run's.")
