"""One gradient from many shards of data, in threads or on the workers of a Dask cluster."""

from npgrad.core.pickle_names import publish as _publish
from npgrad.distributed._parallel import data_parallel

__all__ = ["data_parallel"]

_publish(__name__)
