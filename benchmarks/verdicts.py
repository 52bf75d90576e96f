"""How often intervals miss and verdicts are false, in simulation and on real predictions.

python -m benchmarks.verdicts coverage RUN       # a run of benchmarks/verdicts.yaml
python -m benchmarks.verdicts simulate
python -m benchmarks.verdicts conditions         # in simulation
python -m benchmarks.verdicts real-conditions    # quick learners on the Fashion-MNIST sample
python -m benchmarks.verdicts folds              # the same learners, and made-up images too
"""

import argparse
from pathlib import Path

from benchmarks.statistics import arms, conditions, folds

TABLES = {
    "simulate": arms.simulate,
    "conditions": conditions.simulate,
    "real-conditions": conditions.on_real_predictions,
    "folds": folds.coverage,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["coverage", *TABLES])
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--studies", type=int, default=2000)
    options = parser.parse_args()
    if options.what == "coverage" and not options.run:
        parser.error("coverage needs a run of benchmarks/verdicts.yaml")
    studies = options.studies
    for line in arms.coverage(options.run, studies) if options.what == "coverage" else TABLES[options.what](studies):
        print(line, flush=True)


if __name__ == "__main__":
    main()
