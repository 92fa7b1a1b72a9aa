"""Pipelines that put a server's own health to the test. None of them loads torch or an image library."""

import multiprocessing
import subprocess
import time
from pathlib import Path

import numpy as np

from batchserver import BadRecord, Needs, Pipeline
from batchserver.core.data_warnings import warn_about_data
from batchserver.core.runtime.activity import note_activity


class FileBytes(Pipeline):
    """Each sample is a file's bytes. An empty file is a bad record."""

    def needs(self):
        return Needs(fields=("image",))

    def prepare(self, record):
        if not record.fields["image"]:
            print("found an empty file", flush=True)
            raise BadRecord("it is empty")
        return {"bytes": record.fields["image"]}


class Starting(Pipeline):
    """While `state_file` says "work" its start keeps loading something, and while it says "hang" it waits."""

    state_file: str

    def open(self):
        loaded = []
        while (state := Path(self.state_file).read_text()) != "done":
            if state == "work":
                loaded.append(b"x" * 300_000)
            time.sleep(0.1)

    def length(self):
        return 8

    def prepare(self, record):
        return record.metadata["index"]


class Unpacking(Pipeline):
    """Its one record takes long, with the signs of life that storage gives while it unpacks a shard."""

    def length(self):
        return 1

    def prepare(self, record):
        for _ in range(40):
            time.sleep(0.1)
            note_activity()
        return 0


class Choosing(FileBytes):
    """Indexing waits until `gate` exists, before anything is scanned."""

    gate: str

    def selection_identity(self):
        while not Path(self.gate).exists():
            time.sleep(0.1)
        return {}


class Parent(Pipeline):
    """Starts a fork and a program, as users' datasets do."""

    def open(self):
        self.__dict__["children"] = (
            multiprocessing.get_context("fork").Manager(),
            subprocess.Popen(["sleep", "200"]),
        )

    def length(self):
        return 8

    def prepare(self, record):
        return record.metadata["index"]


class WarningAboutData(Pipeline):
    def open(self):
        warn_about_data("odd <b>models</b>", "set `odd: false`", "model.bin")

    def length(self):
        return 8

    def prepare(self, record):
        if record.metadata["index"] % 2:
            warn_about_data("odd items", "set `even: true`")
        return record.metadata["index"]


class Expanding(Pipeline):
    """Samples are tiny. `collate` makes `fixed` bytes, and `each` for every sample or unit of its bucket."""

    each: int
    fixed: int = 0
    journal: str | None = None
    """A line is added as each `collate` begins, and another as it ends."""

    def length(self):
        return 10_000

    def prepare(self, record):
        return 1

    def collate(self, samples, scope):
        if self.journal:
            with open(self.journal, "a", buffering=1) as file:
                print("begin", file=file)
                time.sleep(0.2)
                print("end", file=file)
        return np.zeros(self.fixed + self.each * sum(samples), np.uint8)


class ExpandingByBucket(Expanding):
    def length(self):
        return None

    def needs(self):
        return Needs(fields=("json",), json=True)

    def bucket(self, metadata):
        return (metadata["json"]["bucket"],)

    def prepare(self, record):
        return record.metadata["json"]["bucket"]


class Declaring(Expanding):
    """It says how large its batches are, and holds no more than a few bytes of that."""

    def batch_bytes(self, size):
        return self.each * size

    def collate(self, samples, scope):
        super().collate([], scope)
        return samples


def pipeline(kind, **keys):
    return {"pipeline": {"type": f"support.ailing:{kind}", **keys}}


def files_dataset(root, contents):
    """Record `i` is the file `a/i.jpg`, which holds `contents[i]`."""
    (root / "a").mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(contents):
        (root / "a" / f"{number}.jpg").write_bytes(content)
    return {"source": {"type": "image_folder", "root": str(root)}, **pipeline("FileBytes")}
