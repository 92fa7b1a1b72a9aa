"""One small dataset in the layout of each source, which can be written again with other content."""

import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchserver import LocalLoader
from support.indexing import write_files, write_zip
from support.shards import write_shard

COUNT = 4


def overwrite_unseen(path, data):
    """Keeps the file's time, as damage on a disk does."""
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def bitmap(level):
    """Its size does not depend on its level."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (level,) * 3).save(file, "BMP")
    return file.getvalue()


def write_source(kind, folder, levels):
    """Record `n` has an image of the grey level `levels[n]`. Only the files that differ are written."""
    images = {f"{n}.bmp": bitmap(level) for n, level in enumerate(levels)}
    folder.mkdir(exist_ok=True)
    if kind in ("tar", "tar.gz"):
        samples = [(str(n), {"bmp": bitmap(level)}) for n, level in enumerate(levels)]
        return {"type": "webdataset", "shards": str(write_shard(folder / f"0.{kind}", samples))}
    if kind in ("parquet", "arrow"):
        rows = pa.table({"image": list(images.values()), "label": levels})
        path = str(folder / f"0.{kind}")
        if kind == "parquet":
            pq.write_table(rows, path, compression="none", use_dictionary=False, write_statistics=False)
        else:
            with pa.ipc.new_stream(path, rows.schema) as writer:
                writer.write_table(rows)
        return {"type": kind, "files": path}
    if kind == "zip":
        write_zip(folder / "0.zip", images)
        return {"type": "folder", "root": str(folder / "0.zip")}
    files = {f"a/{name}": data for name, data in images.items()}
    keys = {"root": str(folder)}
    if kind == "datalist":
        files["list.txt"] = "".join(f"{name} 0\n" for name in files).encode()
        keys["list_file"] = str(folder / "list.txt")
    elif kind == "table":
        files["rows.jsonl"] = "".join(json.dumps({"file_name": name}) + "\n" for name in files).encode()
        keys["files"] = str(folder / "rows.jsonl")
    elif kind == "caption_folder":
        keys["root"] = str(folder / "a")
    changed = {
        name: data
        for name, data in files.items()
        if not (folder / name).exists() or (folder / name).read_bytes() != data
    }
    write_files(folder, changed)
    return {"type": kind, **keys}


def config_for(source, steps=(), entries=(), **keys):
    batch = {
        "x": {"image": "image", "dtype": "uint8", "steps": [{"resize": [8, 8]}, *steps]},
        **dict(entries),
    }
    return {"datasets": {"train": {"source": source, "pipeline": {"type": "recipe", "batch": batch}, **keys}}}


def loader_of(config, **options):
    return LocalLoader(config, batch_size=COUNT, shuffle=False, **options)


def levels_in(loader):
    return [int(image.max()) for batch in loader for image in batch["x"]]


def levels_and_hits(config):
    with loader_of(config) as loader:
        return levels_in(loader), loader.stats()["cache_hits"]
