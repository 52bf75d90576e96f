"""What to train next, and for how long. Nothing here trains or writes a file."""
