"""A partial Parquet reader, which reads one binary value without the rest of its column.

pyarrow cannot do that, and training needs random access to the images that are embedded in a column.

A Parquet file is a series of *row groups*, followed by a footer that describes them. A row group has a
*column chunk* for each column, and a chunk is a series of *pages*, each of which is compressed separately.

- `thrift.py` decodes the footer and the page headers.
- `pages.py` decodes one page.
- `chunks.py` finds the location of every value in a chunk, for the index to store.

Invalid data raises `ParquetDamage`. A valid file that uses a feature which is not implemented here raises
`Unsupported`, and the caller then falls back on pyarrow.
"""
