"""What `ablate confirm` found on fresh seeds. It is shown beside a model, and never used to choose or order one."""

from dataclasses import dataclass

from ablate.analysis.stats.samples import Sample, sample_of
from ablate.analysis.trials import by_key, in_study
from ablate.store.folder import Snapshot


@dataclass(frozen=True)
class Confirmation:
    validation: Sample
    test: Sample


def confirmations(snapshot: Snapshot) -> dict[str, Confirmation]:
    """By the key of the trial or arm that was retrained."""
    found = {}
    for key, records in by_key(in_study(snapshot, "confirm")).items():
        asked = snapshot.manifest.confirm_seeds.get(key, ())
        validation, test = (sample_of(snapshot, records, asked=asked, split=split) for split in ("val", "test"))
        found[key] = Confirmation(validation, test)
    return found
