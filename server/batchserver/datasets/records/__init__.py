"""Reads a snapshot's records by number.

`indexed.py` joins a source with its snapshot, `source_files.py` tracks the versions of the source's files,
and `labels.py` renumbers labels as records are read.
"""
