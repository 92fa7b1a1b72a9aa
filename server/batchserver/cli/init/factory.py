"""`init module:function`: the config for the `DataLoader` that a function returns.

It is the config that `LocalLoader` makes for the same `DataLoader`, so that loader's cursors load on it.
"""

import os
import re

from batchserver.cli.init.draft import Draft
from batchserver.pipelines.torch_dataset import TorchDataset

_REFERENCE = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def is_factory(path: str) -> bool:
    return bool(_REFERENCE.fullmatch(path)) and not os.path.exists(path)


def draft_of_factory(factory: str) -> Draft:
    from torch.utils.data import DataLoader

    from batchserver.local.translation import translate
    from batchserver.pipelines.samplers import sampling_of

    adapter = TorchDataset(factory=factory)
    adapter.open()
    given = adapter.data_loader()
    translation = translate(DataLoader(adapter.dataset()) if given is None else given)
    sampling = None if given is None else sampling_of(given)
    keys = translation.keys(factory, {}, has_sampler=sampling is not None and sampling.sampler is not None)
    kind = "Dataset" if given is None else "DataLoader"
    draft = Draft(f"a {kind} of {adapter.length():,} samples in {factory}", keys.pop("source", {}), {})
    draft.pipeline = keys.pop("pipeline")
    draft.dataset = keys
    draft.notes.append(f"It {translation}.")
    if translation.obstacle or "order" in keys:
        draft.notes.append(f"Each server must be able to import {factory}.")
    if sampling:
        draft.batch_size = given.batch_size or 1
        draft.dataset |= {"shuffle": sampling.shuffle, "drop_last": given.drop_last}
        if sampling.shuffle and not given.drop_last:
            # Only a last step of single samples or whole batches cannot be split among the ranks.
            draft.dataset["pad"] = draft.batch_size == 1
    return draft
