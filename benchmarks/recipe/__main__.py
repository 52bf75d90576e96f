"""How well and how quickly the default recipe trains, on one CPU thread.

    python -m benchmarks.recipe FOLDER [PART ...]

FOLDER holds the data, such as CIFAR-10 in class folders. The part `time`, which is the default, gives the CPU time to
the accuracy that timm's Swin reaches with AdamW at its best rate. The others are tables of docs/benchmarks.md.
"""

import argparse
from functools import partial

import torch

from ablate.training.device import configure_process, device_name
from benchmarks.recipe.tables import TABLES
from benchmarks.recipe.time_to_accuracy import time_to_accuracy


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(["time", *TABLES]))
    parser.add_argument("--peer-epochs", type=int, default=12, metavar="N", help="12 by default")
    parser.add_argument("--processes", type=int, default=2, metavar="N", help="for the peer's first untimed rates")
    options = parser.parse_args(arguments)
    parts = TABLES | {"time": partial(time_to_accuracy, peer_epochs=options.peer_epochs, processes=options.processes)}
    if set(options.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    configure_process(1)
    print(f"{device_name(torch.device('cpu'))}, one thread, torch {torch.__version__}")
    for part in options.parts or ["time"]:
        parts[part](options.folder)


if __name__ == "__main__":
    main()
