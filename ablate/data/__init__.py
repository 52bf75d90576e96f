"""Sources of images, and their checked splits. Nothing here needs torch."""
