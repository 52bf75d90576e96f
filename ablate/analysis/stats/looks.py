"""How sure a study must be, and when one with `seeds: auto` looks at its results. See docs/statistics.md."""

from dataclasses import dataclass

from ablate.store.records import Manifest

DEFAULT_MARGIN = 0.005
DEFAULT_ALPHA = 0.05
LOOKS = (3, 5, 8, 12, 20, 30, 50, 80, 120, 200, 300, 500)
EARLY_SHARE = 0.2  # of alpha, for all looks but the last together
AND = "+"  # between the fingerprints of a look at several test sets


@dataclass(frozen=True)
class Rules:
    margin: float = DEFAULT_MARGIN
    alpha: float = DEFAULT_ALPHA
    max_seeds: int | None = None  # only with `seeds: auto`
    counts_looks: bool = False  # as a run does, so that adding seeds by hand costs a share of alpha
    family: int = 0  # the comparisons to correct for, where more are open to the user than are made

    @property
    def looks(self) -> list[int]:
        """The numbers of seeds at which verdicts are sought."""
        return [*(seeds for seeds in LOOKS if seeds < self.max_seeds), self.max_seeds] if self.max_seeds else []

    def share(self, last: bool) -> float:
        """Of alpha, for a comparison's last look or for an earlier one. Its shares sum to 1 at most."""
        if len(self.looks) < 2:
            return 1.0
        return 1 - EARLY_SHARE if last else EARLY_SHARE / (len(self.looks) - 1)


def rules_of(manifest: Manifest, family: int = 0) -> Rules:
    """A search has no `ablation` section, and gets the defaults."""
    if not (section := manifest.study.get("ablation")):
        return Rules()
    max_seeds = section["max_seeds"] if section["seeds"] == "auto" else None
    return Rules(section["margin"], section["alpha"], max_seeds, counts_looks=True, family=family)


def seeds_at_looks(manifest: Manifest, key: str, test: str | None) -> tuple[tuple[int, int | None], ...]:
    """A model's seeds, or 0, and `max_seeds` at each earlier look at validation or, for a `test`, at any test set."""
    looks = [look for look in manifest.looks if (look.test_fingerprint is None) == (test is None)]
    seen = [test is None or test in (look.test_fingerprint or "").split(AND) for look in looks]
    return tuple((look.seeds.get(key, 0) if saw else 0, look.max_seeds) for look, saw in zip(looks, seen, strict=True))
