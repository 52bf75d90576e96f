"""`python -m ablate.run STUDY.yaml` is `ablate run STUDY.yaml`."""

import sys

from ablate.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
