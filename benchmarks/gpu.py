"""All that only a GPU can show.

    python -m benchmarks.gpu [tests] [search] [tiny] [cifar] [swin_t] [swin_mlp_t] [optimiser]

`tests` runs the CUDA tests. `search` times the README's command, and alone needs Ray and Optuna. The next four time
whole studies beside timm, eager and compiled. On a CPU those run tiny batches, only to rehearse, and the CUDA tests
skip. The exit status is 1 if a part fails or, on a GPU, takes over eight minutes.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ablate.training.device import best_device, device_name

ROOT = Path(__file__).parents[1]
SECONDS = 480
STUDIES = ("tiny", "cifar", "swin_t", "swin_mlp_t")
CUDA_MARK = re.compile(r"mark\.cuda|pytestmark = MARKS")  # the kernels' tests take it from `comparing.py`


def parts(scratch: str) -> dict[str, list[str]]:
    """Python's arguments for each."""
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if CUDA_MARK.search(file.read_text())]
    return {
        "tests": ["-m", "pytest", "-q", "-m", "cuda", "-o", "addopts=--import-mode=importlib", *files],
        "search": ["-m", "ablate.run", "search_spaces/swin_mlp.yaml", "--out", scratch],
        **{name: ["-c", f"from benchmarks.speed.packed import compare; compare({name!r})"] for name in STUDIES},
        "optimiser": ["-m", "benchmarks.speed", "optimiser"],
    }


def outcome(arguments: list[str], seconds: float | None) -> str:
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, process_group=0) as process:
        try:
            return "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    asked, outcomes = parser.parse_args().parts, {}
    with tempfile.TemporaryDirectory() as scratch:
        known, device = parts(scratch), best_device()
        if set(asked) - set(known):
            parser.error(f"the parts are {', '.join(known)}")
        for name in asked or known:
            print(f"\n## {name}, on {device_name(device)}\n", flush=True)
            started = time.monotonic()
            outcomes[name] = (
                outcome(known[name], SECONDS if device.type == "cuda" else None),
                time.monotonic() - started,
            )
    print("", *(f"{name}: {result}, in {seconds:.0f} s" for name, (result, seconds) in outcomes.items()), sep="\n")
    sys.exit(any(result != "done" for result, _ in outcomes.values()))


if __name__ == "__main__":
    main()
