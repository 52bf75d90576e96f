"""Turn a run of swin_table.yaml into swin_table.csv: `python -m benchmarks.search.record_table RUN`."""

import sys
from pathlib import Path

import pandas as pd

import ablate

if __name__ == "__main__":
    rows = [
        record.factors
        | record.model_dump(include={"seed", "flops", "params"})
        | {f"epoch_{epoch.epoch}": epoch.accuracy for epoch in record.curve}
        for record in ablate.load_run(sys.argv[1]).snapshot.records
        if record.status == "complete"
    ]
    pd.DataFrame(rows).sort_values(["flops", "params"]).to_csv(Path(__file__).with_name("swin_table.csv"), index=False)
