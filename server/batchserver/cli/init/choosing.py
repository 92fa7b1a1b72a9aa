"""Choosing a preset by the fields that the data has, and fitting it to them."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

from batchserver.cli.init.captions import holds_boxes, json_captions
from batchserver.cli.init.finding import Finding
from batchserver.cli.init.sampling import count_lacking, first_records, first_videos
from batchserver.cli.init.videos import video_recipe
from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.images.headers import read_header
from batchserver.pipelines.fields import read_integer
from batchserver.sources.columns import Kind, listed_columns
from batchserver.sources.folders.pairs import CONDITION, MASK

_RESULT = re.compile("edit|target|output|after", re.IGNORECASE)
_IMAGE = re.compile("image|img|jpe?g|png|webp", re.IGNORECASE)
_CAPTION = re.compile("^txt$|caption|text|prompt|instruction|description", re.IGNORECASE)
_LABEL = re.compile(r"(fine_)?labels?|class(_id)?", re.IGNORECASE)
_DEFAULTED = re.compile(r"\$\{(\w+):-(.*)\}")
_FIELD_KEYS = ("image", "text", "integer", "array")
_DECODING_KEYS = ("exif_transpose", "background", "color_profile")
"""A preset sets these only to reproduce a published result. A user's own photos need the defaults."""
_MODES_OF_MASKS = {"1", "L", "LA", "P", "PA", "I", "I;16", "I;16L", "I;16B"}


class Choice(NamedTuple):
    preset: str
    fields: dict[str, str]
    """The source's key of that name."""
    pipeline: dict[str, Any]
    assumptions: list[str]
    batch_size: int = 32
    """For the trainer's lines."""


def choose(finding: Finding) -> Choice:
    choice = _choose(finding)
    _allow_for_gaps(choice, finding)
    return choice


def _allow_for_gaps(choice: Choice, finding: Finding) -> None:
    """Captions and paired files are often there for only some samples, which a server would count as loss."""
    entries = list(choice.pipeline.get("batch", {}).values())
    main = entries[0].get("image") or entries[0].get("video") if entries else None
    if main is None:
        return
    # Tar shards call an image by its extension.
    mains = [main] if isinstance(main, str) else main
    needs = Needs(fields=((*mains, *(IMAGE_FIELDS if "image" in mains else ())),))
    source = finding.source | {"fields": choice.fields}
    lost_share = 0.0
    for entry in entries[1:]:
        if field := entry.get("text"):
            lacking, total = count_lacking(source, needs, field)
            if lacking:
                entry["default"] = ""
                choice.assumptions.append(
                    f"{lacking:,} of {total:,} samples have no caption, so their `default` is empty."
                )
        elif "follows" in entry and "paired" in source:
            field = entry.get("image") or entry["video"]
            lacking, total = count_lacking(source, needs, field)
            if lacking:
                lost_share += lacking / total
                choice.assumptions.append(
                    f"{lacking:,} of {total:,} samples have no {field}, and `max_lost_share` leaves them out."
                )
    if lost_share:
        finding.source["max_lost_share"] = math.ceil(lost_share * 1000) / 1000


def _choose(finding: Finding) -> Choice:
    roles = _roles(finding)
    if roles.get("txt") == "txt" and holds_boxes(finding):
        del roles["txt"]
        finding.assumptions.append("The .txt files hold boxes rather than captions, so batches lack them.")
    captions = json_captions(finding, roles.get("txt"))
    if captions is None:
        return _for_roles(roles, finding)
    choice = _for_roles(roles | {"txt": captions["text"]}, finding)
    # The entry names the stored field itself, so `txt` needs no other name.
    choice.fields.pop("txt", None)
    for entry in choice.pipeline.get("batch", {}).values():
        if entry.get("text") == "txt":
            entry.update(captions)
            choice.assumptions.append(f"Captions are the `{captions['key']}` in each sample's JSON.")
    return choice


def _for_roles(roles: dict[str, str], finding: Finding) -> Choice:
    if "video" in roles:
        source = finding.source | {"fields": _renamed(["video"], roles, finding)}
        return _for_videos(roles, finding, first_videos(source))
    # Reading a record of a shard may mean unpacking all of it.
    if "image" in roles and "conditioning_image" not in roles and finding.source["type"] != "webdataset":
        headers = first_videos(finding.source | {"fields": _renamed(["image"], roles, finding)}, "image")
        # Most of the images are animations, such as GIFs.
        if 2 * sum(isinstance(header, dict) for header in headers) > len(headers):
            return _for_videos(roles, finding, headers)
    if "txt" not in roles and _has_masks(roles, finding):
        return _for_masks(roles, finding)
    preset = finding.preset or _preset_for(roles, finding)
    assumptions: list[str] = []
    if preset is None:
        # Nothing says what an array means, so it is served as it is stored.
        pipeline = {"type": "recipe", "batch": {"arrays": {"array": roles["array"]}}}
        return _with_text_and_labels(pipeline, roles, finding)
    pipeline = _with_defaults(_pipeline_of(preset), finding.variables)
    if pipeline["type"] != "recipe":
        return Choice(preset, {}, pipeline, assumptions)

    batch = {}
    used = []
    for name, entry in pipeline["batch"].items():
        key = next((key for key in _FIELD_KEYS if key in entry), None)
        if key is not None:
            choices = entry[key] if isinstance(entry[key], list) else [entry[key]]
            field = next((field for field in choices if field in roles), None)
            if field is None:
                assumptions.append(f"The data has nothing for the preset's `{name}`, so batches lack it.")
                continue
            if key == "integer" and not _has_numbers(roles, finding):
                assumptions.append(
                    f"`{roles[field]}` holds no whole numbers, so batches lack labels. "
                    f"The entry `labels: {{text: {roles[field]}}}` would give it as text."
                )
                continue
            entry[key] = field
            if not CONDITION.search(roles[field]):
                entry.pop("palette", None)  # The second image of the pair is a photograph too.
            used.append(field)
        if entry.pop("tokenizer", None):
            name = "captions"
            assumptions.append("Captions come as text. For tokens, add `tokenizer: {path: ...}` to them.")
        batch[name] = entry
    if "txt" in used and "cls" not in used and (labels := _further_labels(roles, finding)):
        batch["labels"] = labels
        used.append("cls")
    pipeline["batch"] = batch
    if len(batch) == 1:
        pipeline.pop("as_tuple", None)
    return Choice(preset, _renamed(used, roles, finding), pipeline, assumptions)


def _has_masks(roles: dict[str, str], finding: Finding) -> bool:
    """Whether the second image has a label in each pixel, as its name and its first files suggest."""
    field = roles.get("conditioning_image", "")
    if not MASK.search(field):
        return False
    try:
        records = first_records(finding.source, field)
        modes = {read_header(io.BytesIO(record.fields[field])).mode for record in records}
    except (BadRecord, ConfigError):
        return False
    return bool(modes) and modes <= _MODES_OF_MASKS


def _for_masks(roles: dict[str, str], finding: Finding) -> Choice:
    """Read as a picture, a mask would get colours, and labels that it does not have along its edges."""
    pipeline = _with_defaults(_pipeline_of("controlnet"), {})
    field = roles["conditioning_image"]
    masks = {"image": field, "follows": "pixel_values", "palette": "indices", "channels": 1}
    pipeline["batch"] = {"pixel_values": pipeline["batch"]["pixel_values"], "masks": masks}
    assumption = f"Each pixel in {field} is taken for a label, and is served as it is stored, as int64."
    return Choice("", _renamed(["image"], roles, finding), pipeline, [assumption])


def _for_videos(roles: dict[str, str], finding: Finding, headers: list[Any]) -> Choice:
    has_images = "image" in roles
    used: list[str] = [field for field in ("video", "image") if field in roles]
    pipeline, assumptions = video_recipe(headers, has_images)
    batch = pipeline["batch"]
    if "control_video" in roles:
        batch["control_pixel_values"] = {"video": "control_video", "follows": "pixel_values"}
        used.append("control_video")
    if "txt" in roles:
        batch["captions"] = {"text": "txt"}
        used.append("txt")
    else:
        assumptions.append("It found no captions, such as a.txt beside a.mp4, so batches have none.")
    if labels := _further_labels(roles, finding):
        batch["labels"] = labels
        used.append("cls")
    return Choice("", _renamed(used, roles, finding), pipeline, assumptions, batch_size=2)


def _further_labels(roles: dict[str, str], finding: Finding) -> dict[str, Any] | None:
    """An entry for labels that the model may not need, and that must therefore cost no record."""
    if "cls" not in roles or not _has_numbers(roles, finding):
        return None
    return {"integer": "cls", "default": -1}


def _has_numbers(roles: dict[str, str], finding: Finding) -> bool:
    """Whether the first labels are whole numbers."""
    # The other sources number their classes, or have a field that is a number by convention.
    if roles["cls"] == "cls" and finding.source["type"] not in ("table", "parquet", "arrow"):
        return True
    try:
        for record in first_records(finding.source | {"fields": _renamed(["cls"], roles, finding)}, "cls"):
            read_integer(record, "cls")
    except (BadRecord, ConfigError):
        return False
    return True


def _with_text_and_labels(pipeline: dict[str, Any], roles: dict[str, str], finding: Finding) -> Choice:
    entries = {"txt": ("captions", "text"), "cls": ("labels", "integer")}
    used = [field for field in entries if field in roles]
    for field in used:
        name, key = entries[field]
        pipeline["batch"][name] = {key: field}
    return Choice("", _renamed(used, roles, finding), pipeline, [])


def _renamed(used: Iterable[str], roles: dict[str, str], finding: Finding) -> dict[str, str]:
    return {field: roles[field] for field in used if roles[field] != finding.usual.get(field, field)}


def _roles(finding: Finding) -> dict[str, str]:
    """The stored field or column for each of the names that presets read."""

    def named(kind: Kind, pattern: re.Pattern[str] | None = None) -> list[str]:
        names = [name for name, its_kind in finding.kinds.items() if its_kind is kind]
        return [name for name in names if pattern is None or pattern.search(name)]

    usual = finding.usual
    images = named(Kind.IMAGE) or named(Kind.BYTES, _IMAGE)
    images.sort(key=lambda name: CONDITION.search(name) is not None)
    videos = named(Kind.VIDEO)
    labels = [name for name in named(Kind.SMALL) if _LABEL.fullmatch(name)]
    candidates: dict[str, Sequence[str | None]] = {
        "image": [*filter(_RESULT.search, images if len(images) > 1 else ()), usual.get("image"), *images],
        "video": [*filter(_RESULT.search, videos if len(videos) > 1 else ()), usual.get("video"), *videos],
        "txt": [usual.get("txt"), *named(Kind.SMALL, _CAPTION)],
        "cls": [usual.get("cls"), *labels],
        "npy": [name for name in finding.kinds if name == "npy"],
        "array": named(Kind.ARRAY),
    }
    roles = {role: name for role, names in candidates.items() if (name := next(filter(None, names), None))}
    if others := [name for name in images if name != roles["image"]]:
        roles["conditioning_image"] = others[0]
    if others := [name for name in videos if name != roles["video"]]:
        roles["control_video"] = others[0]
    return roles


def _preset_for(roles: dict[str, str], finding: Finding) -> str | None:
    """None for arrays."""
    if "conditioning_image" in roles:
        return "editing" if "edit" in roles["image"].lower() else "controlnet"
    if "image" in roles:
        return "stable_diffusion" if "txt" in roles else "dit"
    if "array" in roles:
        return None
    fields = listed_columns(list(finding.kinds))
    raise ConfigError(
        f"found {finding.what}, but no images, videos or arrays among the fields {fields}; "
        "write a config by hand, with a pipeline of your own"
    )


def _pipeline_of(preset: str) -> dict[str, Any]:
    text = (resources.files("batchserver.config") / "presets" / f"{preset}.yaml").read_text()
    pipeline = parse_yaml(text, preset)["datasets"]["train"]["pipeline"]
    return {key: value for key, value in pipeline.items() if key not in _DECODING_KEYS}


def _with_defaults(value: Any, variables: dict[str, int]) -> Any:
    """A preset's value with plain numbers in place of its environment variables."""
    if isinstance(value, dict):
        filled = {key: _with_defaults(item, variables) for key, item in value.items()}
        return {key: item for key, item in filled.items() if item is not None}
    if isinstance(value, list):
        return [_with_defaults(item, variables) for item in value]
    if isinstance(value, str) and (variable := _DEFAULTED.fullmatch(value)):
        return variables.get(variable[1]) or parse_yaml(variable[2], "preset")
    return value
