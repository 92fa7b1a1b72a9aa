"""The same files in every source where a video can lie, and pipelines that read them by range."""

import gzip
import io
import zipfile
from pathlib import Path

import av
import pyarrow as pa

from batchserver import BadRecord, Needs, Pipeline
from support.columnar import write_arrow, write_parquet
from support.indexing import write_files, write_zip
from support.shards import write_shard
from support.videos import numbers, video_bytes

BY_RANGE = ["folder", "stored zip", "file_name", "video_path", "datalist", "tar", "parquet", "arrow"]
WHOLE = ["deflated zip", "compressed tar", "compressed parquet"]


def lay_out(layout, root, files):
    """Write `files`, by names such as `a.mp4`, each with its stem as caption. Gives the source's keys."""
    root.mkdir(parents=True, exist_ok=True)
    stems = [Path(name).stem for name in files]
    with_captions = files | {f"{stem}.txt": stem for stem in stems}
    if layout == "folder":
        return {"type": "folder", "root": str(write_files(root, with_captions))}
    if layout.endswith("zip"):
        compression = zipfile.ZIP_STORED if layout == "stored zip" else zipfile.ZIP_DEFLATED
        return {"type": "folder", "root": str(write_zip(root / "all.zip", with_captions, compression))}
    if layout in ("file_name", "video_path"):
        rows = "".join(f"{name},{stem}\n" for name, stem in zip(files, stems, strict=True))
        write_files(root, files | {"metadata.csv": f"{layout},text\n{rows}"})
        return {"type": "table", "files": str(root / "metadata.csv")}
    if layout == "datalist":
        rows = "".join(f"{name} {label}\n" for label, name in enumerate(files))
        names = "".join(f"{label}: '{stem}',\n" for label, stem in enumerate(stems))
        write_files(root, files | {"list.txt": rows, "names.txt": names})
        lists = {"list_file": str(root / "list.txt"), "names_file": str(root / "names.txt")}
        return {"type": "datalist", "root": str(root), **lists}
    if layout.endswith("tar"):
        return _shard(root, files, is_compressed=layout != "tar")
    videos = pa.array([{"bytes": content, "path": name} for name, content in files.items()])
    table = {"video": videos, "text": stems}
    if layout == "arrow":
        return {"type": "arrow", "files": str(write_arrow(root / "all.arrow", table))}
    version = "4.6" if layout == "parquet" else "4.1 to 4.5"
    return {"type": "parquet", "files": str(write_parquet(root / "all.parquet", table, version))}


def _shard(root, files, is_compressed):
    samples = []
    for name, content in files.items():
        stem, _, extension = name.partition(".")
        samples.append((stem, {extension: content, "txt": stem.encode()}))
    path = write_shard(root / "all.tar", samples)
    if not is_compressed:
        return {"type": "webdataset", "shards": str(path)}
    compressed = path.rename(root / "all.tar.gz")
    compressed.write_bytes(gzip.compress(compressed.read_bytes(), 0))
    return {"type": "webdataset", "shards": str(compressed), "spool_dir": str(root.parent / "spool")}


def on_s3(source, root, url, options):
    """The keys of `source` for the copy of `root` at `url`."""
    moved = {key: value.replace(str(root), url) for key, value in source.items()}
    return moved | {"storage_options": options}


class Excerpts(Pipeline):
    """Some bytes from the middle of each video, and its last ones."""

    field: str = "video"
    on_failure: str = "raise"
    """What a decoder may make of a failed read: `raise`, `bad` or `ignore`."""

    def needs(self):
        return Needs(fields=(self.field, "txt"), ranged=(self.field,))

    def prepare(self, record):
        assert self.field not in record.fields
        sample = {"txt": record.first("txt").decode(), "middle": b"", "end": b""}
        try:
            with record.open(self.field) as file:
                size = file.seek(0, 2)
                file.seek(size // 2)
                sample["middle"] = file.read(1000)
                file.seek(-10, 2)
                sample["end"] = file.read()
        except Exception:
            if self.on_failure == "raise":
                raise
            if self.on_failure == "bad":
                raise BadRecord("it is damaged") from None
        return sample


def ten_minutes(rate=10, gop=50):
    """An MP4 of about 5 MB, made quickly by repeating one group of frames. Frame `n` shows `n % gop`."""
    once = video_bytes(gop, 128, 96, rate, gop=gop, options={"crf": "1"})
    file = io.BytesIO()
    with av.open(io.BytesIO(once)) as source, av.open(file, "w", "mp4") as output:
        [stored] = source.streams
        stream = output.add_stream_from_template(stored)
        packets = [packet for packet in source.demux() if packet.size]
        for repeat in range(600 * rate // gop):
            shift = int(repeat * gop / stored.time_base / rate)
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream = stream
                copy.time_base = stored.time_base
                copy.pts = packet.pts + shift
                copy.dts = packet.dts + shift
                copy.duration = packet.duration
                copy.is_keyframe = packet.is_keyframe
                output.mux(copy)
    return file.getvalue()


def clips_config(source, index_dir, dataset=None, entries=None, **video):
    """Clips as `[B, 3, T, H, W]` of uint8 at 48 x 64, with their captions."""
    steps = [{"resize": {"size": [48, 64]}}]
    clips = {"video": "video", "frames": 4, "dtype": "uint8", "steps": steps, **video}
    pipeline = {"type": "recipe", "batch": {"clips": clips, "txt": {"text": "txt"}, **(entries or {})}}
    train = {"source": source, "pipeline": pipeline, **(dataset or {})}
    return {"server": {"index_dir": str(index_dir)}, "datasets": {"train": train}}


def shown(clips):
    """For each clip of a batch, the numbers on its frames."""
    return [numbers(clip.permute(1, 2, 3, 0).numpy()) for clip in clips]
