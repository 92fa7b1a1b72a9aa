"""A config that can be pickled without its secrets.

Trainers pickle their loaders into checkpoints, often without knowing it, and then publish those. So a pickle
holds the config as it was written, and the process that uses it fills in its own environment variables. A
secret that was written out in full is left out. Copies, and processes that `multiprocessing` starts, get the
whole config.
"""

import json
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from batchserver.config.files import is_variable, resolve_config
from batchserver.config.schema import Config
from batchserver.core.errors import ConfigError
from batchserver.core.secrets import HIDDEN, without_secrets


class PortableConfig:
    def __init__(self, document: Mapping[str, Any], config: Config | None = None) -> None:
        self._document = document
        self._config = config

    def resolved(self) -> Config:
        """It is resolved at first use, so that a checkpoint loads where the variables are not set."""
        if self._config is None:
            for key, value in self._document.items():
                _refuse_hidden_secrets(value, key)
            self._config = resolve_config(self._document)
        return self._config

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader that serves itself has no use for a token.
        server = {key: value for key, value in (self._document.get("server") or {}).items() if key != "token"}
        document = {**self._document, "server": server}
        return PortableConfig, (without_secrets(document, _unless_literal),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PortableConfig":
        return self


def _unless_literal(secret: Any) -> str:
    return secret if is_variable(secret) else HIDDEN


def _refuse_hidden_secrets(value: Any, key: str) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _refuse_hidden_secrets(item, f"{key}.{name}")
    elif HIDDEN in json.dumps(value):
        raise ConfigError(
            f"{key}: this loader came from a pickle, which leaves secrets out; write the secret as ${{NAME}} "
            "and set that environment variable, or make the loader in this process"
        )


ForkingPickler.register(PortableConfig, lambda config: (PortableConfig, (config._document, config._config)))
