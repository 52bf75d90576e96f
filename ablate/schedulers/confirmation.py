"""What to train in a confirmation: the chosen models, on seeds that nothing else has used."""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

from ablate.plan.candidate import Candidate
from ablate.schedulers.scheduler import ListScheduler, Request
from ablate.store.records import Manifest, TrialRecord

FIRST_SEED = 1_000_000


class ConfirmationScheduler(ListScheduler):
    def __init__(
        self,
        manifest: Manifest,
        records: Sequence[TrialRecord],
        chosen: Sequence[tuple[Candidate, str | None]],
        seeds: int,
        test_fingerprint: str | None,
    ) -> None:
        """`chosen` pairs each model with its arm. Seeds that were scored on another test split are not used again."""
        super().__init__(records)
        self._test_fingerprint = test_fingerprint
        used = {r.seed for r in records if r.phase != "confirm" or r.test_fingerprint != test_fingerprint}
        fresh = list(islice((seed for seed in count(FIRST_SEED) if seed not in used), seeds))
        earlier = manifest.confirm_seeds if manifest.test_fingerprint == test_fingerprint else {}
        self._seeds = earlier | {candidate.key: fresh for candidate, _ in chosen}
        self._request(
            Request(candidate, seed, "confirm", {"arm": arm, "test_fingerprint": test_fingerprint})
            for seed in fresh
            for candidate, arm in chosen
        )
        self.expected = [candidate for candidate, _ in chosen]

    def plan(self) -> dict[str, Any]:
        return {"test_fingerprint": self._test_fingerprint, "confirm_seeds": self._seeds}
