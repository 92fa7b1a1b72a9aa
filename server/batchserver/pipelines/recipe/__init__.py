"""The `recipe` pipeline, and the tables of the entries and steps that its config can name.

- `pipeline.py` has `Recipe`, which runs a config's entries. Start reading there.
- `entry.py` defines an entry, which produces one key of the batch. `entries/` has the built-in ones.
- `step.py` defines a step. `steps/` has the steps on one image, which work on a `Canvas`, and `mixing.py` has
  the steps on a whole batch.

Each class in the tables is imported only when a config names it.
"""

_HERE = "batchserver.pipelines.recipe"

ENTRY_TYPES = {
    "image": f"{_HERE}.entries.images:ImageEntry",
    "video": f"{_HERE}.entries.videos:VideoEntry",
    "text": f"{_HERE}.entries.text:TextEntry",
    "integer": f"{_HERE}.entries.values:IntegerEntry",
    "number": f"{_HERE}.entries.values:NumberEntry",
    "array": f"{_HERE}.entries.arrays:ArrayEntry",
    "original_size": f"{_HERE}.entries.derived:OriginalSize",
    "crop_offset": f"{_HERE}.entries.derived:CropOffset",
    "target_size": f"{_HERE}.entries.derived:TargetSize",
    "start_time": f"{_HERE}.entries.videos:StartTime",
    "frame_rate": f"{_HERE}.entries.videos:FrameRate",
}
"""An entry's class is chosen by the key that names its field, such as `text` in `{text: txt}`."""

STEP_TYPES = {
    "resize": f"{_HERE}.steps.geometry:Resize",
    "center_crop": f"{_HERE}.steps.geometry:CenterCrop",
    "random_crop": f"{_HERE}.steps.geometry:RandomCrop",
    "random_resized_crop": f"{_HERE}.steps.geometry:RandomResizedCrop",
    "random_horizontal_flip": f"{_HERE}.steps.geometry:RandomHorizontalFlip",
    "random_vertical_flip": f"{_HERE}.steps.geometry:RandomVerticalFlip",
    "pad": f"{_HERE}.steps.geometry:Pad",
    "adm_crop": f"{_HERE}.steps.geometry:AdmCrop",
    "fill_bucket": f"{_HERE}.steps.geometry:FillBucket",
    "random_rotation": f"{_HERE}.steps.affine:RandomRotation",
    "random_affine": f"{_HERE}.steps.affine:RandomAffine",
    "color_jitter": f"{_HERE}.steps.colour:ColorJitter",
    "random_grayscale": f"{_HERE}.steps.colour:RandomGrayscale",
    "gaussian_blur": f"{_HERE}.steps.colour:GaussianBlur",
    "random_solarize": f"{_HERE}.steps.colour:RandomSolarize",
    "jpeg": f"{_HERE}.steps.compression:Jpeg",
    "rand_augment": f"{_HERE}.steps.augment:RandAugment",
    "trivial_augment_wide": f"{_HERE}.steps.augment:TrivialAugmentWide",
    "auto_augment": f"{_HERE}.steps.augment:AutoAugment",
    "timm_augment": f"{_HERE}.steps.timm_augment:TimmAugment",
    "random_erasing": f"{_HERE}.steps.erasing:RandomErasing",
    "normalize": f"{_HERE}.steps.tensors:Normalize",
    "patchify": f"{_HERE}.steps.tensors:Patchify",
    "mix_up": f"{_HERE}.mixing:MixUp",
    "cut_mix": f"{_HERE}.mixing:CutMix",
    "random_choice": f"{_HERE}.mixing:RandomChoice",
}
"""A step's name is part of the key of its random draws, so it can never be changed."""

# The steps that run a callable class which a config names by its import path, before and after `normalize`.
IMAGE_TRANSFORM = f"{_HERE}.steps.transforms:ImageTransform"
TENSOR_TRANSFORM = f"{_HERE}.steps.transforms:TensorTransform"
