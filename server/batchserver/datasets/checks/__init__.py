"""The checks that run when a dataset is indexed. Each error or warning says what to change."""
