"""The `recipe` pipeline, and what its config can name. Each class is imported only when a config names it."""

_HERE = "batchserver.pipelines.recipe"

ENTRY_TYPES = {
    "image": f"{_HERE}.images:ImageEntry",
    "video": f"{_HERE}.videos:VideoEntry",
    "text": f"{_HERE}.text:TextEntry",
    "integer": f"{_HERE}.values:IntegerEntry",
    "number": f"{_HERE}.values:NumberEntry",
    "array": f"{_HERE}.arrays:ArrayEntry",
    "original_size": f"{_HERE}.reports:OriginalSize",
    "crop_offset": f"{_HERE}.reports:CropOffset",
    "target_size": f"{_HERE}.reports:TargetSize",
    "start_time": f"{_HERE}.videos:StartTime",
    "frame_rate": f"{_HERE}.videos:FrameRate",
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
    "color_jitter": f"{_HERE}.colour:ColorJitter",
    "random_grayscale": f"{_HERE}.colour:RandomGrayscale",
    "gaussian_blur": f"{_HERE}.colour:GaussianBlur",
    "random_solarize": f"{_HERE}.colour:RandomSolarize",
    "rand_augment": f"{_HERE}.augment:RandAugment",
    "trivial_augment_wide": f"{_HERE}.augment:TrivialAugmentWide",
    "random_erasing": f"{_HERE}.erasing:RandomErasing",
    "normalize": f"{_HERE}.tensors:Normalize",
    "patchify": f"{_HERE}.tensors:Patchify",
    "mix_up": f"{_HERE}.mixing:MixUp",
    "cut_mix": f"{_HERE}.mixing:CutMix",
    "random_choice": f"{_HERE}.mixing:RandomChoice",
}
"""Steps on an image and steps on the batch. A name is part of the key of the step's draws."""
