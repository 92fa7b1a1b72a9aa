"""Samples per CPU-second of both loaders beside a plain `DataLoader`, on many kinds of data.

`inputs.py` writes the data, `rows.py` describes each kind of work for both sides, and `__main__.py` measures.
"""
