"""Pipelines that filter or bucket by a few of their keys."""

from abc import abstractmethod
from typing import Any

from batchserver.pipelines.base import Pipeline


class Selective(Pipeline):
    """Keeps its index when a key changes that `accept` and `bucket` do not read."""

    @abstractmethod
    def selection_keys(self) -> dict[str, Any]:
        """What `accept` and `bucket` read; empty when they select nothing."""

    def selection_identity(self) -> dict[str, Any]:
        methods = (type(self).accept, type(self).bucket)
        if all(method.__module__.startswith("batchserver.") for method in methods):
            return self.selection_keys()
        # A user's subclass may select by any key.
        return super().selection_identity()
