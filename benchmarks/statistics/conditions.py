"""How often a study of conditions has any false verdict: in one condition, on their mean, or on a trend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
from scipy.special import ndtri, stdtrit

from ablate.analysis.arms import family_contrasts
from ablate.analysis.references import all_pairs, with_baseline
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.images import image_effects, pooled
from ablate.analysis.stats.intervals import Comparison
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.units import Units
from ablate.analysis.stats.verdicts import more_seeds, verdicts
from ablate.analysis.summaries import Question
from ablate.store.predictions import Predictions, SplitLabels
from ablate.store.records import Arm, Manifest
from benchmarks.statistics.learners import Learner, fashion_mnist

VARIANTS, WIDTHS, FRACTIONS = ("relu", "abs", "sign"), (16, 32, 64), (0.1, 1.0)
CELLS = list(product(WIDTHS, FRACTIONS, VARIANTS))
MAX_SEEDS, ALPHA = 12, 0.05
Cell = tuple[int, float, str]


def _manifest() -> Manifest:
    arms = [
        Arm(
            **dict.fromkeys(["name", "key", "function_key"], str(cell := (width, fraction, variant))),
            factors={},
            condition={"model.embed_dim": width, "data.fraction": fraction},
            **dict.fromkeys(["flops", "params"], width),
            baseline=cell == CELLS[0],
            variant=variant,
            against=str((width, fraction, VARIANTS[0])),
        )
        for width, fraction, variant in CELLS
    ]
    return Manifest.model_construct(name="", kind="ablation", study={}, factors=[], arms=arms)


MANIFEST = _manifest()
OTHER_BASELINES = [with_baseline(MANIFEST, variant) for variant in VARIANTS[1:]]


@dataclass(frozen=True)
class Study:
    """No arm truly differs from another, once each cell's `offset` is taken from its scores."""

    splits: Mapping[float, SplitLabels]  # by fraction
    predicted: Callable[[Cell, int], np.ndarray]  # by cell and seed
    offset: Callable[[Cell], float] = lambda cell: 0.0

    def samples(self, seeds: int | None) -> tuple[dict[str, Sample], Rules]:
        """Without `seeds` it goes as `seeds: auto` does."""
        units = {fraction: Units.of({str(fraction): truth}) for fraction, truth in self.splits.items()}

        @cache
        def sample(cell: Cell, count: int) -> Sample:
            labels, runs = self.splits[cell[1]].labels, [self.predicted(cell, seed) for seed in range(count)]
            found = [[Predictions(run, np.zeros(0), np.zeros(0))] for run in runs]
            images = image_effects("accuracy", [labels], units[cell[1]], found)
            values = tuple(float((run == labels).mean()) - self.offset(cell) for run in runs)
            return Sample(values, name=str(cell), find_images=lambda: images)

        rules = Rules(max_seeds=None if seeds else MAX_SEEDS)
        counts = dict.fromkeys(map(str, CELLS), seeds or rules.looks[0])
        while True:
            samples = {str(cell): sample(cell, counts[str(cell)]) for cell in CELLS}
            if seeds or not (more := more_seeds(counts, [list(family_contrasts(MANIFEST, samples).values())], rules)):
                return samples, rules
            counts |= more


def _is_false(comparison: Comparison) -> bool:
    """Every word of a summary rests on such verdicts."""
    return comparison.verdict in ("better", "worse")


def _misses_as_if_independent(contrast: Contrast) -> bool:
    """What a loop of separate runs would give for the mean over conditions."""
    pairs = zip(contrast.terms[::2], contrast.terms[1::2], strict=True)
    variance, freedom = pooled([Contrast(pair).variance() for pair in pairs])
    return abs(contrast.difference) > stdtrit(freedom, 1 - ALPHA / 2) * np.sqrt(variance)


def errors(study: Study, seeds: int | None) -> list[float]:
    """In the order of `HEADINGS`."""
    samples, rules = study.samples(seeds)
    family = family_contrasts(MANIFEST, samples)
    found = dict(zip(family, verdicts(list(family.values()), rules), strict=True))
    summaries = [question for question in family if isinstance(question, Question)]
    means = [question for question in summaries if question.key is None]
    rules = replace(rules, family=all_pairs(MANIFEST))
    others = (
        each for other in OTHER_BASELINES for each in verdicts(list(family_contrasts(other, samples).values()), rules)
    )
    return [
        any_false := any(map(_is_false, found.values())),
        any(_is_false(found[question]) for question in summaries),
        any_false or any(map(_is_false, others)),
        float(np.mean([not found[question].low <= 0 <= found[question].high for question in means])),
        float(np.mean([_misses_as_if_independent(family[question]) for question in means])),
    ]


HEADINGS = (
    "Any false verdict | Of a summary | With every baseline | The mean's interval misses | If taken as independent"
)


def made_up(
    seed: int, images: int, quirks: float, deviations: Sequence[float], shared: float, groups: int = 0
) -> Study:
    """Each arm has its own strengths among the images in all conditions, and a seed's luck is partly `shared` too.

    The two fractions have the same images in another order or, with `groups`, are different data sets.
    """
    rng, spread = np.random.default_rng(seed), np.sqrt(1 + quirks**2 + 0.3**2)

    def hardness(count: int) -> np.ndarray:
        return rng.normal(size=count) + quirks * rng.normal(size=(len(VARIANTS), count))

    splits, hard, own = {}, {}, hardness(images)
    for at, fraction in enumerate(FRACTIONS):
        if groups:
            sizes = rng.lognormal(size=groups)
            members = rng.choice(groups, images, p=sizes / sizes.sum())
            hard[fraction] = (hardness(images) + hardness(groups)[:, members]) / np.sqrt(2)
            splits[fraction] = SplitLabels(np.ones(images, int), members, np.arange(images, dtype="u8") + at * images)
        else:
            order = rng.permutation(images)
            hard[fraction], splits[fraction] = (
                own[:, order],
                SplitLabels(np.ones(images, int), None, order.astype("u8")),
            )
    common = rng.normal(size=(len(VARIANTS), MAX_SEEDS))

    @cache
    def predicted(cell: Cell, run: int) -> np.ndarray:
        width, fraction, arm = cell[0], cell[1], VARIANTS.index(cell[2])
        luck = np.sqrt(shared) * common[arm, run] + np.sqrt(1 - shared) * rng.normal()
        skill = spread * ndtri(0.6 + 0.1 * fraction + 0.002 * width + deviations[arm] * luck)
        return (hard[fraction][arm] + 0.3 * rng.normal(size=images) < skill).astype(int)

    return Study(splits, predicted)


CASES = {  # the rest of `made_up`'s arguments
    "Shared images": (500, 0.5, [0.003] * 3, 0.0),
    "Shared luck of seeds": (500, 0.1, [0.03] * 3, 0.9),
    "Independent noisy seeds": (500, 0.1, [0.03] * 3, 0.0),
    "A steady baseline, noisy arms": (2000, 0.1, [0.004, 0.04, 0.04], 0.0),
    "Two data sets of 20 uneven groups": (500, 0.3, [0.004] * 3, 0.5, 20),
}


def rates(studies: Callable[[int], Study], seeds: int | None, count: int) -> np.ndarray:
    return np.mean([errors(studies(seed), seeds) for seed in range(count)], axis=0)


def _rows(case: str, studies: Callable[[int], Study], count: int) -> Iterator[str]:
    for seeds, share in ((3, 1), (None, 2)):  # `auto` takes longer
        shares = " | ".join(f"{rate:.1%}" for rate in rates(studies, seeds, count // share))
        yield f"| {case} | {seeds or 'auto'} | {count // share:,} | {shares} |"


def simulate(studies: int) -> Iterator[str]:
    yield f"| Case | Seeds | Studies | {HEADINGS} |\n|---|" + "--:|" * 7
    for case, arguments in CASES.items():
        yield from _rows(case, lambda seed, arguments=arguments: made_up(seed, *arguments), studies)


def recorded(seeds: int, images: int, training: int = 2000) -> Callable[[int], Study]:
    """Trains every cell on so many seeds. A study draws its seeds and `images` from those, whose mean is the truth."""
    pixels, labels = fashion_mnist()
    order = np.random.default_rng(0).permutation(len(labels))
    pixels, labels = pixels[order], labels[order]
    held, predictions = labels[training:], {}
    for width, variant in product(WIDTHS, VARIANTS):
        for learner in (Learner(variant, width, seed) for seed in range(seeds)):
            features = learner.features(pixels)
            for fraction in FRACTIONS:
                head = learner.head(features[: int(fraction * training)], labels[: int(fraction * training)], 10)
                found = (features[training:] @ head).argmax(1).astype(np.int8)
                predictions.setdefault((width, fraction, variant), []).append(found)
    truths = {cell: float(np.mean(np.array(runs) == held)) for cell, runs in predictions.items()}

    def study(seed: int) -> Study:
        rng = np.random.default_rng(seed)
        rows, runs = rng.integers(len(held), size=images), rng.integers(seeds, size=MAX_SEEDS)
        splits = dict.fromkeys(FRACTIONS, SplitLabels(held[rows], None, np.arange(images, dtype="u8")))
        return Study(splits, lambda cell, run: predictions[cell][runs[run]][rows], truths.__getitem__)

    return study


def power(studies: Callable[[int], Study], seeds: int, gap: float, count: int) -> np.ndarray:
    """If the second arm is better by `gap` throughout: the shares of its conditions and of its means that say so."""
    found = []
    for study in map(studies, range(count)):
        offsets = {cell: study.offset(cell) - gap * (cell[2] == VARIANTS[1]) for cell in CELLS}
        samples, rules = replace(study, offset=offsets.__getitem__).samples(seeds)
        family = family_contrasts(MANIFEST, samples)
        better = {
            at: each.verdict == "better"
            for at, each in zip(family, verdicts(list(family.values()), rules), strict=True)
        }
        conditions = [better[str(cell)] for cell in CELLS if cell[2] == VARIANTS[1]]
        found.append([np.mean(conditions), better[Question(VARIANTS[1], None)]])
    return np.mean(found, axis=0)


def on_real_predictions(studies: int) -> Iterator[str]:
    yield f"| Case | Seeds | Studies | {HEADINGS} |\n|---|" + "--:|" * 7
    drawn = {images: recorded(60, images) for images in (300, 2000)}
    for images, study in drawn.items():
        yield from _rows(f"Fashion-MNIST, {images:,} images", study, studies)
    yield "\n| Seeds | A gap of 5 points is found in a condition | In the mean |\n|--:|--:|--:|"
    for seeds in (3, 5, 10):
        yield f"| {seeds} | {' | '.join(f'{share:.0%}' for share in power(drawn[2000], seeds, 0.05, studies // 5))} |"
