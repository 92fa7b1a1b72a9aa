"""The `recipe` pipeline, and what its config can name. Each class is imported only when a config names it."""

_HERE = "batchserver.pipelines.recipe"

ENTRY_TYPES = {
    "image": f"{_HERE}.images:ImageEntry",
    "original_size": f"{_HERE}.reports:OriginalSize",
    "crop_offset": f"{_HERE}.reports:CropOffset",
    "target_size": f"{_HERE}.reports:TargetSize",
}
"""By the key that names the entry's field."""

STEP_TYPES = {
    "resize": f"{_HERE}.geometry:Resize",
    "center_crop": f"{_HERE}.geometry:CenterCrop",
    "random_crop": f"{_HERE}.geometry:RandomCrop",
    "random_resized_crop": f"{_HERE}.geometry:RandomResizedCrop",
    "random_horizontal_flip": f"{_HERE}.geometry:RandomHorizontalFlip",
    "random_vertical_flip": f"{_HERE}.geometry:RandomVerticalFlip",
    "pad": f"{_HERE}.geometry:Pad",
    "adm_crop": f"{_HERE}.geometry:AdmCrop",
    "fill_bucket": f"{_HERE}.geometry:FillBucket",
    "normalize": f"{_HERE}.tensors:Normalize",
    "patchify": f"{_HERE}.tensors:Patchify",
}
"""Steps on an image and steps on the batch. A name is part of the key of the step's draws."""
