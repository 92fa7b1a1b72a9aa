"""Small selectors and sources for tests of the index."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from batchserver.index import Index
from batchserver.records import Needs
from batchserver.sources.jsonl import JsonLines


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


class WatchedLines(JsonLines):
    """Notes each scan, with its process, in `scans.log`. A scan waits while `<file>.hold` exists."""

    scans_in_processes: ClassVar[bool] = True

    def scan(self, part, needs, report):
        folder = Path(self.path[0]).parent
        with open(folder / "scans.log", "a") as log:
            log.write(f"{part.name} {os.getpid()}\n")
        while (folder / f"{part.name}.hold").exists():
            time.sleep(0.01)
        yield from super().scan(part, needs, report)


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


def all_entries(snapshot):
    return snapshot.entries(range(len(snapshot)))


def names(snapshot):
    return [entry.name for entry in all_entries(snapshot)]


def read_all(source, index_dir, *fields, **needs):
    """The snapshot of a source, and its records with those of `fields` that they have."""
    selector = Asking(Needs(optional=fields, **needs))
    snapshot = Index(str(index_dir)).ensure(source, selector)
    return snapshot, source.read(all_entries(snapshot), selector.needs())
