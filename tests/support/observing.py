"""An observer that writes down what a dataset tells it."""

from contextlib import contextmanager

from batchserver.datasets.batches.observer import Observer


class Recorder(Observer):
    def __init__(self):
        self.events = []

    @contextmanager
    def reading(self, record=None):
        self.events.append(f"reading {record}" if record else "reading")
        yield
        self.events.append("has read")

    def before_lookup(self):
        self.events.append("lookup")

    def before_file(self, name):
        self.events.append(f"file {name}")

    def before_record(self, name):
        self.events.append(f"computing {name}")

    def before_collate(self):
        self.events.append("collating")
