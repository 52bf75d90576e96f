"""Blocks, shifts, the backbone and its cost."""
