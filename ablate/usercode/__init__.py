"""The user's own code: finding it, loading it, and telling whether it has changed."""
