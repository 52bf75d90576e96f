"""Sources of images, their splits, and augmented batches. Only `batches` and what it imports need torch."""
