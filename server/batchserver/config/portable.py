"""A config that can be pickled without its secrets.

Trainers often pickle their loaders into checkpoints without knowing it, and then publish the checkpoints. So
a pickle holds the config with its `${NAME}` variables unexpanded, and the process that loads it uses its own
environment. A secret that was written literally is left out. Deep copies, and processes started by
`multiprocessing`, get the complete config.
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
        """Return the config. It is resolved lazily, so a checkpoint loads even where variables are unset."""
        if self._config is None:
            for key, value in self._document.items():
                _refuse_hidden_secrets(value, key)
            self._config = resolve_config(self._document)
        return self._config

    def __reduce__(self) -> tuple[Any, ...]:
        # A `LocalLoader` needs no token, so dropping it keeps a config with a literal token usable.
        server = {key: value for key, value in (self._document.get("server") or {}).items() if key != "token"}
        document = {**self._document, "server": server}
        return PortableConfig, (without_secrets(document, _hide_if_literal),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PortableConfig":
        return self


def _hide_if_literal(secret: Any) -> str:
    return secret if is_variable(secret) else HIDDEN


def _refuse_hidden_secrets(value: Any, key: str) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _refuse_hidden_secrets(item, f"{key}.{name}")
    elif HIDDEN in json.dumps(value):
        raise ConfigError(
            f"{key}: this loader came from a pickle, which leaves secrets out; write the secret as ${{NAME}} "
            "and set that environment variable, or create the loader in this process"
        )


ForkingPickler.register(PortableConfig, lambda config: (PortableConfig, (config._document, config._config)))
