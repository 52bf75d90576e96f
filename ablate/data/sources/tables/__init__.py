"""Label files, which have a row for each image: reading a CSV, and what the columns of any table mean."""
