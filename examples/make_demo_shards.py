"""Write captioned shapes as tar shards, and a tokenizer for their captions, for bucketed_shards.yaml."""

import argparse
import io
import random
import tarfile
from pathlib import Path

from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

COLOURS = ["red", "green", "blue", "yellow"]
CORNERS = {"triangle": 3, "square": 4, "disc": 64}
SIZES = [(96, 96), (128, 80), (80, 128)]


def draw_sample(key: int) -> dict[str, bytes]:
    """A shape and its caption, by the file extension that each has in a shard."""
    rng = random.Random(key)
    colour = rng.choice(COLOURS)
    shape = rng.choice(list(CORNERS))
    width, height = rng.choice(SIZES)
    circle = (width / 2, height / 2, rng.uniform(20, 38))
    image = Image.new("RGB", (width, height))
    ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], rng.uniform(0, 360), fill=colour)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG")
    return {"jpg": jpeg.getvalue(), "txt": f"a {colour} {shape}".encode()}


def write_shard(path: Path, keys: range) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for key in keys:
            for field, data in draw_sample(key).items():
                member = tarfile.TarInfo(f"{key:06}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_tokenizer(folder: Path) -> None:
    words = ["<pad>", "<unk>", "a", *COLOURS, *CORNERS]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", model_max_length=8)
    tokenizer.save_pretrained(folder)


def write_demo(folder: Path) -> None:
    for shard in range(4):
        write_shard(folder / "train" / f"{shard:05}.tar", range(25 * shard, 25 * (shard + 1)))
    write_shard(folder / "validation" / "00000.tar", range(1000, 1021))
    write_tokenizer(folder / "tokenizer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder, so that no shard of yours is overwritten")
    write_demo(folder)
