"""Telling whether the code behind a model has changed."""
