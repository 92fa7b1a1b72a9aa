"""Caches the result of `Pipeline.prepare`.

`prepared.py` decides when an entry may be used. `entries.py` defines the bytes of one entry, and `file.py`
the file that holds the entries. `folder.py` manages those files on disk, and `user_code.py` notices when the
user's code has changed.
"""
