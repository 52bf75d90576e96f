"""Families of models: resolving, building, counting, loading and exporting them."""
