"""The survey's rows. Each states one kind of work twice: as a config, and as plain PyTorch."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import pillow_heif
import pillow_jxl
import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from batchserver.pipelines.aspect_buckets import AspectBuckets
from benchmarks.survey.inputs import CLASSES, LARGE_SIZES, RECORDS, SMALL_RECORDS, Inputs

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
NORMALIZE = {"normalize": IMAGENET}
CROP_AND_FLIP = [{"random_resized_crop": 224}, "random_horizontal_flip"]
BICUBIC = v2.InterpolationMode.BICUBIC
CLIP_FRAMES = 16

crop_and_flip = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
widen = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(**IMAGENET, inplace=True)])
to_floats = v2.Compose([v2.PILToTensor(), *widen.transforms])


@dataclass
class Work:
    dataset: dict[str, Any]
    """The dataset's config."""
    sample: Callable[[int], Any]
    """The plain `Dataset.__getitem__`."""
    batch_size: int = 32
    records: int = RECORDS
    collate: Callable[[list[Any]], Any] = default_collate
    choose: Callable[[random.Random], list[int]] | None = None
    """Draws the record numbers of one plain batch, if they are not uniform."""
    is_random: bool = True
    """If not, both sides must give equal values."""
    first_number: int = 0
    """The number in the name of the first record."""

    def __getitem__(self, number: int) -> Any:
        return self.sample(number)

    def plain_batches(self) -> Iterator[list[int]]:
        rng = random.Random(0)
        while True:
            yield self.choose(rng) if self.choose else rng.choices(range(self.records), k=self.batch_size)


def files_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*"), key=lambda file: file.name)


def recipe(folder: Path, entries: dict[str, Any], source: dict[str, Any] | None = None, **keys: Any) -> Any:
    source = {"type": "folder", "root": str(folder), **(source or {})}
    return {"source": source, "pipeline": {"type": "recipe", "batch": entries, **keys}}


def read_rgb(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def read_upright(file: Path) -> Image.Image:
    with Image.open(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image


def read_on_white(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_jpeg_xl(file: Path) -> Image.Image:
    """Call the plugin's decoder directly, because its image class does not load in Pillow 13."""
    _, info, pixels, *_ = pillow_jxl.Decoder(num_threads=0)(file.read_bytes())
    return Image.frombytes(info.mode, (info.width, info.height), bytes(pixels))


def classification(
    inputs: Inputs,
    folder: str,
    batch_size: int = 32,
    steps: list[Any] = CROP_AND_FLIP,
    transform: Callable[[Image.Image], Image.Image] = crop_and_flip,
    read: Callable[[Path], Image.Image] = read_rgb,
) -> Work:
    files = files_of(inputs.folder(folder))
    if folder == "heic":
        pillow_heif.register_heif_opener(decode_threads=1)

    def sample(number: int) -> dict[str, Any]:
        return {"images": to_floats(transform(read(files[number]))), "labels": number % CLASSES}

    entries = {"images": {"image": "image", "steps": [*steps, NORMALIZE]}, "labels": {"integer": "cls"}}
    return Work(recipe(inputs.folder(folder), entries), sample, batch_size, len(files))


def tiny(inputs: Inputs, folder: str, side: int, batch_size: int) -> Work:
    steps = [{"random_crop": {"size": side, "padding": 4}}, "random_horizontal_flip"]
    transform = v2.Compose([v2.RandomCrop(side, padding=4), v2.RandomHorizontalFlip()])
    return classification(inputs, folder, batch_size, steps, transform)


def rand_augment(inputs: Inputs) -> Work:
    transform = v2.Compose([*crop_and_flip.transforms, v2.RandAugment()])
    return classification(inputs, "jpeg", 32, [*CROP_AND_FLIP, "rand_augment"], transform)


def deep_grey(inputs: Inputs) -> Work:
    files = files_of(inputs.folder("png-16-bit"))

    def sample(number: int) -> dict[str, Any]:
        with Image.open(files[number]) as image:
            return {"images": crop_and_flip(torch.from_numpy(np.asarray(image, np.float32))[None]) / 65535}

    entries = {"images": {"image": "image", "channels": 1, "steps": CROP_AND_FLIP}}
    return Work(recipe(inputs.folder("png-16-bit"), entries), sample)


def paired(inputs: Inputs, folder: str) -> Work:
    files, partners = files_of(inputs.folder("sources")), files_of(inputs.folder(folder))
    is_mask = folder == "masks"

    def sample(number: int) -> dict[str, Any]:
        partner = tv_tensors.Mask(Image.open(partners[number])) if is_mask else read_rgb(partners[number])
        image, partner = crop_and_flip(read_rgb(files[number]), partner)
        partner = partner.as_subclass(torch.Tensor).long() if is_mask else to_floats(partner)
        return {"images": to_floats(image), "partners": partner}

    keys = {"palette": "indices", "channels": 1} if is_mask else {"steps": [NORMALIZE]}
    entries = {
        "images": {"image": "image", "steps": [*CROP_AND_FLIP, NORMALIZE]},
        "partners": {"image": "partner", "follows": "images", **keys},
    }
    source = {"paired": {"partner": str(inputs.folder(folder))}}
    return Work(recipe(inputs.folder("sources"), entries, source), sample)


def dino(inputs: Inputs) -> Work:
    """The crops and chances of DINO's `DataAugmentationDINO`, with the blur of torchvision's reference."""
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
    crops = {  # views, size, scale, and the chances of blur and of solarisation
        "first": (1, 224, [0.4, 1], 1.0, 0.0),
        "second": (1, 224, [0.4, 1], 0.1, 0.2),
        "local": (8, 96, [0.05, 0.4], 0.5, 0.0),
    }
    entries = {}
    chains = {}
    for name, (views, size, scale, blur, solarize) in crops.items():
        steps = [
            {"random_resized_crop": {"size": size, "scale": scale, "interpolation": "bicubic"}},
            "random_horizontal_flip",
            {"color_jitter": {**jitter, "p": 0.8}},
            {"random_grayscale": {"p": 0.2}},
            {"gaussian_blur": {"kernel_size": 9, "sigma": [0.1, 2], "p": blur}},
            {"random_solarize": {"threshold": 128, "p": solarize}},
            NORMALIZE,
        ]
        entries[name] = {"image": "image", "views": views, "steps": steps}
        chain = [
            v2.RandomResizedCrop(size, scale, interpolation=BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(**jitter)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], p=blur),
            v2.RandomSolarize(128, p=solarize),
        ]
        chains[name] = (views, v2.Compose([*chain, *to_floats.transforms]))
    files = files_of(inputs.folder("jpeg"))

    def sample(number: int) -> dict[str, Any]:
        image = read_rgb(files[number])
        return {
            key: torch.stack([chain(image) for _ in range(views)]) for key, (views, chain) in chains.items()
        }

    return Work(recipe(inputs.folder("jpeg"), entries), sample, 8)


def covering(image: Image.Image, width: int, height: int) -> Image.Image:
    scale = max(width / image.width, height / image.height)
    return v2.functional.resize(image, [round(image.height * scale), round(image.width * scale)], BICUBIC)


def buckets(inputs: Inputs) -> Work:
    folder = inputs.folder("jpeg-2-megapixels")
    files = files_of(folder)
    table = AspectBuckets(resolution=1024)

    def sample(number: int) -> dict[str, Any]:
        image = read_rgb(files[number])
        width, height = table.nearest(*image.size)
        return {"images": to_floats(v2.RandomCrop((height, width))(covering(image, width, height)))}

    def choose(rng: random.Random) -> list[int]:
        return rng.choices(range(rng.randrange(len(LARGE_SIZES)), RECORDS, len(LARGE_SIZES)), k=4)

    entries = {"images": {"image": "image", "steps": [{"fill_bucket": {"crop": "random"}}, NORMALIZE]}}
    return Work(recipe(folder, entries, buckets={"resolution": 1024}), sample, 4, choose=choose)


def packs(inputs: Inputs) -> Work:
    """Patches of images at their own aspect ratios. The plain side joins 17, as many as a pack has."""
    files = files_of(inputs.folder("jpeg"))

    def sample(number: int) -> torch.Tensor:
        image = read_rgb(files[number])
        scale = (256 * 256 / (image.width * image.height)) ** 0.5
        columns, rows = (int(side * scale / 16 + 1e-9) for side in image.size)
        image = v2.functional.center_crop(covering(image, 16 * columns, 16 * rows), [16 * rows, 16 * columns])
        return to_floats(image).view(3, rows, 16, columns, 16).permute(1, 3, 2, 4, 0).reshape(-1, 768)

    def collate(samples: list[torch.Tensor]) -> dict[str, Any]:
        ends = torch.tensor([0, *map(len, samples)]).cumsum(0, dtype=torch.int32)
        return {"patches": torch.cat(samples), "cu_seqlens": ends}

    entries = {"patches": {"image": "image", "steps": ["fill_bucket", NORMALIZE, {"patchify": 16}]}}
    dataset = recipe(inputs.folder("jpeg"), entries, buckets={"max_pixels": 256 * 256, "step": 16})
    dataset["packing"] = {"tokens": 4096, "patch_size": 16, "mix_shapes": True}
    return Work(dataset, sample, 1, collate=collate, choose=lambda rng: rng.choices(range(RECORDS), k=17))


def mixture(inputs: Inputs) -> Work:
    work = classification(inputs, "jpeg")
    parts = {f"part{n}": {"weight": n, "source": work.dataset["source"]} for n in range(1, 5)}
    work.dataset["source"] = {"type": "mixture", "sources": parts}
    return work


def joined(inputs: Inputs, is_weighted: bool) -> Work:
    work = classification(inputs, "jpeg")
    file = inputs.folder("table") / "t.parquet"
    table = pq.read_table(file).to_pydict()
    image_and_label = work.sample
    work.sample = lambda number: {**image_and_label(number), "captions": table["caption"][number]}
    work.dataset["source"]["join"] = {"files": str(file), "by": "key"}
    work.dataset["pipeline"]["batch"]["captions"] = {"text": "txt"}
    if is_weighted:
        work.dataset["order"] = {"weights": "score"}
        work.choose = lambda rng: rng.choices(range(RECORDS), table["score"], k=work.batch_size)
    return work


def parquet(file: Path, entries: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the config, and the same rows in the `datasets` library."""
    import datasets

    source = {"type": "parquet", "files": str(file)}
    config = {"source": source, "pipeline": {"type": "recipe", "batch": entries}}
    return config, datasets.Dataset(pq.read_table(file), fingerprint="survey")


def text(inputs: Inputs) -> Work:
    from transformers import AutoTokenizer

    folder = inputs.folder("text")
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    entry = {"text": "text", "tokenizer": str(folder / "tokenizer"), "mask": "attention_mask"}
    config, rows = parquet(folder / "texts.parquet", {"input_ids": entry})

    def collate(samples: list[dict[str, str]]) -> dict[str, Any]:
        texts = [sample["text"] for sample in samples]
        tokens = tokenizer(texts, padding="max_length", truncation=True, return_tensors="np")
        return {key: torch.from_numpy(tokens[key]) for key in ("input_ids", "attention_mask")}

    return Work(config, rows.__getitem__, 64, SMALL_RECORDS, collate, is_random=False)


def embeddings(inputs: Inputs) -> Work:
    file = inputs.folder("embeddings") / "embeddings.parquet"
    config, rows = parquet(file, {"embedding": {"array": "embedding"}})
    return Work(config, rows.with_format("torch").__getitem__, 64, SMALL_RECORDS, is_random=False)


def tokens(inputs: Inputs) -> Work:
    file = inputs.folder("tokens") / "tokens.jsonl"
    lines = file.read_text().splitlines()

    def sample(number: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = json.loads(lines[number])
        return torch.tensor(row["class_id"]), torch.tensor(row["tokens"])

    config = {"source": {"type": "jsonl", "path": str(file)}, "pipeline": {"type": "pretokenized"}}
    return Work(config, sample, 32, SMALL_RECORDS, is_random=False, first_number=1)


def arrays(inputs: Inputs, format: str) -> Work:
    files = files_of(inputs.folder(format))

    def sample(number: int) -> dict[str, Any]:
        if format == "npy":
            return {"latent": torch.from_numpy(np.load(files[number]))}
        return (torch.load if format == "pt" else safetensors.torch.load_file)(files[number])

    entry = {"array": format} if format == "npy" else {"array": format, "key": "latent"}
    return Work(recipe(inputs.folder(format), {"latent": entry}), sample, 64, len(files), is_random=False)


def clips(inputs: Inputs, codec: str) -> Work:
    files = files_of(inputs.folder(codec))
    with av.open(files[0]) as container:
        times = sorted(packet.pts for packet in container.demux(video=0) if packet.size)

    def sample(number: int) -> dict[str, Any]:
        start = random.choice(times[: len(times) - CLIP_FRAMES + 1])
        with av.open(files[number]) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            if codec != "gif":
                container.seek(start, stream=stream)
            frames = islice((frame for frame in container.decode(stream) if frame.pts >= start), CLIP_FRAMES)
            pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
        clip = crop_and_flip(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        return {"clips": widen(clip).transpose(0, 1)}

    steps = [*CROP_AND_FLIP, NORMALIZE]
    entry = {"video": ["video", "image"], "frames": CLIP_FRAMES, "start": "random", "steps": steps}
    return Work(recipe(inputs.folder(codec), {"clips": entry}), sample, 2, len(files))


FROM_JPEGS = 2.0
FROM_OTHER_FORMATS = 1.3
NO_SLOWER = 1.0
VIDEO_ROWS = ("h264", "hevc", "vp9", "av1", "mpeg4", "gif")

ROWS: dict[str, tuple[Callable[[Inputs], Work], float]] = {
    **{
        name: (partial(classification, folder=name), FROM_JPEGS)
        for name in ("jpeg", "jpeg-progressive", "jpeg-grey")
    },
    "jpeg-12-megapixels": (partial(classification, folder="jpeg-12-megapixels", batch_size=2), FROM_JPEGS),
    "jpeg-rotated": (
        partial(classification, folder="jpeg-rotated", batch_size=2, read=read_upright),
        FROM_JPEGS,
    ),
    "batch-of-1": (partial(classification, folder="jpeg", batch_size=1), FROM_JPEGS),
    "batch-of-1024": (partial(tiny, folder="jpeg-64-pixels", side=64, batch_size=1024), FROM_JPEGS),
    "rand-augment": (rand_augment, FROM_JPEGS),
    "dino": (dino, FROM_JPEGS),
    "masks": (partial(paired, folder="masks"), FROM_JPEGS),
    "pairs": (partial(paired, folder="targets"), FROM_JPEGS),
    "buckets": (buckets, FROM_JPEGS),
    "packs": (packs, FROM_JPEGS),
    "mixture": (mixture, FROM_JPEGS),
    "join": (partial(joined, is_weighted=False), FROM_JPEGS),
    "weights": (partial(joined, is_weighted=True), FROM_JPEGS),
    **{
        name: (partial(classification, folder=name, batch_size=16), FROM_OTHER_FORMATS)
        for name in ("png", "png-palette", "webp", "webp-lossless", "bmp", "tiff")
    },
    "png-2-megapixels": (
        partial(classification, folder="png-2-megapixels", batch_size=2),
        FROM_OTHER_FORMATS,
    ),
    "png-alpha": (
        partial(classification, folder="png-alpha", batch_size=16, read=read_on_white),
        FROM_OTHER_FORMATS,
    ),
    "png-16-bit": (deep_grey, FROM_OTHER_FORMATS),
    "png-32-pixels": (partial(tiny, folder="png-32-pixels", side=32, batch_size=128), FROM_OTHER_FORMATS),
    **{
        name: (partial(classification, folder=name, batch_size=8), FROM_OTHER_FORMATS)
        for name in ("avif", "heic")
    },
    "jxl": (partial(classification, folder="jxl", batch_size=8, read=read_jpeg_xl), FROM_OTHER_FORMATS),
    **{name: (partial(clips, codec=name), FROM_OTHER_FORMATS) for name in VIDEO_ROWS},
    "text": (text, NO_SLOWER),
    "tokens": (tokens, NO_SLOWER),
    **{name: (partial(arrays, format=name), NO_SLOWER) for name in ("npy", "safetensors", "pt")},
    "parquet-arrays": (embeddings, NO_SLOWER),
}
"""Each row's work, and the ratio to the plain side that both loaders should reach."""
