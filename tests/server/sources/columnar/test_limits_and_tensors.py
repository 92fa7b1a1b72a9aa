"""Tensor columns, small files that decode to far more than their size, and a lack of memory."""

import io
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.formats.arrays import as_array, parse_arrays
from batchserver.formats.tables.arrow import BATCH_BYTES, ParquetReader
from batchserver.sources.columnar.source import Arrow, Parquet
from batchserver.sources.tables.table import Table
from support.columnar import write_arrow
from support.indexing import Asking, names, png, read_all, served

MIB = 1 << 20
TENSORS = np.arange(72, dtype="f4").reshape(3, 4, 2, 3)


@pytest.mark.parametrize("tensors", [TENSORS, TENSORS.transpose(0, 1, 3, 2)], ids=["plain", "permuted"])
@pytest.mark.parametrize("source_type", [Parquet, Arrow, Table])
def test_fixed_shape_tensors_keep_their_shape(tmp_path, source_type, tensors):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    pairs = pa.ListArray.from_arrays([0, 2, 3, 3], column)
    table = pa.table({"z": column, "pairs": pairs, "path": ["a.png"] * 3})
    (tmp_path / "a.png").write_bytes(png(1))
    path = tmp_path / ("t.arrow" if source_type is Arrow else "t.parquet")
    write_arrow(path, table) if source_type is Arrow else pq.write_table(table, path)

    snapshot, records = read_all(source_type(files=path), tmp_path / "index", "z", "pairs")

    def array(record, field):
        return as_array(parse_arrays(record.fields[field], field), field)

    np.testing.assert_array_equal([array(record, "z") for record in records], tensors)
    np.testing.assert_array_equal(array(records[0], "pairs"), tensors[:2])
    assert source_type is Table or snapshot.corrections == ["fixed-shape tensors have their shape"]


def test_a_permutation_with_two_readings_is_refused(tmp_path):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS.transpose(0, 2, 3, 1))
    pq.write_table(pa.table({"z": column}), tmp_path / "t.parquet")
    with pytest.raises(ConfigError, match=r"'z' have the permutation .*ascontiguousarray"):
        read_all(Parquet(files=tmp_path / "t.parquet"), tmp_path / "index", "z")


def repeated(rows, length):
    """A short text and a null, and then one long text in every row."""
    indices = pa.array([None, 0, *[1] * rows], pa.int32())
    return pa.DictionaryArray.from_arrays(indices, ["short", "x" * length])


@pytest.mark.parametrize("nesting", ["flat", "list", "struct", "delta"])
def test_a_shared_value_makes_parquet_batches_small(nesting):
    column = repeated(70, MIB)
    options = {}
    if nesting == "list":
        column = pa.ListArray.from_arrays([0, 0, *range(2, 73, 2)], column)
    elif nesting == "struct":
        column = pa.StructArray.from_arrays([column], ["text"])
    elif nesting == "delta":
        column = column.dictionary_decode()
        options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "data_page_size": 99 * MIB}
    file = io.BytesIO()
    pq.write_table(pa.table({"c": column}), file, store_schema=False, compression="zstd", **options)
    sizes = [(batch.num_rows, batch.nbytes) for batch in ParquetReader(file).batches(0, ["c"], 4096)]
    assert sum(rows for rows, _ in sizes) == len(column)
    assert max(size for _, size in sizes) < 1.1 * BATCH_BYTES


def test_ordinary_text_is_read_in_large_batches():
    file = io.BytesIO()
    pq.write_table(pa.table({"c": [f"caption {number:090}" for number in range(50_000)]}), file)
    assert next(ParquetReader(file).batches(0, ["c"], 4096)).num_rows == 4096


def test_a_shared_value_makes_arrow_runs_small(tmp_path):
    source = Arrow(files=write_arrow(tmp_path / "a.arrow", pa.table({"text": repeated(70, MIB)})))
    [part] = source.parts({})
    file = source._open(part)
    rows = [batch.row_count for batch in file.row_batches(file.schema.small_columns)]
    assert sum(rows) == 72 and max(rows) * MIB <= BATCH_BYTES


@pytest.mark.parametrize("source_type", [Parquet, Arrow])
def test_rows_with_a_text_over_the_limit_are_left_out(tmp_path, source_type):
    table = pa.table({"text": ["x" * MIB, "x" * (MIB + 1)], "json": [f'"{"x" * MIB}"'] * 2})
    path = tmp_path / f"a{source_type.suffix}"
    write_arrow(path, table) if source_type is Arrow else pq.write_table(table, path)
    snapshot, [record] = served(source_type(files=path), Asking(Needs(("txt", "json"))), tmp_path / "index")
    assert names(snapshot) == [f"{path.name}:0"] and len(record.fields["txt"]) == MIB
    assert snapshot.left_out == {"it has a text of over 1 MiB": (1, [f"{path.name}:1"])}


SHORT_OF_MEMORY = """
import resource, sys, psutil
import batchserver.sources.columnar.unpacking
from batchserver.core.errors import ReadError
from batchserver.core.records import Needs
from batchserver.sources.base import IndexEntry
from batchserver.sources.columnar.source import Parquet

source = Parquet(files=sys.argv[1], spool_dir=sys.argv[2])
[part] = source.parts({})
entries = [IndexEntry(part, 0, "a.parquet:0", [0, {}])]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (32 << 20), -1))
try:
    print(source.read(entries, Needs(("blob",))))
except ReadError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
print(len(source.read(entries, Needs(("blob",)))[0].fields["blob"]))
"""


def test_a_lack_of_memory_fails_the_read_and_makes_no_bad_record(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"blob": [bytes(64 * MIB)]}), path, compression="zstd", write_statistics=False)
    # The other allocators reserve their address space in advance.
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system"}
    command = [sys.executable, "-c", SHORT_OF_MEMORY, path, tmp_path / "spool"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    short, free = done.stdout.splitlines()
    assert short.startswith(f"there is not enough memory to read {path}, row group 0")
    assert int(free) == 64 * MIB


def test_a_page_with_too_much_text_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr("batchserver.formats.tables.arrow.MAX_TEXT_PAGE_BYTES", MIB)
    texts = [f"{number:01000}" for number in range(3000)]
    options = {"use_dictionary": False, "data_page_size": 1000, "write_batch_size": 100}
    pq.write_table(pa.table({"text": texts}), tmp_path / "many.parquet", **options)
    pq.write_table(pa.table({"text": [*texts, "x" * MIB]}), tmp_path / "long.parquet", **options)
    assert len(read_all(Parquet(files=tmp_path / "many.parquet"), tmp_path / "index", "txt")[1]) == 3000
    with pytest.raises(ConfigError, match="'text' has over 1 MiB of text in one page"):
        read_all(Parquet(files=tmp_path / "long.parquet"), tmp_path / "index", "txt")
