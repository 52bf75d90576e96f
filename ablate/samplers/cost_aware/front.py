"""The front as a staircase over log cost, and how much a new model is expected to raise it."""

from dataclasses import dataclass

import moocore
import numpy as np
from scipy.special import ndtr

# A few degenerate models can stretch the cost range far to the left, where accuracy falls steeply. At full weight that
# stretch would draw most of the trials.
_RARE_PERCENTILE, _RARE_WEIGHT = 1, 0.002
_FAIR_SAMPLE = 50


@dataclass(frozen=True)
class CostSpan:
    """The log costs over which the front is judged. Those below `common`, which hardly a model meets, count little."""

    common: float
    highest: float

    @classmethod
    def of(cls, typical: np.ndarray, known: np.ndarray) -> "CostSpan":
        """From a fair sample of log costs, and any others that are known to occur."""
        every = np.r_[typical, known]
        common = float(np.percentile(typical if len(typical) >= _FAIR_SAMPLE else every, _RARE_PERCENTILE))
        highest = float(every.max())
        # The margin gives the costliest models, or all if the cost is constant, some area to gain.
        return cls(common, highest + (0.03 * (highest - common) or 1))

    def position(self, log_costs: np.ndarray) -> np.ndarray:
        """From 0 at `common` to 1 at `highest`."""
        return (log_costs - self.common) / (self.highest - self.common)

    def weight_above(self, log_costs: np.ndarray) -> np.ndarray:
        """The weighted length of the part of the span that lies above each cost."""
        common_part = np.maximum(self.highest - np.maximum(log_costs, self.common), 0.01 * (self.highest - self.common))
        return common_part + _RARE_WEIGHT * np.maximum(self.common - log_costs, 0)


class Front:
    """The best accuracy within each cost: `levels[i + 1]` from `log_costs[i]` on, and `floor` before the first."""

    def __init__(self, log_costs: np.ndarray, accuracies: np.ndarray, floor: float) -> None:
        members = np.flatnonzero(moocore.is_nondominated(np.column_stack([log_costs, -accuracies])))
        self.members = members[np.argsort(log_costs[members])]
        self.log_costs = log_costs[self.members]
        self.levels = np.maximum(np.r_[floor, accuracies[self.members]], floor)

    def at(self, log_costs: np.ndarray) -> np.ndarray:
        return self.levels[np.searchsorted(self.log_costs, log_costs, side="right")]

    def expected_gain(
        self, log_costs: np.ndarray, mean: np.ndarray, std: np.ndarray, span: CostSpan, slopes: np.ndarray
    ) -> np.ndarray:
        """The area that each model, of normally distributed accuracy, is expected to add above the staircase.

        `slopes` gives the area's own unit for each unit of accuracy, at each of `levels`.
        """
        edges = np.r_[np.inf, span.weight_above(self.log_costs), 0]
        widths = -np.diff(np.minimum(edges, span.weight_above(log_costs)[:, None]), axis=1)  # [models, steps]
        lead = (mean[:, None] - self.levels) / std[:, None]
        improvement = lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi)
        return std * ((improvement * widths) @ slopes)
