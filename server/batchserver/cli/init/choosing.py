"""Chooses a pipeline for the fields that the data has.

Presets read fields by standard names, such as `image`, `txt` and `cls`, which this module calls *roles*. It
assigns a stored field to each role, picks the preset for those roles, and removes the entries that the data
cannot fill. Where a stored name differs from its role, it adds that name to the source's `fields` key.
"""

import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from batchserver.cli.init.arrays import array_entries
from batchserver.cli.init.captions import holds_boxes, json_captions
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.presets import preset_dataset, variables_in
from batchserver.cli.init.sampling import (
    count_lacking,
    first_records,
    first_values,
    first_videos,
    pipeline_needs,
)
from batchserver.cli.init.videos import time_columns, video_recipe
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.images.headers import read_header
from batchserver.pipelines.fields import read_integer
from batchserver.sources.columns import Kind, listed_columns
from batchserver.sources.folders.pairs import CONDITION, MASK

_RESULT = re.compile("edit|target|output|after", re.IGNORECASE)
_IMAGE = re.compile("image|img|jpe?g|png|webp", re.IGNORECASE)
CAPTION = re.compile("^txt$|caption|text|prompt|instruction|description", re.IGNORECASE)
LABEL = re.compile(r"(fine_)?labels?|class(_id)?", re.IGNORECASE)
# The keys with which a recipe's entry names the field that it reads.
_FIELD_KEYS = ("video", "image", "text", "integer", "array")
_TOKENIZER_KEYS = ("tokenizer", "pad_value", "mask")
# If a range is shorter than this when its times are read as milliseconds, they are probably seconds.
_SHORTEST_LIKELY_MICROSECONDS = 250_000
_MODES_OF_MASKS = {"1", "L", "LA", "P", "PA", "I", "I;16", "I;16L", "I;16B"}


def choose_pipeline(draft: Draft, preset: str | None = None) -> None:
    """Set the draft's pipeline, and add the keys that it needs to the draft's source.

    `preset` is the user's own choice. Without it, the preset is chosen by the data's fields.
    """
    _Chooser(draft).choose(preset)
    _allow_missing_fields(draft)


class _Chooser:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._roles = _assign_roles(draft)
        self._note = draft.notes.append

    def choose(self, preset: str | None) -> None:
        draft = self._draft
        if self._roles.get("txt") == "txt" and holds_boxes(draft):
            del self._roles["txt"]
            self._note("The .txt files hold boxes rather than captions, so batches do not have them.")
        captions = json_captions(draft, self._roles.get("txt"))
        if captions:
            self._roles["txt"] = captions["text"]
        if "video" in self._roles:
            self._take_time_range()
        draft.pipeline = self._fitted_preset(preset, is_requested=True) if preset else self._pipeline()

        used: list[str] = []
        for entry in draft.pipeline.get("batch", {}).values():
            if captions and entry.get("text") == "txt":
                # The entry now names the stored field itself, so that field needs no renaming.
                entry.update(captions)
                self._note(f"Captions are the `{captions['key']}` in each sample's JSON.")
            used += [field for field in _fields_of(entry) if field in self._roles]
        if fields := self._renames(used):
            draft.source["fields"] = fields
            self._draft.notes += [
                f"The pipeline's `{role}` is taken from {name}." for role, name in fields.items()
            ]

    def _take_time_range(self) -> None:
        """Write `time_range` for columns that are named like times, unless their values fit no video."""
        times = time_columns(self._draft.columns)
        if not times:
            return
        source = self._source_with("video") | {"time_range": times}
        fits = [isinstance(each, dict) for each in first_videos(source)]
        if not all(fits) and all(
            isinstance(each, dict) and each["microseconds"] >= _SHORTEST_LIKELY_MICROSECONDS
            for each in first_videos(source | {"time_unit": "ms"})
        ):
            self._draft.source |= {"time_range": times, "time_unit": "ms"}
            self._note(f"A row's clips lie between its {times[0]} and its {times[1]}, in milliseconds.")
        elif any(fits):
            self._draft.source["time_range"] = times
            self._note(f"A row's clips lie between its {times[0]} and its {times[1]}.")

    def _pipeline(self) -> dict[str, Any]:
        roles = self._roles
        if "video" in roles:
            return self._video_recipe(first_videos(self._source_with("video")))
        if headers := self._animation_headers():
            return self._video_recipe(headers)
        if "txt" not in roles and self._has_masks():
            return self._mask_recipe()
        if self._draft.preset:
            return self._fitted_preset(self._draft.preset)
        if "conditioning_image" in roles:
            return self._fitted_preset("editing" if "edit" in roles["image"].lower() else "controlnet")
        if "image" in roles and "txt" in roles:
            return self._fitted_preset("stable_diffusion")
        if "image" in roles:
            return self._fitted_preset("imagenet" if "cls" in roles else "dit")
        if "array" in roles:
            return self._array_recipe()
        raise ConfigError(
            f"found {self._draft.description}, but no images, videos or arrays among the fields "
            f"{listed_columns(list(self._draft.kinds))}; write a config by hand, with a pipeline of your own"
        )

    def _animation_headers(self) -> list[Any]:
        """Return the headers of the first images if most of them are animations, such as GIFs."""
        # Shards are skipped, because reading one record may mean unpacking a whole shard.
        is_shards = self._draft.source["type"] == "webdataset"
        if "image" not in self._roles or "conditioning_image" in self._roles or is_shards:
            return []
        headers = first_videos(self._source_with("image"), "image")
        return headers if 2 * sum(isinstance(header, dict) for header in headers) > len(headers) else []

    def _video_recipe(self, headers: list[Any]) -> dict[str, Any]:
        pipeline, notes = video_recipe(headers, has_images="image" in self._roles)
        self._draft.notes += notes
        self._draft.batch_size = 2
        batch = pipeline["batch"]
        if "control_video" in self._roles:
            batch["control_pixel_values"] = {"video": "control_video", "follows": "pixel_values"}
        if "txt" in self._roles:
            batch["captions"] = {"text": "txt"}
        else:
            self._note("There are no captions, such as a.txt beside a.mp4, so batches have none.")
        self._add_optional_labels(batch)
        return pipeline

    def _has_masks(self) -> bool:
        """Return whether the name and the first files of the second image suggest a segmentation mask."""
        field = self._roles.get("conditioning_image", "")
        if not MASK.search(field):
            return False
        try:
            modes = {read_header(io.BytesIO(data)).mode for data in first_values(self._draft.source, field)}
        except BadRecord:
            return False
        return bool(modes) and modes <= _MODES_OF_MASKS

    def _mask_recipe(self) -> dict[str, Any]:
        """Serve masks as labels. As ordinary images, they would become colours and blend along edges."""
        pipeline = preset_dataset("controlnet", {})["pipeline"]
        field = self._roles["conditioning_image"]
        masks = {"image": field, "follows": "pixel_values", "palette": "indices", "channels": 1}
        pipeline["batch"] = {"pixel_values": pipeline["batch"]["pixel_values"], "masks": masks}
        self._note(f"Each pixel in {field} is treated as a label, and is served unchanged as int64.")
        return pipeline

    def _array_recipe(self) -> dict[str, Any]:
        batch = array_entries(self._draft)
        if "txt" in self._roles:
            batch["captions"] = {"text": "txt"}
        if "cls" in self._roles:
            batch["labels"] = {"integer": "cls"}
        return {"type": "recipe", "batch": batch}

    def _fitted_preset(self, preset: str, is_requested: bool = False) -> dict[str, Any]:
        """Return the preset's pipeline, without the entries and tokenizers that cannot be filled in."""
        draft = self._draft
        self._note(f"The pipeline comes from the preset {preset}.yaml; change it to suit your model.")
        if "classes" in draft.source:
            draft.variables.setdefault("NUM_CLASSES", len(draft.source["classes"]))
        dataset = preset_dataset(preset, draft.variables)
        pipeline = dataset.pop("pipeline")
        if is_requested:
            draft.dataset = dataset
        if pipeline["type"] != "recipe":
            if is_requested and "image" in self._roles:
                self._rename_for_paper_pipeline()
            return pipeline
        batch: dict[str, Any] = {}
        for name, entry in pipeline["batch"].items():
            if not self._fit_entry(name, entry):
                if not batch:
                    raise ConfigError(
                        f"the preset {preset} needs the field {_fields_of(entry)[0]} for its `{name}`, but "
                        f"found {draft.description}, with {listed_columns(list(draft.kinds))}; "
                        "choose another --preset, or leave it out"
                    )
                continue
            if "text_encoder" not in entry and variables_in(entry.get("tokenizer")):
                if "captions" in batch:
                    continue
                name = "captions"
                entry = {key: value for key, value in entry.items() if key not in _TOKENIZER_KEYS}
                self._note("Captions come as text. For tokens, add `tokenizer: {path: ...}` to them.")
            batch[name] = entry
        if any("text" in entry for entry in batch.values()) and "labels" not in batch:
            self._add_optional_labels(batch)
        pipeline["batch"] = batch
        if "labels" not in batch:
            pipeline.pop("batch_steps", None)
        if len(batch) == 1:
            pipeline.pop("as_tuple", None)
        return pipeline

    def _rename_for_paper_pipeline(self) -> None:
        """A paper's pipeline has no entries, and reads the roles by their own names."""
        if fields := self._renames(role for role in ("image", "txt", "cls") if role in self._roles):
            self._draft.source["fields"] = fields

    def _fit_entry(self, name: str, entry: dict[str, Any]) -> bool:
        """Make a preset's entry read a role that the data has. Return False if there is none."""
        key = next((key for key in _FIELD_KEYS if key in entry), None)
        if key is None:
            return True
        role = next((field for field in _fields_of(entry) if field in self._roles), None)
        if role is None:
            self._note(f"The data has nothing for the preset's `{name}`, so batches do not have it.")
            return False
        stored = self._roles[role]
        if key == "integer" and not self._has_integer_labels():
            self._note(
                f"`{stored}` does not hold whole numbers, so batches have no labels. "
                f"The entry `labels: {{text: {stored}}}` would give it as text."
            )
            return False
        if key != "video":  # A video entry may take both videos and images.
            entry[key] = role
        if not CONDITION.search(stored):
            entry.pop("palette", None)  # The second image of the pair is a photograph too.
        return True

    def _add_optional_labels(self, batch: dict[str, Any]) -> None:
        """Add labels that the model may not need. The default keeps records that have no label."""
        if "cls" in self._roles and self._has_integer_labels():
            batch["labels"] = {"integer": "cls", "default": -1}

    def _has_integer_labels(self) -> bool:
        # Only a column can hold anything. In the other sources, `cls` is a number by definition.
        if self._roles["cls"] == "cls" and self._draft.source["type"] not in ("table", "parquet", "arrow"):
            return True
        try:
            for record in first_records(self._source_with("cls"), "cls"):
                read_integer(record, "cls")
        except (BadRecord, ConfigError):
            return False
        return True

    def _source_with(self, role: str) -> dict[str, Any]:
        """Return the keys of a source that serves the role's stored field under the role's name."""
        return self._draft.source | {"fields": self._renames([role])}

    def _renames(self, roles: Iterable[str]) -> dict[str, str]:
        """Return the source's `fields` key for these roles. It omits what the source does by default."""
        defaults = self._draft.default_fields
        return {role: self._roles[role] for role in roles if self._roles[role] != defaults.get(role, role)}


def _allow_missing_fields(draft: Draft) -> None:
    """Accept samples without a caption or a paired file. A server would otherwise count them as lost."""
    entries = list(draft.pipeline.get("batch", {}).values())
    if not entries or "array" in entries[0]:
        return
    main = _fields_of(entries[0])
    # In tar shards, an image's field is named after its extension.
    needs = Needs(fields=((*main, *(IMAGE_FIELDS if "image" in main else ())),))
    lost_share = 0.0
    for entry in entries[1:]:
        if "text" not in entry and not ("follows" in entry and "paired" in draft.source):
            continue
        [field] = _fields_of(entry)
        lacking, total = count_lacking(draft.source, needs, field)
        start = f"{lacking:,} of {total:,} samples have no"
        if lacking and "text" in entry:
            entry["default"] = ""
            draft.notes.append(f"{start} caption, so their `default` is empty.")
        elif lacking:
            lost_share += lacking / total
            draft.notes.append(f"{start} {field}, and `max_lost_share` leaves them out.")
    if lost_share:
        draft.source["max_lost_share"] = math.ceil(lost_share * 1000) / 1000


def fields_read(draft: Draft) -> Needs:
    """Return the fields that the draft's pipeline reads. It need not be complete enough to be built."""
    entries = list(draft.pipeline.get("batch", {}).values())
    if not entries:
        return (
            pipeline_needs(draft)
            if not variables_in(draft.pipeline)
            else Needs(optional=("image", "txt", "cls"))
        )
    main, *others = (tuple(fields) for entry in entries if (fields := _fields_of(entry)))
    videos = tuple(name for entry in entries if "video" in entry for name in _fields_of(entry))
    return Needs(fields=(main,), optional=tuple(name for names in others for name in names), ranged=videos)


def _fields_of(entry: dict[str, Any]) -> list[str]:
    """Return the fields that a recipe's entry may read, the preferred one first."""
    fields: str | list[str] = next((entry[key] for key in _FIELD_KEYS if key in entry), [])
    return [fields] if isinstance(fields, str) else fields


def _assign_roles(draft: Draft) -> dict[str, str]:
    """Choose a stored field or column for each role that the data can fill.

    Of two images or videos, the one that is named like a result is the main one, and the other conditions it.
    """

    def named(kind: Kind, pattern: re.Pattern[str] | None = None) -> list[str]:
        names = [name for name, its_kind in draft.kinds.items() if its_kind is kind]
        return [name for name in names if pattern is None or pattern.search(name)]

    usual = draft.default_fields
    images = named(Kind.IMAGE) or named(Kind.BYTES, _IMAGE)
    images.sort(key=lambda name: CONDITION.search(name) is not None)
    videos = named(Kind.VIDEO)
    labels = [name for name in named(Kind.SMALL) if LABEL.fullmatch(name)]
    candidates: dict[str, Sequence[str | None]] = {
        "image": [*filter(_RESULT.search, images if len(images) > 1 else ()), usual.get("image"), *images],
        "video": [*filter(_RESULT.search, videos if len(videos) > 1 else ()), usual.get("video"), *videos],
        "txt": [draft.roles.get("txt"), usual.get("txt"), *named(Kind.SMALL, CAPTION)],
        "cls": [draft.roles.get("cls"), usual.get("cls"), *labels],
        "npy": [name for name in draft.kinds if name == "npy"],
        "array": named(Kind.ARRAY),
    }
    roles = {role: name for role, names in candidates.items() if (name := next(filter(None, names), None))}
    if others := [name for name in images if name != roles["image"]]:
        roles["conditioning_image"] = others[0]
    if others := [name for name in videos if name != roles["video"]]:
        roles["control_video"] = others[0]
    return roles
