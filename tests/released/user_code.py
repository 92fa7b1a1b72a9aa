"""Code as users of the release wrote it. The names of this module and its classes are inside pinned keys."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from batchserver import AttrDict, BadRecord, Constant, ImagePipeline, Needs, Picture, Pipeline, Pixels


class SuperResolution(ImagePipeline):
    """The manual's example. `prepare` may take the shortcuts of `fast`, and `sample` may not."""

    size: int = 256
    factor: int = 4

    def needs(self):
        return Needs(fields=(("image", "jpg", "png"),))

    def prepare(self, record):
        return {"image": self.picture(record).resized_shorter(self.size, "bicubic")}

    def sample(self, prepared, visit):
        crop = prepared["image"].randomly_cropped(self.size, self.size, visit.draws("crop"))
        side = self.size // self.factor
        return {"high": crop.pixels(), "low": crop.resized(side, side, "bicubic").pixels()}

    def collate(self, samples, scope):
        return {
            key: Pixels(np.stack([sample[key] for sample in samples]), channel_axis=3)
            for key in ("high", "low")
        }


class WholeImage:
    """A plain mixin whose `prepare` leaves all resizing to `sample`."""

    def prepare(self, record):
        return {"image": self.picture(record)}


class LateResize(WholeImage, SuperResolution):
    """What `sample` does is exact, so even a large JPEG is decoded in full."""

    def sample(self, prepared, visit):
        resized = prepared["image"].resized_shorter(self.size, "lanczos")
        return super().sample({"image": resized}, visit)


class EveryPictureStep(ImagePipeline):
    def needs(self):
        return Needs(fields=("image",))

    def prepare(self, record):
        picture = self.picture(record)
        views = {name: picture.resized(20, 14, name) for name in ("bicubic", "bilinear", "box", "lanczos")}
        return {**views, "adm": picture.adm_cropped(16), "padded": picture.centre_cropped(50, 30)}

    def sample(self, prepared, visit):
        views = {name: picture.pixels() for name, picture in prepared.items()}
        views["corner"] = Picture.of(views["adm"]).flipped().cropped(-2, 3, 10, 20).pixels()
        return views


class ByOrientation(ImagePipeline):
    """Its index depends on its own `accept` and `bucket`."""

    revision = 3
    min_aesthetic: float = 0

    def needs(self):
        return Needs(fields=(("jpg", "png"),), optional=("recap_txt",), image_size=True, json=True)

    def accept(self, metadata):
        return metadata["json"]["aesthetic"] >= self.min_aesthetic

    def bucket(self, metadata):
        return (int(metadata["width"] > metadata["height"]),)

    def prepare(self, record):
        image = self.picture(record).resized(12, 12, "bilinear")
        return {"image": image, "recaptioned": "recap_txt" in record.fields}

    def sample(self, prepared, visit):
        return {**prepared, "image": prepared["image"].pixels(), "key": visit.metadata["key"]}


class EveryDraw(Pipeline):
    """It needs no source, makes each kind of draw, and refuses some items."""

    count: int
    scratch_folder: str = ""

    def identity(self):
        identity = super().identity()
        identity.pop("scratch_folder", None)
        return identity

    def length(self):
        return self.count

    def prepare(self, record):
        if record.metadata["index"] % 5 == 0:
            raise BadRecord("it is a multiple of five")
        return record.metadata["index"]

    def sample(self, prepared, visit):
        draws = visit.draws("mine")
        return {
            "index": prepared,
            "below": draws.below(1000),
            "uniform": draws.uniform(),
            "chance": draws.chance(0.5),
            "shuffled": "".join(draws.shuffled("abcdef")),
            "numpy": draws.numpy().random(),
            "of_record": visit.record_draws("mine").below(1000),
        }

    def collate(self, samples, scope):
        table = Constant(np.arange(6).reshape(2, 3))
        return AttrDict(samples=samples, of_batch=scope.draws("mine").below(1000), table=table, raw=b"\0\1")


class RawFields(Pipeline):
    """Shows what a source hands to a pipeline."""

    def needs(self):
        return Needs(optional=("txt", "cls", "json"))

    def prepare(self, record):
        return {"name": record.name, "key": record.metadata["key"], "fields": record.fields}

    def collate(self, samples, scope):
        return samples


def use_alt_text(sample, metadata, rng):
    if rng.random() < 0.5:
        sample["caption"] = metadata["json"]["alt"]
    sample["aesthetic"] = metadata["json"]["aesthetic"]
    return sample


class GlobalDraws(Dataset):
    """Draws from the three global generators, when it is made and for each item."""

    def __init__(self, count, root):
        self.count = count
        self.salt = random.getrandbits(16)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        draws = [self.salt, random.getrandbits(16), np.random.randint(1000), torch.randint(1000, ()).item()]
        return index, torch.tensor(draws)


def collate_with_a_draw(samples):
    return {"items": default_collate(samples), "draw": random.getrandbits(16)}
