"""Finds the box of its file from which each random resized crop was taken.

Boxes are compared by the mean brightness of a grid of cells, which a table of running sums gives at once.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.compare.job import CROP_SIDE, Job
from benchmarks.compare.pixels import TOLERANCE, Crop

COARSE_CELLS = 4
FINE_CELLS = 16
REFINED_BOXES = 3

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Match(NamedTuple):
    error: float
    flipped: bool
    area: float
    """As a share of the file's."""


def check_resized_crops(job: Job, crops: Sequence[Crop]) -> float:
    matches = [_best_match(job, crop) for crop in crops]
    if (error := statistics.median(match.error for match in matches)) > TOLERANCE:
        raise ValueError(f"the images are {error:.1f} levels away from any crop of their files")
    # The wide margins keep chance from failing an honest loader.
    flips = statistics.mean(match.flipped for match in matches)
    if job.options.get("flip", True) and not 0.05 < flips < 0.95:
        raise ValueError(f"{flips:.0%} of the images are flipped")
    areas = [match.area for match in matches]
    if not 0.2 < statistics.mean(areas) < 0.7 or statistics.stdev(areas) < 0.08:
        raise ValueError(f"the crops cover {min(areas):.0%} to {max(areas):.0%}, unlike torchvision's")
    return error


def _best_match(job: Job, crop: Crop) -> Match:
    with Image.open(job.original(crop.label)) as file:
        image = file.convert("RGB")
    sums = _running_sums(np.asarray(image))
    matches = []
    for flipped, pixels in ((False, crop.pixels), (True, crop.pixels[:, ::-1])):
        left, top, right, bottom = box = _find_box(sums, _running_sums(pixels))
        expected = image.crop(box).resize((CROP_SIDE, CROP_SIDE), Image.BILINEAR)
        error = float(np.abs(np.asarray(expected) - pixels).mean())
        matches.append(Match(error, flipped, (right - left) * (bottom - top) / (image.width * image.height)))
    return min(matches)


def _running_sums(pixels: np.ndarray) -> np.ndarray:
    return np.pad(pixels[..., 1], (1, 0)).cumsum(0, dtype=np.float64).cumsum(1)


def _cell_means(sums: np.ndarray, boxes: np.ndarray, cells: int) -> np.ndarray:
    columns = np.linspace(boxes[:, 0], boxes[:, 2], cells + 1, axis=1).round().astype(int)[:, None, :]
    rows = np.linspace(boxes[:, 1], boxes[:, 3], cells + 1, axis=1).round().astype(int)[:, :, None]
    totals = np.diff(np.diff(sums[rows, columns], axis=1), axis=2)
    return totals / np.maximum(1, np.diff(rows, axis=1) * np.diff(columns, axis=2))


def _find_box(sums: np.ndarray, crop_sums: np.ndarray) -> Box:
    height, width = np.subtract(sums.shape, 1)
    whole_crop = np.array([[0, 0, CROP_SIDE, CROP_SIDE]])
    wanted = {cells: _cell_means(crop_sums, whole_crop, cells) for cells in (COARSE_CELLS, FINE_CELLS)}

    def best(boxes: np.ndarray, cells: int, count: int) -> np.ndarray:
        errors = np.abs(_cell_means(sums, boxes, cells) - wanted[cells]).sum(axis=(1, 2))
        return boxes[errors.argsort(kind="stable")[:count]]

    # The first move is none, so that a tie ends the search.
    moves = np.array(list(itertools.product((0, -1, 1), repeat=4)))

    def refined(box: np.ndarray) -> np.ndarray:
        for distance in (8, 3, 1):
            while True:
                neighbours = np.clip(box + distance * moves, 0, [width, height, width, height])
                if ((moved := best(neighbours, FINE_CELLS, 1)[0]) == box).all():
                    break
                box = moved
        return box

    likely = best(_grid_of_boxes(width, height), COARSE_CELLS, 100)
    finalists = np.array([refined(box) for box in best(likely, FINE_CELLS, REFINED_BOXES)])
    return tuple(best(finalists, FINE_CELLS, 1)[0].tolist())


def _grid_of_boxes(width: int, height: int) -> np.ndarray:
    """Boxes of torchvision's areas and ratios, at about a tenth of their side from each other."""
    boxes = []
    for area, ratio in itertools.product(np.geomspace(0.08, 1, 12), (0.8, 1, 1.25)):
        across = min(width, (area * width * height * ratio) ** 0.5)
        down = min(height, (area * width * height / ratio) ** 0.5)
        lefts, tops = np.meshgrid(
            np.linspace(0, width - across, 2 + int(10 * (width / across - 1))),
            np.linspace(0, height - down, 2 + int(10 * (height / down - 1))),
        )
        boxes.append(np.stack([lefts, tops, lefts + across, tops + down], axis=-1).reshape(-1, 4))
    return np.concatenate(boxes).round().astype(int)
