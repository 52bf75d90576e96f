"""Weights that a model starts from."""
