"""The built-in token mixers."""
