"""A source, an order and a pipeline composed: batches by address, with caching and substitution."""

from batchserver.datasets.dataset import Dataset
from batchserver.datasets.opening import index_dataset, open_dataset

__all__ = ["Dataset", "index_dataset", "open_dataset"]
