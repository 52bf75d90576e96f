"""Where a search's stored trials lie in its present space, if anywhere."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, product

from ablate.analysis.trials import factor_value
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner, Rejection
from ablate.plan.survey import Survey
from ablate.store.records import TrialRecord
from ablate.study.space import Dimension, Point

MOST_TRIED = 256  # points, for a trial whose own values are gone from the space


@dataclass(frozen=True)
class Placement:
    point: Point
    candidate: Candidate


def place_trials(planner: Planner, survey: Survey, records: Iterable[TrialRecord]) -> dict[int, Placement]:
    """By trial, for those that the space holds within the budget."""
    return {r.trial: found for r in records if r.phase == "main" and (found := _place(planner, survey, r))}


def _place(planner: Planner, survey: Survey, record: TrialRecord) -> Placement | None:
    own: Point = {}
    free: list[Dimension] = []
    for factor in planner.study.space.factors:
        if (part := factor.locate(factor_value(record, factor.key))) is None:
            free += factor.dimensions  # another value may give the same model, as windows wider than the map do
        else:
            own |= part
    for levels in islice(product(*(dimension.levels for dimension in free)), MOST_TRIED):
        point = own | {dimension.name: level for dimension, level in zip(free, levels, strict=True)}
        outcome = planner.at(point)
        candidate = outcome.candidate if isinstance(outcome, Rejection) else outcome
        if candidate and candidate.key == record.key:
            # Their counts differ only where a plugin has changed, and then the trial is to be checked and not dropped.
            fits = isinstance(outcome, Candidate) or not planner.missed_budget(record)
            return Placement(point, candidate) if fits else None
    return Placement(*survey.found[record.key]) if record.key in survey.found else None
