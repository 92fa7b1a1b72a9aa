"""`pretokenized`: images that a tokenizer has already encoded.

There are two layouts. A JSON line holds a `class_id` and `tokens`, and the batch is the tuple of labels and
tokens. A shard's sample holds `token.npy`, a caption and optionally a model's recaption, and the batch is a
dict.
"""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from batchserver.core.data_warnings import warn_about_data
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record
from batchserver.core.text import load_json
from batchserver.formats.arrays import require_finite
from batchserver.pipelines.captions import CaptionPipeline, Probability, read_caption
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.fields import read_decimal, read_npy, read_text
from batchserver.pipelines.labels import ANY_LABEL

RECAPTION_OPENINGS = tuple(
    f"The image {verb}" for verb in ("depicts", "displays", "showcases", "features", "shows")
)


def tidy_recaption(text: str) -> str:
    """Remove a stock opening such as "The image shows" from a caption that a model wrote."""
    text = text.strip()
    for opening in RECAPTION_OPENINGS:
        if text.startswith(opening):
            rest = text.removeprefix(opening).strip()
            return rest[:1].upper() + rest[1:]
    return text


class _LineOrSampleNeeds(Needs):
    """Accepts a record whose only field is `json`, or one that has both `token.npy` and `txt`."""

    @property
    def kind(self) -> str:
        return "_LineOrSampleNeeds"  # It is part of stored index keys, so it must outlive any renaming.

    def missing(self, present: Collection[str]) -> str | None:
        if set(present) == {"json"}:
            return None
        return Needs(("token.npy", "txt")).missing(present)


class Pretokenized(CaptionPipeline):
    process_recap: bool = True
    """Read `recap_txt`, and remove an opening such as "The image shows"."""
    use_recap_prob: Probability = 0.95
    """The probability that `recap_txt` replaces `txt`."""

    def needs(self) -> Needs:
        optional = ("aes_score", "recap_txt") if self.process_recap else ("aes_score",)
        return _LineOrSampleNeeds(fields=(("token.npy", "json"), ("txt", "json")), optional=optional)

    def samples_at_once(self, records: list[Record]) -> list[dict[str, Any]] | None:
        if (
            not records
            or any(record.fields.keys() != {"json"} for record in records)
            or self._caption_conflict
        ):
            return None
        # Imported late, because it loads the kernel compiler, which shards do not need.
        from batchserver.pipelines.papers.titok.token_lines import parse_token_lines

        parsed = parse_token_lines([record.fields["json"] for record in records])
        if parsed is None:
            return None
        return [{"label": label, "tokens": tokens} for label, tokens in zip(*parsed, strict=True)]

    @cached_property
    def _caption_conflict(self) -> str:
        """The error for a config that sets keys for captions, if the records are JSON lines."""
        try:
            self._captions.require_unused("JSON lines have none")
        except ValueError as error:
            return str(error)
        return ""

    def prepare(self, record: Record) -> dict[str, Any]:
        if set(record.fields) == {"json"}:
            return self._prepare_line(record)
        tokens = _shard_tokens(record)
        require_finite(tokens, "its token.npy field")
        prepared = {
            "key": record.metadata["key"],
            "tokens": tokens,
            "caption": read_caption(record),
        }
        if "aes_score" in record.fields:
            prepared["aes_score"] = read_decimal(record, "aes_score")
        if self.process_recap and "recap_txt" in record.fields:
            prepared["recaption"] = tidy_recaption(read_caption(record, "recap_txt"))
        return prepared

    def _prepare_line(self, record: Record) -> dict[str, Any]:
        if self._caption_conflict:
            raise ConfigError(self._caption_conflict)
        try:
            line = load_json(read_text(record, "json"))
        except (ValueError, RecursionError) as error:
            raise BadRecord(f"it is not JSON: {error}") from None
        if not isinstance(line, dict) or "class_id" not in line or "tokens" not in line:
            raise BadRecord("it is not a JSON object with class_id and tokens")
        label = line["class_id"]
        tokens = line["tokens"]
        if not isinstance(tokens, list) or not tokens or not _are_whole([label, *tokens]):
            raise BadRecord("its class_id must be a whole number, and its tokens a list of them")
        ANY_LABEL.check(label)
        try:
            return {"label": int(np.int64(label)), "tokens": np.array(tokens, np.int64)}
        except OverflowError:
            raise BadRecord("it has a number that does not fit in 64 bits") from None

    def sample(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        sample = dict(prepared)
        if "caption" in sample:
            recaption = sample.pop("recaption", None)
            if recaption is not None and visit.draws("recaption").chance(self.use_recap_prob):
                sample["caption"] = recaption
            sample |= self._captions.entries(sample["caption"], visit)
        return sample

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> Any:
        tokens = default_collate([sample["tokens"] for sample in samples], "tokens")
        if "key" not in samples[0]:
            return np.array([sample["label"] for sample in samples], np.int64), tokens
        batch = {"tokens": tokens, "__key__": [sample["key"] for sample in samples]}
        if any("aes_score" in sample for sample in samples):
            batch["aes_score"] = _aesthetic_scores(samples)
        self._captions.add_to(batch, "text", samples)
        return batch


def _aesthetic_scores(samples: list[dict[str, Any]]) -> np.ndarray:
    for sample in samples:
        if "aes_score" not in sample:
            warn_about_data(
                "records that lack the aes_score which others have, and get NaN",
                "give them one with `map`, or leave them out with `source.exclude`",
                sample["key"],
            )
    return np.array([sample.get("aes_score", math.nan) for sample in samples], np.float32)


def _are_whole(numbers: list[Any]) -> bool:
    """Return whether all are whole numbers.

    pandas writes 12 as 12.0 if the column has a missing value. Such floats are accepted below 2**53, where
    they are exact.
    """
    if set(map(type, numbers)) == {int}:
        return True
    return all(type(n) is int or (type(n) is float and n.is_integer() and abs(n) < 2**53) for n in numbers)


def _shard_tokens(record: Record) -> np.ndarray:
    data = record.first("token.npy")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(record, "token.npy")
    if not data or len(data) % 2:
        raise BadRecord(f"its token.npy field has {len(data)} bytes: neither a .npy file nor float16 values")
    return np.frombuffer(data, "<f2").astype(np.float16)
