"""Parquet and Arrow files in the ways that `datasets` has written them."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

# pyarrow's options for each generation of `datasets`. Its pages, which were cut by content, are cut by size.
LAYOUTS = {
    "before 4.1": {
        "compression": "snappy",
        "use_dictionary": True,
        "data_page_version": "1.0",
        "row_group_size": 100,
    },
    "4.1 to 4.5": {
        "compression": "snappy",
        "use_dictionary": True,
        "data_page_version": "1.0",
        "write_page_index": True,
        "write_batch_size": 1,
        "data_page_size": 750_000,
    },
    "4.6": {
        "compression": "none",
        "use_dictionary": False,
        "write_page_index": True,
        "write_batch_size": 1,
        "data_page_size": 750_000,
    },
}


def write_parquet(path, table, layout="4.6", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table if isinstance(table, pa.Table) else pa.table(table)
    pq.write_table(table, path, **{**LAYOUTS[layout], **options})
    return path


def write_arrow(path, table, rows_a_batch=100, as_stream=True, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table if isinstance(table, pa.Table) else pa.table(table)
    new_writer = pa.ipc.new_stream if as_stream else pa.ipc.new_file
    with new_writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows_a_batch)
    return path


def images(contents):
    """A column of images as `datasets` stores it. None is an image that was not embedded."""
    return pa.array([{"bytes": data, "path": f"{number}.png"} for number, data in enumerate(contents)], IMAGE)


def png(number, size=(24, 16)):
    """Each number gives another colour."""
    file = io.BytesIO()
    Image.new("RGB", size, (number % 256, number // 256, 7)).save(file, "PNG")
    return file.getvalue()
