"""The checks that run when a dataset is indexed. Each raises a `ConfigError` that says what to change."""
