"""One gradient from many shards of data, in threads or on the workers of a Dask cluster."""

from npgrad.distributed._parallel import data_parallel

__all__ = ["data_parallel"]
