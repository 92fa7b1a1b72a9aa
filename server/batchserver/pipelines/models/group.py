"""`Models`: all the models of one pipeline, as a prepared copy needs them.

Writing a copy takes three calls for each record, which may be made in different processes: `inputs_of` finds
the lazy outputs in the result of `Pipeline.prepare`, `encode` runs the models on the inputs of many records,
and `with_outputs` puts the results in place. `export` describes the models, and after `restore` a pipeline
can be opened and can serve those results without the models' files and without torch.

A model is known by its dotted key in the pipeline's config, such as `batch.latents.vae`.
"""

import base64
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from batchproto.values import Pixels
from batchserver.core.errors import ConfigError
from batchserver.pipelines.base import Deferred, Pipeline
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra
from batchserver.pipelines.models.running import Encoder, LazyOutput

# A batch is limited by the size of its inputs, which the memory for the activations is proportional to.
_BATCH_PIXEL_VALUES = {"cpu": 3 * 512 * 512, "accelerator": 8 * 3 * 1024 * 1024}
_BATCH_TOKEN_VALUES = {"cpu": 2 * 2048, "accelerator": 2 * 32 * 512}


class ModelInput(NamedTuple):
    model: str
    data: Pixels | np.ndarray

    @property
    def array(self) -> np.ndarray:
        return self.data.data if isinstance(self.data, Pixels) else self.data

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


class Models:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._sections = dict(_sections(pipeline))
        self._models = {key: each for key, each in self._sections.items() if isinstance(each, ModelFolder)}
        self._encoders = {key: each for key, each in self._models.items() if isinstance(each, Encoder)}
        self._hardware = "cpu"

    @property
    def has_encoders(self) -> bool:
        return bool(self._encoders)

    def require_storable(self) -> None:
        """Raise `ConfigError`, naming the key, if a model's input has too many forms to store its outputs."""
        for key, section in self._sections.items():
            if reason := getattr(section, "why_not_storable", None):
                raise ConfigError(f"{'.'.join(filter(None, ('pipeline', key)))}: {reason}")

    def use_device(self, device: str) -> None:
        """Call this before the pipeline is opened."""
        if not self._encoders:
            return
        torch = import_models_extra("torch")
        try:
            torch.zeros(1, device=device).cpu()
        except Exception as error:  # torch raises a different type for each kind of device.
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"torch cannot use the device {device!r}: {reason:.200}") from None
        self._hardware = "cpu" if torch.device(device).type == "cpu" else "accelerator"
        for encoder in self._encoders.values():
            encoder.use_device(device)

    def for_storage(self) -> None:
        """Make `Pipeline.prepare` give every output that a visit may need, even if it usually does not."""
        for encoder in self._encoders.values():
            encoder.for_storage()

    def export(self) -> bytes:
        self._pipeline.open()
        traits = {key: model.traits() for key, model in self._models.items()}
        return json.dumps(traits, default=_array_to_json).encode()

    def restore(self, exported: bytes) -> None:
        """Take the models from the result of `export`. Call this before the pipeline is opened."""
        stored = json.loads(exported, object_hook=_array_from_json)
        for key, model in self._models.items():
            if key not in stored or not model.matches(stored[key]):
                raise ConfigError(f"pipeline.{key} is not the {model.role} that the copy was prepared with")
            model.restore(stored[key])

    def inputs_of(self, prepared: Any) -> list[ModelInput]:
        """Return the inputs for a result of `Pipeline.prepare`. This decodes, so it may raise `BadRecord`."""
        keys = {id(encoder): key for key, encoder in self._encoders.items()}
        return [ModelInput(keys[id(lazy.encoder)], lazy.make_input()) for _, lazy in _lazy_outputs(prepared)]

    def with_outputs(self, prepared: Any, outputs: Sequence[np.ndarray]) -> Any:
        places = [key for key, _ in _lazy_outputs(prepared)]
        return {**prepared, **dict(zip(places, outputs, strict=True))} if places else prepared

    def encode(self, inputs: Sequence[ModelInput]) -> list[np.ndarray]:
        """Return the output for each input. Inputs of one model and one shape are encoded in batches."""
        groups = defaultdict(list)
        for index, each in enumerate(inputs):
            groups[each.model, each.array.shape].append(index)
        outputs: dict[int, np.ndarray] = {}
        for (key, shape), indices in groups.items():
            limits = _BATCH_TOKEN_VALUES if len(shape) == 2 else _BATCH_PIXEL_VALUES
            size = max(1, limits[self._hardware] // max(1, inputs[indices[0]].array.size))
            for start in range(0, len(indices), size):
                batch = indices[start : start + size]
                encoded = _encode_what_fits(self._encoders[key], [inputs[index].data for index in batch])
                outputs.update(zip(batch, encoded, strict=True))
        return [outputs[index] for index in range(len(inputs))]


def _encode_what_fits(encoder: Encoder, batch: list[Any]) -> list[np.ndarray]:
    """Encode a batch, in halves if the device runs out of memory."""
    import torch

    try:
        return encoder.encode_batch(batch)
    except torch.cuda.OutOfMemoryError:
        if len(batch) == 1:
            raise
    half = len(batch) // 2
    return _encode_what_fits(encoder, batch[:half]) + _encode_what_fits(encoder, batch[half:])


def _sections(value: Any, key: str = "") -> Iterator[tuple[str, BaseModel]]:
    """Yield each section of a config with its dotted key, but not what is inside a model or is unused."""
    children: Mapping[Any, Any] = value if isinstance(value, Mapping) else {}
    if isinstance(value, BaseModel):
        yield key, value
        if not isinstance(value, ModelFolder):
            unused = getattr(value, "unused_models", ())
            children = {name: getattr(value, name) for name in type(value).model_fields if name not in unused}
    for name, child in children.items():
        yield from _sections(child, f"{key}.{name}" if key else name)


def _lazy_outputs(prepared: Any) -> Iterator[tuple[Any, LazyOutput]]:
    for key, value in prepared.items() if isinstance(prepared, dict) else ():
        if isinstance(value, Deferred) and isinstance(value.lazy, LazyOutput):
            yield key, value.lazy


def _array_to_json(array: np.ndarray) -> dict[str, str]:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {"npy": base64.b64encode(file.getvalue()).decode()}


def _array_from_json(value: dict[str, Any]) -> Any:
    if value.keys() != {"npy"}:
        return value
    return np.load(io.BytesIO(base64.b64decode(value["npy"])), allow_pickle=False)
