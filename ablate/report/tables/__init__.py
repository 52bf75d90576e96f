"""A run's tables, and their formats."""
