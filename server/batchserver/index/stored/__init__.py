"""The formats of the files in `index_dir`. The docstring of `batchserver.index` lists the files."""
