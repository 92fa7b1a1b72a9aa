"""A sweep puts every record of a dataset through one job, on all cores, as `check --all` and `warm` do."""
