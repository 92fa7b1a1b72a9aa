"""Turns the records of a batch into the batch."""
