"""Intervals, tests and verdicts. See docs/statistics.md."""
