"""Combines a source, an order and a pipeline into a dataset that builds any batch from its address.

`opening.py` indexes and opens a dataset, `dataset.py` joins the parts below, and `catalog.py` holds all the
datasets of a process.

    checks/                             refuses, at startup, a config that does not fit its data
    ordering.py, addressing.py          turn an address into record numbers
    orders.py, packs/, weighted/        the built-in orders; sampled.py has the order of a torch sampler
    records/                            reads a snapshot's records by number
    batches/                            turns records into a batch; its docstring gives the whole route
    cache/                              keeps the result of `Pipeline.prepare`
    prepared/                           keeps that result for a whole dataset, in place of its source
    identity.py, described_settings.py  tell clients which data and settings decide the batches
    older_releases/                     uses the caches and cursors that older releases stored
"""

from batchserver.datasets.catalog import Catalog, NotServed, OtherSignature
from batchserver.datasets.dataset import Dataset
from batchserver.datasets.opening import index_dataset, open_dataset

__all__ = ["Catalog", "Dataset", "NotServed", "OtherSignature", "index_dataset", "open_dataset"]
