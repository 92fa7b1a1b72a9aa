"""What the `jpeg` step costs a pretrained classifier: `python -m benchmarks.jpeg_accuracy --images DIR`.

`DIR` has a folder for each ImageNet class, named by its WordNet id. The images are resized as they would be
stored, compressed, and then given the model's own evaluation transform. The model is not trained again, so
this does not measure the effect of training on compressed images.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, resolve_model_data_config

from batchserver import LocalLoader


def probabilities(model: Any, images: Path, first_steps: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the model's probabilities for each image, and the images' ImageNet labels."""
    settings = resolve_model_data_config(model)
    side = settings["input_size"][-1]
    steps = [
        *first_steps,
        {"resize": {"size": int(side / settings["crop_pct"]), "interpolation": settings["interpolation"]}},
        {"center_crop": side},
        {"normalize": {"mean": list(settings["mean"]), "std": list(settings["std"])}},
    ]
    entries = {"image": {"image": "image", "steps": steps}, "label": {"integer": "cls"}}
    dataset = {
        "source": {"type": "image_folder", "root": str(images)},
        "pipeline": {"type": "recipe", "batch": entries},
    }
    synsets = ImageNetInfo().label_names()
    labels = torch.tensor([synsets.index(path.name) for path in sorted(images.iterdir()) if path.is_dir()])
    with tempfile.TemporaryDirectory() as index_dir, torch.inference_mode():
        config = {"server": {"index_dir": index_dir}, "datasets": {"validation": dataset}}
        with LocalLoader(config, "validation", batch_size=10) as loader:
            results = [(model(batch["image"]).softmax(1), labels[batch["label"]]) for batch in loader]
    outputs, targets = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model (%(default)s)")
    parser.add_argument("--size", type=int, default=320, help="the stored shorter side (%(default)s)")
    parser.add_argument("--qualities", type=int, nargs="+", default=[90, 75])
    arguments = parser.parse_args()
    model = timm.create_model(arguments.model, pretrained=True).eval().to(memory_format=torch.channels_last)
    resize = {"resize": arguments.size}
    plain, labels = probabilities(model, arguments.images, [resize])
    was_right = plain.argmax(1) == labels
    print(f"Without the step: top-1 {was_right.float().mean():.1%} of {len(labels)} images", flush=True)
    for quality in arguments.qualities:
        outputs, _ = probabilities(model, arguments.images, [resize, {"jpeg": {"quality": quality}}])
        is_right = outputs.argmax(1) == labels
        changes = 100 * (is_right.float() - was_right.float())
        print(
            f"Quality {quality}: top-1 {is_right.float().mean():.1%}, "
            f"{changes.mean():+.1f} points (standard error {changes.std() / len(labels) ** 0.5:.1f}); "
            f"{(changes < 0).sum()} images lost, {(changes > 0).sum()} gained; "
            f"the same class for {(outputs.argmax(1) == plain.argmax(1)).float().mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
