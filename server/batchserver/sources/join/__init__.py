"""The `join` key, which gives each record of any source the columns of its row in a table.

    reading.py    finds a join's files, and reads their rows
    stored.py     the file in `index_dir` in which rows are looked up
    matching.py   which rows belong to a record
    joined.py     scans and reads a source with its joins applied

`../join_keys.py` has the config keys. `index/joins.py` stores the tables, and refuses a source whose records
do not fit them.

Invariants:

- A joined value is never in a locator, so it is not in the fingerprint. A row is looked up whenever its
  record is read.
- Workers read only the stored file, and keep none of it in memory. A table may therefore have any length, and
  may be edited while a server runs.
"""
