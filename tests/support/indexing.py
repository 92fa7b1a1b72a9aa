"""Small selectors and sources for tests of the index."""

import io
import json
import os
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from batchserver.config.schema import WeightedSource
from batchserver.core.records import Needs
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Index
from batchserver.pipelines.papers.titok.pretokenized import Pretokenized
from batchserver.sources.tables.jsonl import JsonLines


@dataclass(frozen=True)
class Asking:
    """A selector that takes every record which has what it asks for."""

    asked: Needs

    def needs(self):
        return self.asked

    def accept(self, metadata):
        return True

    def bucket(self, metadata):
        return None

    def selection_identity(self):
        return {}


class ByLine(Asking):
    """Each JSON line says whether it is kept, and in which bucket."""

    def accept(self, metadata):
        return metadata["json"].get("keep", True)

    def bucket(self, metadata):
        return metadata["json"].get("bucket")


class BySize(Asking):
    def bucket(self, metadata):
        return metadata["width"], metadata["height"]


LINES = ByLine(Needs(("json",), json=True))


def _watch(file):
    """Note a scan, with its process, in `scans.log`, and wait while `<file>.hold` exists."""
    with open(file.parent / "scans.log", "a") as log:
        log.write(f"{file.name} {os.getpid()}\n")
    while Path(f"{file}.hold").exists():
        time.sleep(0.01)


class WatchedLines(JsonLines):
    def scan(self, part, needs, report):
        _watch(Path(self.path[0]).parent / part.name)
        yield from super().scan(part, needs, report)


class EndlessLines(JsonLines):
    """Its scan keeps passing over lines while `<file>.hold` exists."""

    def scan(self, part, needs, report):
        while Path(f"{self.path[0]}.hold").exists():
            report("it is held", part.name)
            time.sleep(0.01)
        yield from super().scan(part, needs, report)


class WatchedTokens(Pretokenized):
    """A pipeline that watches scans, for configs. Each line names its `file`."""

    def accept(self, metadata):
        if metadata["key"] == "1":
            _watch(Path(metadata["json"]["file"]))
        return True


def take_scans(folder):
    """The (file, process id) of each scan since the last call, sorted."""
    log = Path(folder) / "scans.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted((name, int(pid)) for name, pid in map(str.split, lines))


def write_lines(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return str(path)


def write_files(root, files):
    """`files` has the content of each, as bytes or text, by its path under `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def labels(source, snapshot):
    """The label of each record, by its name, as the source serves it."""
    records = source.read(all_entries(snapshot), Needs(("cls",)))
    return {record.name: int(record.fields["cls"]) for record in records}


def all_entries(snapshot):
    return snapshot.entries(range(len(snapshot)))


def names(snapshot):
    return [entry.name for entry in all_entries(snapshot)]


def warnings(snapshot):
    """As they are logged, one a line."""
    return "\n".join(map(str, snapshot.warnings))


def read_all(source, index_dir, *fields, **needs):
    """The snapshot of a source, and its records with those of `fields` that they have."""
    selector = Asking(Needs(optional=fields, **needs))
    snapshot = Index(str(index_dir)).ensure(source, selector)
    return snapshot, source.read(all_entries(snapshot), selector.needs())


def served(source, selector, index_dir):
    """The snapshot of a source, and its records as a pipeline gets them."""
    snapshot = Index(str(index_dir)).ensure(source, selector)
    records = StoredRecords(WeightedSource("", source), snapshot)
    return snapshot, records.read(all_entries(snapshot), selector.needs())


def png(width, height=None):
    file = io.BytesIO()
    Image.new("RGB", (width, height or width), (width, 0, 0)).save(file, "PNG")
    return file.getvalue()


def write_zip(path, files, compression=zipfile.ZIP_STORED, mode="w"):
    with zipfile.ZipFile(path, mode, compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path
