"""Loading and running a torch model, which VAEs and text encoders do in the same way.

A worker encodes one input at a time, on the CPU and with one thread. torch chooses its kernels by shape, so
an input's result would otherwise depend on the batch that it happened to be in. Only `batchserver prepare`
runs batches, and it stores the results.

Outputs are NumPy arrays of the encoder's `dtype`. NumPy has no bfloat16, so those are uint16 bits until
`as_served` marks them for the wire.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from batchproto.dtypes import BFLOAT16
from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.pipelines.base import Deferred
from batchserver.pipelines.models.folders import ModelFolder
from batchserver.pipelines.torch_state import repeatable

_LOADED: WeakValueDictionary[Any, Any] = WeakValueDictionary()
"""The models in memory, so that entries with the same weights share one copy on each device."""


class Encoder(ModelFolder):
    settings_files = ("config.json", "*.safetensors.index.json", "*.bin.index.json")

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """`float32`, `bfloat16` or `float16`: the type in which the model computes, and in which its outputs are
    stored and served.

    As in diffusers, a VAE with `force_upcast` computes in float32 instead of float16.
    """
    _device: str = "cpu"
    _is_for_storage: bool = False

    def use_device(self, device: str) -> None:
        self._device = device

    def for_storage(self) -> None:
        self._is_for_storage = True

    @property
    def is_stored(self) -> bool:
        """Whether the outputs are written to a prepared copy, or read from one."""
        return self._is_for_storage or self._restored is not None

    @cached_property
    def _config(self) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads(Path(self.folder, "config.json").read_bytes()))

    def _load(self, kind: Any, dtype: str, unused: str | None = None, /, **options: Any) -> Any:
        """Load the model onto the device. It may lack only the weights with `unused` in their names."""
        import torch

        key = (self.digest, kind, dtype, unused, self._device)
        if (model := _LOADED.get(key)) is not None:
            return model
        with self.loading(), repeatable(Draws("load")):
            model, report = kind.from_pretrained(self.folder, output_loading_info=True, **options)
        # The libraries initialise missing weights at random.
        missing = sorted(name for name in report["missing_keys"] if not unused or unused not in name)
        if missing:
            raise ConfigError(
                f"{self.role} {self.path} has no weights for {missing[0]}; save the model again"
            )
        with self.loading():
            model = model.float() if dtype == "float32" else model
            model = _LOADED[key] = model.to(torch.device(self._device)).eval().requires_grad_(False)
        return model

    @abstractmethod
    def _forward(self, inputs: Sequence[Any]) -> Any:
        """Run the model on inputs of one shape, and return a tensor with a row for each."""

    def encode_batch(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        import torch

        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            outputs = self._forward(inputs).to("cpu", getattr(torch, self.dtype)).contiguous()
        if self.dtype == "float16" and not outputs.isfinite().all():
            raise BatchServerError(
                f"the {self.role} {self.path} overflows in float16; set its `dtype` to bfloat16 or float32"
            )
        if self.dtype == "bfloat16":
            return list(outputs.view(torch.int16).numpy().view(np.uint16))
        return list(outputs.numpy())

    def encode(self, model_input: Any) -> np.ndarray:
        with repeatable(Draws("encode")):
            return self.encode_batch([model_input])[0]

    def later(self, make_input: Callable[[], Any]) -> Deferred:
        """Return a lazy output, which belongs at the top level of what `Pipeline.prepare` returns."""
        return Deferred(LazyOutput(self, make_input))

    def as_served(self, values: np.ndarray) -> np.ndarray:
        return values.view(BFLOAT16) if self.dtype == "bfloat16" else values


@dataclass
class LazyOutput:
    """An output that is computed only if a visit or the cache needs it, or that `Models` batches."""

    encoder: Encoder
    make_input: Callable[[], Any]

    def pixels(self) -> np.ndarray:
        """Compute the output. `Deferred` requires this name."""
        return self.encoder.encode(self.make_input())


def computed(output: Deferred | np.ndarray) -> np.ndarray:
    """Return the output of `Encoder.later`, which is an array already if it was stored."""
    return output.lazy.pixels() if isinstance(output, Deferred) else output
