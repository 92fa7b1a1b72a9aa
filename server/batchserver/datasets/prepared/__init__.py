"""Prepared copies: the result of `Pipeline.prepare` for a whole dataset, in files that many servers read.

A copy holds the same entries as the cache (`cache/entries.py`), and everything else that a server would take
from the source or the models. A dataset with the `prepared` key is served from its copy alone.

    files.py       the stored format
    settings.py    what a copy was made from, and how a config differs from that
    opening.py     finds a copy's snapshots, and refuses a copy that does not fit the config
    loading.py     the load stage of a dataset that is served from its copy
    keys.py        the digests that show whether a record has changed since it was prepared
    publishing.py  notes finished tasks, finds entries to use again, and makes a complete copy current

`cli/prepare/` writes a copy, and `cli/check/changes.py` compares one with its source.

Invariants:

- A file is written atomically, and after the files that it refers to. Nothing is deleted and there are no
  locks, so any number of runs may write while servers read.
- A copy becomes current through one write, of the dataset's document.
- A server verifies each byte that it uses against a checksum that leads back to that document.
"""
