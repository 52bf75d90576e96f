"""All that only a GPU can show, in eight minutes, with neither Ray nor Optuna.

    python -m benchmarks.gpu

It runs the CUDA tests and a real study, and then times us beside timm. On a CPU it runs smaller shapes with no time
limit, and the CUDA tests skip. The exit status is 1 if a part fails or runs out of time.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ablate.training.device import best_device, device_name

ROOT = Path(__file__).parents[1]
SECONDS = 480
MOST_SECONDS = {"CUDA tests": 150, "A study": 60, "Eager steps": 150}  # so that none starves those after it


def parts(scratch: str) -> dict[str, list[str]]:
    """Python's arguments for each. The last gets all the time that is left."""
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "@pytest.mark.cuda" in file.read_text()]
    study = ["search_spaces/mixer.yaml", "--set", "ablation.seeds=2", "--set", "train.epochs=1", "--out", scratch]
    return {
        "CUDA tests": ["pytest", "-q", "-m", "cuda", "-o", "addopts=--import-mode=importlib", *files],
        "A study": ["ablate.run", *study, "--in-process"],
        "Eager steps": ["benchmarks.speed", "operations", "steps", "precision"],
        "Compiled steps": ["benchmarks.speed", "compiled"],
    }


def outcome(arguments: list[str], seconds: float | None) -> str:
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, process_group=0) as process:
        try:
            return "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers


def main() -> None:
    device, deadline, outcomes = best_device(), time.monotonic() + SECONDS, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, arguments in parts(scratch).items():
            print(f"\n## {name}, on {device_name(device)}\n", flush=True)
            started = time.monotonic()
            allowed = MOST_SECONDS.get(name, deadline - started)
            result = outcome(arguments, allowed if device.type == "cuda" else None)
            outcomes[name] = result, time.monotonic() - started
    print("", *(f"{name}: {result}, in {seconds:.0f} s" for name, (result, seconds) in outcomes.items()), sep="\n")
    sys.exit(any(result != "done" for result, _ in outcomes.values()))


if __name__ == "__main__":
    main()
