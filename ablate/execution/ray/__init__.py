"""The Ray executor: the only importer of Ray."""
