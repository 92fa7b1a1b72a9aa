"""Translates a `DataLoader` into a dataset of a config: a recipe if one gives the same batches.

A wrong translation is worse than none. So only exact types are matched, and anything that is not known to be
equal becomes the result's `obstacle`, which tells the user what kept the `DataLoader` off the fast path.
"""

from batchserver.local.translation.datasets import Translation, literal, translate

__all__ = ["Translation", "literal", "translate"]
