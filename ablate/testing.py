"""Checks for a block, a mixer or a shift of your own. Call them from your tests."""

from ablate.models.windowed.checks import check_block

__all__ = ["check_block"]
