"""How `inputs/` was made: `PYTHONPATH=tests python -m released.make_inputs FOLDER`.

The committed files are the truth. Other versions of Pillow or torch write other bytes, so never write over
them. For a new kind of input, add a function here and copy its files in under a new name.
"""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from support.tiny_models import write_text_encoder, write_tokenizer, write_vae
from support.videos import video_bytes

COUNT = 24
SIZES = [(56, 40), (40, 56), (48, 48), (96, 36), (37, 83)]
CLASSES = ["cat", "dog", "red bird"]
EXIF_ORIENTATION = 0x0112


def picture(width, height, seed):
    """Smooth colours with a few sharp lines: it compresses well, and no two crops or flips are equal."""
    rng = np.random.default_rng(seed)
    patches = rng.integers(0, 256, (4, 5, 3), dtype=np.uint8)
    image = Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)
    for _ in range(3):
        ends = rng.integers(0, (width, height, width, height)).tolist()
        colour = tuple(rng.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).line(ends, fill=colour, width=2)
    return image


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def small_image(number):
    """An extension and the file's bytes. Most are ordinary JPEGs."""
    image = picture(*SIZES[number % len(SIZES)], seed=number)
    if number % 8 == 1:
        return "png", encoded(image.quantize(32), "PNG")
    if number % 8 == 3:
        return "jpg", encoded(image.convert("L"), "JPEG")
    if number % 8 == 5:
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = 6
        return "jpg", encoded(image, "JPEG", exif=exif)
    return "jpg", encoded(image, "JPEG", optimize=True)


def caption(number):
    return f"a photo of a {CLASSES[number % 3]}, blue, number {number}"


def numbers(shape, seed, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        content = content.encode()
    path.write_bytes(content)


def write_lines(path, lines):
    write(path, "".join(f"{line}\n" for line in lines))


def write_class_folders(root):
    listed = []
    for number in range(COUNT):
        extension, content = small_image(number)
        name = f"{CLASSES[number % 3]}/{number:02}.{extension}"
        write(root / "classes" / name, content)
        listed.append(f"{name} {number % 3}")
    write_lines(root / "images.txt", ["# path label", *listed])
    write_lines(root / "names.txt", [f"{label}: '{name}'," for label, name in enumerate(CLASSES)])
    write_lines(root / "takedowns.txt", ["./dog/04.jpg", "cat\\06.jpg"])


def write_large_images(root):
    """Resized to 96, these are decoded at 1/2, 1/2, 1/4 and 1/8 of their size."""
    write(root / "large/a/half.jpg", encoded(picture(1001, 803, 1), "JPEG", quality=40, optimize=True))
    write(root / "large/a/grey.jpg", encoded(picture(790, 900, 2).convert("L"), "JPEG", quality=40))
    write(root / "large/b/quarter.jpg", encoded(picture(1603, 1700, 3), "JPEG", quality=30, progressive=True))
    write(root / "large/b/eighth.jpg", encoded(picture(3200, 3100, 4), "JPEG", quality=15, optimize=True))


def write_odd_images(root):
    image = picture(44, 36, 5)
    translucent = image.copy()
    translucent.putalpha(100)
    deep = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    write(root / "odd/a/alpha.png", encoded(translucent, "PNG"))
    write(root / "odd/a/16-bit.png", encoded(deep, "PNG"))
    write(root / "odd/a/cmyk.jpg", encoded(image.convert("CMYK"), "JPEG"))
    write(root / "odd/a/progressive.JPEG", encoded(image, "JPEG", progressive=True, subsampling=0))
    write(root / "odd/b/lossless.webp", encoded(image, "WEBP", lossless=True))
    write(root / "odd/b/plain.bmp", encoded(image, "BMP"))
    write(root / "odd/b/plain.tif", encoded(image, "TIFF"))
    write(root / "odd/b/deeper/png-inside.jpg", encoded(image, "PNG"))


def write_caption_folder(root):
    for number in range(COUNT):
        extension, content = small_image(number)
        stem = f"{number:03}-{CLASSES[number % 3]}_photo"
        write(root / f"captioned/{stem}.{extension}", content)
        if number % 4:
            write(root / f"captioned/{stem}.txt", caption(number))
    write_lines(root / "templates.txt", ["[filewords], by [name]", "a picture of [name], [filewords]"])


def sample_fields(number):
    extension, content = small_image(number)
    metadata = {
        "aesthetic": number % 7,
        "language": ["en", "de", "fr"][number % 3],
        "alt": f"picture {number}",
        "original_width": 200 + 30 * number,
        "original_height": 400,
    }
    encodings = {
        "autoencoderkl_image": numbers((2, 2, 3), number, np.float16),
        "clip-vit-large-patch14_text": numbers((2, 4), number, np.float32),
    }
    embeddings = {
        "image_embed": numbers((1, 2, 2, 2), number, np.float32),
        "captions_embed": numbers((3, 2), number, np.float32),
    }
    fields = {
        extension: content,
        "txt": caption(number).encode(),
        "cls": b"%d" % (number % 5),
        "json": json.dumps(metadata).encode(),
        "pickle": pickle.dumps(encodings, protocol=4),
        "pyd": pickle.dumps(embeddings, protocol=4),
        "token.npy": numbers(6, number, "<f2").tobytes(),
    }
    if number % 2:
        fields["recap_txt"] = b"The image shows a thing, number %d" % number
        fields["aes_score"] = b"%d.5" % number
    return fields


def tar(samples, tar_format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as archive:
        for number, fields in samples.items():
            for field, content in fields.items():
                member = tarfile.TarInfo(f"{number:04}.{field}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def samples_from(start, stop):
    return {number: sample_fields(number) for number in range(start, stop)}


def write_shards(root):
    write(root / "shards/0.tar", tar(samples_from(0, 10)))
    write(root / "shards/1.tar", tar(samples_from(10, COUNT), tarfile.GNU_FORMAT))
    write(root / "shards/wdinfo.pkl", pickle.dumps({"tar_files": ["1.tar", "0.tar"]}, protocol=4))
    write(root / "compressed/0.tar.gz", gzip.compress(tar(samples_from(30, 36)), mtime=0))
    write(root / "compressed/1.tar.bz2", bz2.compress(tar(samples_from(36, 40))))
    write(root / "compressed/2.tar.xz", lzma.compress(tar(samples_from(40, 46))))

    damaged = samples_from(50, 63)
    damaged[50]["jpg"] = damaged[50]["jpg"][:-200]
    damaged[52]["jpg"] = b"not an image"
    del damaged[54]["txt"]
    write(root / "damaged.tar.gz", gzip.compress(tar(damaged), mtime=0))


def write_latents(root):
    for number in range(8):
        file = io.BytesIO()
        latent = torch.from_numpy(numbers((4, 2, 2), number, np.float16))
        torch.save({"x": latent, "y": number % 3}, file)
        write(root / f"latents/{number}.pt", file.getvalue())
    write_lines(root / "latents.txt", [f"{number}.pt" for number in range(8)])


def write_token_lines(root):
    lines = [json.dumps({"class_id": n % 5, "tokens": [n, n * n, 1000 - n]}) for n in range(COUNT + 5)]
    write_lines(root / "tokens-a.jsonl", [*lines[:9], "not JSON", *lines[9:15]])
    write_lines(root / "tokens-b.jsonl", lines[15:])


def write_models(root):
    write_tokenizer(root / "model/tokenizer")
    write_text_encoder(root / "model/text_encoder", dim=8)
    write_vae(root / "model/vae")


def write_pairs_and_tables(root):
    rows = ["file_name,text,kind,score"]
    for number in range(COUNT):
        image = picture(*SIZES[number % len(SIZES)], seed=100 + number)
        mask = image.convert("L").point(lambda level: level // 64)
        write(root / f"pairs/images/{number:02}.jpg", encoded(image, "JPEG", optimize=True))
        write(root / f"pairs/images/{number:02}.txt", caption(number))
        write(root / f"pairs/masks/{number:02}.png", encoded(mask, "PNG"))
        rows.append(f'images/{number:02}.jpg,"{caption(number)}",{number % 3},{number / 4}')
    write_lines(root / "pairs/metadata.csv", rows)
    with zipfile.ZipFile(root / "classes.zip", "w") as archive:
        for file in sorted((root / "classes").glob("*/*")):
            archive.writestr(file.relative_to(root / "classes").as_posix(), file.read_bytes())


def write_videos(root):
    """Lossless, so that every build of FFmpeg decodes the same planes."""
    for number in range(8):
        content = video_bytes(
            10 + 3 * number, 32, 24, codec="ffv1", container="matroska", first_number=number
        )
        write(root / f"videos/{number}.mkv", content)
        write(root / f"videos/{number}.txt", caption(number))


def write_misread_data(root):
    """Layouts that release 0.2.0 served with wrong records or labels."""
    for number in range(COUNT):
        content = encoded(picture(20, 20, 200 + number), "JPEG", quality=30, optimize=True)
        write(root / f"misread/hidden/{['.thumbs', 'cat', 'dog'][number % 3]}/{number}.jpg", content)
        write(root / f"misread/numbered/{number % 12}/{number}.jpg", content)
    rows = [f"images/{number:02}.jpg,{caption(number).replace(',', '')}" for number in range(COUNT + 6)]
    write_lines(root / "misread/missing.csv", ["file_name,text", *rows])


def main(root):
    root.mkdir()
    write_class_folders(root)
    write_large_images(root)
    write_odd_images(root)
    write_caption_folder(root)
    write_shards(root)
    write_latents(root)
    write_token_lines(root)
    write_models(root)
    write_pairs_and_tables(root)
    write_videos(root)
    write_misread_data(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
