"""From a split to augmented batches on a device."""
