"""Where labelled images come from. `opening` picks the kind of source; a CSV is read in `tables`."""
