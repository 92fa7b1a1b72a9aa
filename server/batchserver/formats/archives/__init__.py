"""Tar and zip archives, which are read in place."""
