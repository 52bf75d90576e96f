"""ablate beside its peers, in one run on this machine's CPU or GPU.

    python -m benchmarks.speed [steps] [host] [optimiser] [loader] [packed] [study] [budget] [driver]

Only the last three need Ray and Optuna.
"""

import argparse
from importlib import import_module

PARTS = ("steps", "host", "optimiser", "loader", "packed", "study", "budget", "driver")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parts = parser.parse_args().parts or PARTS
    if set(parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    for part in parts:
        import_module(f"benchmarks.speed.{part}").main()
