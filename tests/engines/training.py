"""A user's project in the sandbox, and what the checks read from the output of trainer.py."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from engines.sandbox import Sandbox, wait_until
from support.images import write_image_folder

CONFIG = """
datasets:
  train:
    source: {{type: image_folder, root: {data}}}
    pipeline:
      type: recipe
      batch:
        images:
          image: image
          steps: [{{random_resized_crop: 32}}, random_horizontal_flip, "my_steps:invert"]
"""
# trainer.py prefetches 4 batches, so this many more cannot have been sent before.
STEPS_THAT_NEED_A_SERVER = 20


def write_project(sandbox: Sandbox, folder: str, data: str) -> None:
    """A config, a module that it names and the trainer in `folder`, and 24 images in `data`."""
    write_image_folder(sandbox.path(data), 2, 12)
    project = sandbox.path(folder)
    project.mkdir(parents=True, exist_ok=True)
    (project / "train.yaml").write_text(CONFIG.format(data=data))
    (project / "my_steps.py").write_text("def invert(pixels):\n    return 255 - pixels\n")
    shutil.copy(Path(__file__).with_name("trainer.py"), project)


def add_four_images(sandbox: Sandbox, data: str) -> None:
    """They make a whole batch, whereas a partial one would be dropped."""
    folder = sandbox.path(data) / "class_000"
    for number in range(4):
        shutil.copy(folder / f"{number:04}.jpg", folder / f"new-{number}.jpg")


def digests(log: str) -> list[tuple[str, str]]:
    return re.findall(r"^step (\d+) (\w{16})$", log, re.MULTILINE)


def wait_for_more_steps(read_log: Callable[[], str], what: str) -> None:
    def steps() -> int:
        log = read_log()
        assert "Traceback" not in log, log[-4000:]
        return len(digests(log))

    goal = steps() + STEPS_THAT_NEED_A_SERVER
    wait_until(lambda: steps() >= goal, f"batches {what}")
