"""Reads the records of a snapshot by number."""
