"""Sources whose records are the rows of a file.

- `table.py` is the general source, for tables whose rows name files. `layout.py` works out what the columns
  are, `locators.py` turns rows into records, and `sizes.py` measures the files.
- `datalist.py` reads the older `path label` lists. Its record names and locators differ from a table's.
- `jsonl.py` serves the lines of a file themselves.
"""
