"""Turns the parts of a source into tables.

`pool.py` spreads the parts over threads or processes. `scanner.py` scans one part, and asks `selection.py`
which of its records to keep.
"""
