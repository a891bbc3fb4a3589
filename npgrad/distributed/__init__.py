"""Gradients of a loss whose data is split into shards, computed in threads or on a Dask cluster.

`data_parallel` differentiates the loss on every shard at the same time, and adds up the results.

Examples
--------
>>> import numpy as np
>>> from npgrad.distributed import data_parallel
>>> shards = [(np.array([1.0, 2.0]),), (np.array([3.0]),)]
>>> value, gradient = data_parallel(lambda w, x: np.sum(w * x), shards)(2.0)
>>> print(value, gradient)
12.0 6.0
"""

from npgrad.core.pickle_names import publish as _publish
from npgrad.distributed._parallel import data_parallel

__all__ = ["data_parallel"]

_publish(__name__)
