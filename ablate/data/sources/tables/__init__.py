"""Label files: a CSV with a row for each image."""
