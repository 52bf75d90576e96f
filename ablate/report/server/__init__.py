"""The server behind `ablate dashboard`."""
