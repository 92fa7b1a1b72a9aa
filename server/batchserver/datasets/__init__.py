"""A source, an order and a pipeline composed: batches by address, with caching and substitution.

An address becomes picks (`addressing`, `orders`), picks become records (`loading`, `cache`), and records
become a batch (`building`). A `Dataset` joins those steps, and a `Catalog` holds a process's datasets.
"""

from batchserver.datasets.catalog import Catalog, NotServed, OtherSignature
from batchserver.datasets.dataset import Dataset
from batchserver.datasets.opening import index_dataset, open_dataset

__all__ = ["Catalog", "Dataset", "NotServed", "OtherSignature", "index_dataset", "open_dataset"]
