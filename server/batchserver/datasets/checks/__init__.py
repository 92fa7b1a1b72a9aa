"""The checks that run when a dataset is indexed."""
