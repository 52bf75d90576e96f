"""What a study would train, worked out before Ray starts."""
