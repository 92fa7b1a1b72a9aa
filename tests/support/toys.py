"""Pipelines whose batches say which records they hold, and that misbehave on request."""

import contextlib
import hashlib
import io
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from batchserver import BadRecord, Constant, Needs, Pipeline, Pixels, ReadError

TABLE = Constant(np.arange(60_000, dtype=np.float32).reshape(-1, 3))


def slowdown():
    """A busy neighbour: the factor in the file that SLOWDOWN_FILE names. It is no part of the config."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        return float(Path(os.environ["SLOWDOWN_FILE"]).read_text())
    return 1


class Numbers(Pipeline):
    count: int | None = None
    """Items without a source. With one, each record is a JSON line with an `id`."""
    payload: int = 0
    """Random bytes per sample."""
    rich: bool = False
    """Adds floats, pixels and a constant."""
    batch_seconds: float = 0
    open_gate: str | None = None
    bad: tuple[int, ...] = ()
    exits: tuple[int, ...] = ()
    hangs: tuple[int, ...] = ()
    raises: tuple[int, ...] = ()
    sample_seconds: float = 0
    outage_file: str | None = None
    slow_every: int = 0
    """Each record whose index is a multiple of this takes two seconds."""
    journal: str | None = None
    """Each prepared record is appended here, with the process id."""

    def open(self):
        while self.open_gate and not Path(self.open_gate).exists():
            time.sleep(0.02)

    def length(self):
        return self.count

    def needs(self):
        return Needs(fields=("json",), json=True) if self.count is None else Needs()

    def selection_identity(self):
        return {}

    def index_of(self, record):
        return record.metadata["index"] if self.count else record.metadata["json"]["id"]

    def prepare(self, record):
        index = self.index_of(record)
        if self.journal:
            with open(self.journal, "a") as file:
                file.write(f"{os.getpid()} {index}\n")
        if self.outage_file and Path(self.outage_file).exists():
            raise ReadError("the disk is away")
        if self.slow_every and index % self.slow_every == 0:
            time.sleep(2)
        if index in self.bad:
            raise BadRecord("it is noise")
        if index in self.exits:
            os._exit(3)
        if index in self.raises:
            raise KeyError("é" * 9000)
        if delay := 1000 if index in self.hangs else self.sample_seconds:
            time.sleep(delay)
        return {"index": index, "payload": np.full(self.payload, index % 251, np.uint8)}

    def sample(self, prepared, visit):
        draw = visit.draws("draw").below(1 << 62)
        prepared["payload"] ^= draw % 256
        return {**prepared, "draw": draw}

    def collate(self, samples, scope):
        time.sleep(self.batch_seconds * slowdown())
        batch = super().collate(samples, scope)
        if self.rich:
            rng = scope.draws("rich").numpy()
            pixels = rng.integers(0, 256, (len(samples), 3, 64, 64), np.uint8)
            batch["floats"] = rng.standard_normal((len(samples), 20_000), np.float32)
            batch["pixels"] = Pixels(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
            batch["raw_pixels"], batch["table"] = pixels, TABLE
        return batch


class FromFiles(Numbers):
    """Each record is an image whose first pixel is its index."""

    def needs(self):
        return Needs(fields=("image",))

    def index_of(self, record):
        from PIL import Image

        return Image.open(io.BytesIO(record.fields["image"])).getpixel((0, 0))


class Bucketed(Numbers):
    def bucket(self, metadata):
        return (metadata["json"]["bucket"],)

    def selection_identity(self):
        return {"bucketed": True}


class Packed(Bucketed):
    """A record's bucket is its tokens, and its `row` has that length."""

    extra_tokens: int = 0

    def bucket_tokens(self, bucket, packing):
        return bucket[0] + self.extra_tokens

    def prepare(self, record):
        prepared = super().prepare(record)
        return {**prepared, "row": np.full(record.metadata["json"]["bucket"], prepared["index"], np.int32)}


def numbers(count=None, **keys):
    """A dataset's config. Keys of `Numbers` go to the pipeline, the rest to the dataset."""
    pipeline = {key: keys.pop(key) for key in list(keys) if key in Numbers.model_fields}
    kind = "Bucketed" if keys.pop("bucketed", False) else "Numbers"
    return {"pipeline": {"type": f"support.toys:{kind}", "count": count, **pipeline}, **keys}


def packed(source, tokens=32, mix_shapes=True, **keys):
    """As `numbers`, for `Packed`."""
    pipeline = {key: keys.pop(key) for key in list(keys) if key in Packed.model_fields}
    return {
        "source": source,
        "pipeline": {"type": "support.toys:Packed", **pipeline},
        "packing": {"tokens": tokens, "mix_shapes": mix_shapes},
        **keys,
    }


def config_of(dataset):
    return {"datasets": {"train": dataset}}


def lines_source(path, ids, bucket=lambda number: number % 3):
    Path(path).write_text("".join(json.dumps({"id": i, "bucket": bucket(i)}) + "\n" for i in ids))
    return {"type": "jsonl", "path": str(path)}


def files_source(root, count):
    """For `FromFiles`, in two classes."""
    from PIL import Image

    for number in range(count):
        folder = root / f"class-{number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(folder / f"{number}.png")
    return {"type": "image_folder", "root": root}


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def visits(batches):
    """Each sample with its random draw."""
    return [pair for b in batches for pair in zip(b["index"].tolist(), b["draw"].tolist(), strict=True)]


def digests(batches):
    return [hashlib.sha256(b"".join(t.numpy().tobytes() for t in b.values())).hexdigest() for b in batches]


class Uneven(Pipeline):
    """The first eight items are a thousand times as large as the rest. Each tells how strings hash here."""

    def length(self):
        return 64

    def prepare(self, record):
        return {"hash": hash("a string"), "blob": bytes(1_000_000 if record.metadata["index"] < 8 else 1000)}


class Forking(Pipeline):
    def length(self):
        return 8

    def prepare(self, record):
        return {"threads": threads_in_a_child()}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "batchclient"]


def threads_in_a_child():
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os._exit(psutil.Process().num_threads())
