"""What `ablate confirm` found on fresh seeds. It is shown beside a model, and never used to choose or order one."""

from dataclasses import dataclass

from ablate.analysis.arms import sample_of
from ablate.analysis.inference import Sample
from ablate.analysis.trials import by_key, in_study
from ablate.store.folder import Snapshot


@dataclass(frozen=True)
class Confirmation:
    validation: Sample
    test: Sample


def confirmations(snapshot: Snapshot) -> dict[str, Confirmation]:
    """By the key of the trial or arm that was retrained."""
    metric = snapshot.manifest.metric
    return {
        key: Confirmation(
            sample_of(records, metric),
            Sample(tuple(r.test_scores[metric] for r in records if r.status == "complete" and r.test_scores)),
        )
        for key, records in by_key(in_study(snapshot, "confirm")).items()
    }
