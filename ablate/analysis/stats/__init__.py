"""From samples to contrasts, their intervals, verdicts and advice, in that order. See docs/statistics.md."""
