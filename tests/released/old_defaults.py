"""The config lines with which a pinned case keeps the behaviour that it had by default in its release.

Each is an upgrade step of CHANGELOG.md. A key that the case sets itself is left as it is.
"""

import copy
import json
import os

RECORDING = "RECORDING_PINS"
"""Set in the environment while a release's code runs, which knows none of the newer keys."""

_PAPERS_IMAGES = {"exif_transpose": False, "background": None, "color_profile": "ignore"}

PIPELINES = {
    "recipe": {"color_profile": "ignore"},
    "bucketed_captions": {**_PAPERS_IMAGES, "trim_captions": False},
    "class_conditional": _PAPERS_IMAGES,
    "pyramid_flow": {**_PAPERS_IMAGES, "rotate_stages": False},
    "sdxl": {**_PAPERS_IMAGES, "true_original_size": False},
    "text_image": _PAPERS_IMAGES,
    "tokenizer_images": _PAPERS_IMAGES,
    "released.user_code:ByOrientation": _PAPERS_IMAGES,
    "released.user_code:EveryPictureStep": _PAPERS_IMAGES,
    "released.user_code:LateResize": _PAPERS_IMAGES,
    "released.user_code:SuperResolution": _PAPERS_IMAGES,
    "released.user_subclasses:EvenKeys": {**_PAPERS_IMAGES, "true_original_size": False},
    "released.user_subclasses:Shouting": {**_PAPERS_IMAGES, "true_original_size": False},
}
"""By the pipeline's type."""

ENTRIES = {"array": {"allow_nan": True}, "video": {"as_stored": True}}
"""By the kind of a recipe's entry."""

_ANY_SOURCE = {"max_lost_share": 1}
SOURCES = {"caption_folder": {"captions_from": "names"}, "image_folder": {"captions_from": "names"}}
"""By the source's type."""

CASES = {"validation": {"evaluation": False}}
"""By the case's name: keys of its dataset, with those of its `source` and `pipeline` nested."""

_NORMALIZE = "{normalize: {mean: 0.5, std: 0.5}}"
PRESETS = {
    "controlnet": ["pipeline.batch.conditioning_pixel_values.palette=null"],
    "editing": [
        "pipeline.batch.edited_pixel_values.steps="
        f"[{{resize: {{size: 256, interpolation: bicubic}}}}, {{random_crop: 256}}, {_NORMALIZE}]"
    ],
    "edm_latents": ["pipeline.batch.latents.allow_nan=true"],
    "kohya": [
        "source.repeats=true",
        "source.captions_from=files",
        "pipeline.batch.captions.choose=null",
        "pipeline.batch.crop_top_lefts.letterbox=false",
        f"pipeline.batch.images.steps=[fill_bucket, {_NORMALIZE}]",
    ],
    "stable_diffusion": [
        "pipeline.batch.pixel_values.steps="
        f"[{{resize: 512}}, {{random_crop: 512}}, random_horizontal_flip, {_NORMALIZE}]"
    ],
}
"""By the name of a preset that is a recipe: overrides, from each dataset down."""


def preset_overrides(preset, datasets):
    images = ["pipeline.exif_transpose=true", "pipeline.background=white", "pipeline.color_profile=ignore"]
    return [f"datasets.{name}.{line}" for name in datasets for line in images + PRESETS.get(preset, [])]


def spelled_out(name, dataset):
    """The dataset's config with the old value of each changed default."""
    if RECORDING in os.environ:
        return dataset
    dataset = copy.deepcopy(dataset)
    _add(dataset, CASES.get(name, {}))
    _add(dataset["pipeline"], PIPELINES.get(dataset["pipeline"]["type"], {}))
    for entry in dataset["pipeline"].get("batch", {}).values():
        for kind in ENTRIES.keys() & entry.keys():
            _add(entry, ENTRIES[kind])
    for source in _sources(dataset.get("source")):
        _add(source, _ANY_SOURCE | SOURCES.get(source["type"], {}))
    if dataset.get("source", {}).get("type") == "mixture":
        dataset["source"].setdefault("order_version", 1)
    return dataset


def keep_released_tail(name, loader):
    """No config cuts a kept tail as the releases did, but a cursor that has that cut goes on with it."""
    if name == "order_evaluation" and RECORDING not in os.environ:
        loader.skip(1)
        state = json.loads(json.dumps(loader.state_dict()).replace('"split"', '"keep"'))
        loader.load_state_dict({**state, "step": 0})


def _add(keys, defaults):
    for key, value in defaults.items():
        if isinstance(value, dict) and key in keys:
            _add(keys[key], value)
        else:
            keys.setdefault(key, copy.deepcopy(value))


def _sources(source):
    if source is None:
        return []
    if source["type"] == "mixture":
        return [entry["source"] for entry in source["sources"].values()]
    return [source]
