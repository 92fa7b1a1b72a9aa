"""A sweep runs one job over every record of a dataset, on all cores: `check --all`, `warm` and `prepare`."""
