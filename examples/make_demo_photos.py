"""Write a small folder of generated JPEGs in two classes, for the tutorial.

Usage: python examples/make_demo_photos.py photos
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

PHOTOS_PER_CLASS = 100
COLOURS = {"limes": (90, 190, 40), "oranges": (250, 140, 20)}


def write_demo(folder: Path) -> None:
    draws = random.Random(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(PHOTOS_PER_CLASS):
            size = (draws.randint(280, 400), draws.randint(240, 320))
            image = Image.new("RGB", size, tuple(draws.randint(100, 160) for _ in range(3)))
            for _ in range(5):
                left, top = (draws.randint(0, side - 80) for side in size)
                ImageDraw.Draw(image).ellipse((left, top, left + 80, top + 80), fill=colour, outline="black")
            image.save(folder / name / f"{name}-{number:03}.jpg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    write_demo(parser.parse_args().folder)
