"""Running trials: one loop, over Ray or this process."""
