"""What to train in a confirmation: the chosen models, on seeds that nothing else has used."""

from collections.abc import Sequence
from itertools import chain, count, islice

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

        def test_of(dataset: str | None) -> str | None:
            return manifest.on(dataset).test_fingerprint

        own = [r for r in records if r.phase == "confirm" and r.test_fingerprint == test_of(r.dataset)]
        self._stored = {(record.phase, record.key, record.seed): record.trial for record in own}
        begun = sorted({record.seed for record in own})
        used = {*begun, *(record.seed for record in records if record.phase != "confirm")}
        fresh = list(islice(chain(begun, (seed for seed in count(FIRST_SEED) if seed not in used)), seeds))
        remade = {(record.key, record.seed) for record in own if record.was_complete and not record.ended}
        self._fresh = fresh
        self._request(
            TrialRequest(candidate, seed, "confirm", {"arm": arm, "test_fingerprint": test_of(candidate.dataset)})
            for seed in sorted({*fresh, *begun})
            for candidate, arm in chosen
            if seed in fresh or (candidate.key, seed) in remade
        )
        self.expected = [candidate for candidate, _ in chosen]

    def noted_in(self, manifest: Manifest, dataset: str | None) -> Manifest:
        """A data set's manifest, with the seeds that are now asked of its models."""
        asked = {candidate.key: self._fresh for candidate in self.expected if candidate.dataset == dataset}
        return manifest.model_copy(update={"confirm_seeds": manifest.confirm_seeds | asked})
