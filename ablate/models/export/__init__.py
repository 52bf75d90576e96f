"""A trained model as files to ship."""
