"""The cache of prepared records."""
