"""Statistics of a dataset's files, and the checks that run before training."""
