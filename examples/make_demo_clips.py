"""Write images of a disc, and videos in which it moves, for packed_clips.yaml. It needs the `video` extra."""

import argparse
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow"]
SIZES = [(48, 48), (64, 40), (40, 64)]
LENGTHS = [1, 1, 6, 12]


def draw_frames(key: int) -> list[Image.Image]:
    rng = random.Random(key)
    colour = rng.choice(COLOURS)
    size = rng.choice(SIZES)
    top = rng.randrange(size[1] - 20)
    frames = []
    for time in range(rng.choice(LENGTHS)):
        frame = Image.new("RGB", size)
        ImageDraw.Draw(frame).ellipse((2 * time, top, 2 * time + 20, top + 20), fill=colour)
        frames.append(frame)
    return frames


def write_video(path: Path, frames: list[Image.Image]) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=16)
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))


def write_demo(folder: Path) -> None:
    folder.mkdir(parents=True)
    for key in range(80):
        frames = draw_frames(key)
        if len(frames) == 1:
            frames[0].save(folder / f"{key:03}.png")
        else:
            write_video(folder / f"{key:03}.mp4", frames)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder, so that no file of yours is overwritten")
    write_demo(folder)
