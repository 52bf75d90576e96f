"""The page, which is saved as a report or served live."""
