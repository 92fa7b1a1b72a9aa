"""Parsers of file formats. They work on bytes and files, and know nothing of sources or pipelines.

- `images/`: image headers, and opening images with Pillow.
- `videos/`: video containers, and the times of their frames.
- `tables/`: CSV, JSON and Arrow tables, and lists of paths or classes.
- `parquet/`: locating and reading single binary values in Parquet files.
- `archives/`: tar and zip.
- `arrays.py` and `pickles.py`: files of arrays and tensors.
- `junk.py`: the names of files that are never data.

Two rules hold throughout. A size that a file claims is checked before that much memory is allocated. And a
file counts as damaged only because of its bytes: running out of memory or a failed read is raised as a
different error, so that the same records are bad on every machine.
"""
