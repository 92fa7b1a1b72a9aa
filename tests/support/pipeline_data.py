"""One small set of samples, stored in every layout that the presets read."""

import io
import json
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from support.images import encoded, jpeg_bytes, write_image_folder
from support.shards import write_shard

RECIPE_PRESETS = (
    "dit",
    "imagenet",
    "imagenet_augmented",
    "clip",
    "dino",
    "stable_diffusion",
    "flux",
    "controlnet",
    "editing",
    "kohya",
    "edm_latents",
)
SIZES = [(96, 64), (64, 96), (72, 72), (150, 60)]


class Sample(NamedTuple):
    jpeg: bytes
    caption: str
    label: int
    tokens: np.ndarray


SAMPLES = {
    f"{i:04}": Sample(jpeg_bytes(*SIZES[i % 4], seed=i), f"a cat, number {i}", i % 5, np.arange(i, i + 6))
    for i in range(48)
}


def _fields(key, sample):
    encodings = {
        "autoencoderkl_image": sample.tokens.astype(np.float16).reshape(1, 2, 3),
        "clip-vit-large-patch14_text": -sample.tokens.astype(np.float32),
    }
    return {
        "jpg": sample.jpeg,
        "txt": sample.caption.encode(),
        "cls": b"%d" % sample.label,
        "json": json.dumps({"aesthetic": int(key) / 8, "alt": f"photo {key}"}).encode(),
        "pickle": pickle.dumps(encodings),
        "token.npy": sample.tokens.astype("<f2").tobytes(),
    }


def write_layouts(root, depth_maps=False):
    """Write the files, and return the presets' environment variables that name them."""
    root = Path(root)
    stored = [(key, _fields(key, sample)) for key, sample in SAMPLES.items()]
    if depth_maps:
        stored = [(key, {**fields, "depth.png": fields["jpg"]}) for key, fields in stored]
        with Image.open(io.BytesIO(stored[0][1]["jpg"])) as photo:
            stored[0][1]["mask.png"] = encoded(Image.new("L", photo.size, 3), "PNG")
    write_shard(root / "shards/0.tar", stored[:20])
    write_shard(root / "shards/1.tar", stored[20:])
    (root / "loose").mkdir()
    for key, sample in SAMPLES.items():
        (root / f"loose/{key}.jpg").write_bytes(sample.jpeg)
        (root / f"loose/{key}.txt").write_text(sample.caption)
    (root / "list.txt").write_text("".join(f"{key}.jpg {s.label}\n" for key, s in SAMPLES.items()))
    (root / "names.txt").write_text("".join(f"{label}: 'class {label}',\n" for label in range(1000)))
    lines = [json.dumps({"class_id": s.label, "tokens": s.tokens.tolist()}) for s in SAMPLES.values()]
    (root / "tokens.jsonl").write_text("\n".join(lines))
    (root / "template.txt").write_text("[filewords], by [name]\n")
    write_image_folder(root / "classes", 4, 8)
    paths = {
        "TRAIN_SHARDS": "shards/{0..1}.tar",
        "VALIDATION_SHARDS": "shards/1.tar",
        "IMAGE_ROOT": "loose",
        "TEMPLATE_FILE": "template.txt",
        "DATA_ROOT": "loose",
        "LIST_FILE": "list.txt",
        "NAMES_FILE": "names.txt",
        "TOKENS_FILE": "tokens.jsonl",
        "IMAGENET_ROOT": "classes",
    }
    return {name: str(root / path) for name, path in paths.items()}
