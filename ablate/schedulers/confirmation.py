"""What to train in a confirmation: the chosen models, on seeds that nothing else has used."""

from collections.abc import Sequence
from itertools import chain, count, islice
from typing import Any

from ablate.plan.candidate import Candidate
from ablate.schedulers.scheduler import ListScheduler, TrialRequest
from ablate.store.records import Manifest, TrialRecord

FIRST_SEED = 1_000_000


class ConfirmationScheduler(ListScheduler):
    def __init__(
        self,
        manifest: Manifest,
        records: Sequence[TrialRecord],
        chosen: Sequence[tuple[Candidate, str | None]],
        seeds: int,
    ) -> None:
        """`chosen` pairs each model with its arm. Trials that were scored on another test split are trained again."""
        super().__init__(records)
        test = manifest.test_fingerprint
        own = [record for record in records if record.phase == "confirm" and record.test_fingerprint == test]
        self._stored = {(record.phase, record.key, record.seed): record.trial for record in own}
        begun = sorted({record.seed for record in own})
        used = {*begun, *(record.seed for record in records if record.phase != "confirm")}
        fresh = list(islice(chain(begun, (seed for seed in count(FIRST_SEED) if seed not in used)), seeds))
        remade = {(record.key, record.seed) for record in own if record.was_complete and not record.ended}
        self._seeds = manifest.confirm_seeds | {candidate.key: fresh for candidate, _ in chosen}
        self._request(
            TrialRequest(candidate, seed, "confirm", {"arm": arm, "test_fingerprint": test})
            for seed in sorted({*fresh, *begun})
            for candidate, arm in chosen
            if seed in fresh or (candidate.key, seed) in remade
        )
        self.expected = [candidate for candidate, _ in chosen]

    def plan(self) -> dict[str, Any]:
        return {"confirm_seeds": self._seeds}
