"""Pipelines with secrets, warnings and mistakes."""

import numpy as np

from batchserver import Needs, Pipeline
from batchserver.core.data_warnings import warn_about_data


class Labelled(Pipeline):
    """Each record's label and the size of its file. It decodes nothing."""

    def needs(self):
        return Needs(fields=("image", "cls"))

    def prepare(self, record):
        return {"label": int(record.fields["cls"]), "size": len(record.fields["image"])}


class WarningAboutData(Pipeline):
    def length(self):
        return 6

    def open(self):
        print("a pipeline may print")
        warn_about_data("odd settings", "change them", "a key")

    def prepare(self, record):
        if record.metadata["index"] % 2:
            for _ in range(2):
                warn_about_data("odd items", "drop them")
        return {"index": record.metadata["index"]}

    def collate(self, samples, scope):
        warn_about_data("batches", "do nothing")
        return super().collate(samples, scope)


class WithSecrets(Pipeline):
    hf_token: str = ""
    pad_token: str = ""
    model: str = ""
    client: dict = {}  # noqa: RUF012

    def length(self):
        return 4


class Misbucketed(Pipeline):
    """Items from `longer_from` on have another shape, and `collate` wants batches of four."""

    longer_from: int

    def length(self):
        return 18

    def prepare(self, record):
        return np.zeros(3 if record.metadata["index"] >= self.longer_from else 2)

    def collate(self, samples, scope):
        return np.stack(samples).reshape(4, -1)
