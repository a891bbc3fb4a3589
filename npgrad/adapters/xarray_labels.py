"""The adapter for xarray's arrays and datasets, which wrap their numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray

from npgrad.adapters.tables.contents import has_same_labels
from npgrad.core.adapters import Adapter, register
from npgrad.core.parts import split
from npgrad.core.values import Value, is_array


def _is_numeric(variable: Any) -> bool:
    data = variable.data
    holds_array = is_array(data) or isinstance(data, Value) or hasattr(data, "magnitude")
    return holds_array and variable.dtype.kind in "fiuc"


def _blank(variable: Any) -> Any:
    """Return zeros of the same shape that take no memory."""
    return np.broadcast_to(np.zeros((), variable.dtype), variable.shape)


class LabelsAdapter(Adapter):
    """Splits an object into its numbers and a copy of itself that has zeros in their place."""

    def accepts(self, obj: Any) -> bool:
        variables = obj.data_vars.values() if isinstance(obj, xarray.Dataset) else [obj]
        return not isinstance(obj, xarray.IndexVariable) and all(map(_is_numeric, variables))

    def split(self, obj: Any) -> tuple[Any, Any]:
        if isinstance(obj, xarray.Dataset):
            numbers = {name: variable.data for name, variable in obj.data_vars.items()}
            return split(numbers), obj.copy(
                deep=True, data={name: _blank(obj[name]) for name in numbers}
            )
        return split(obj.data), obj.copy(deep=True, data=_blank(obj))

    def join(self, numbers: Any, rest: Any) -> Any:
        return rest.copy(deep=True, data=numbers)

    def as_direction(self, obj: Any, like: Any) -> Any:
        shared = getattr(obj, "indexes", {}).keys() & getattr(like, "indexes", {}).keys()
        order = {
            name: like.indexes[name]
            for name in shared
            if has_same_labels(obj.indexes[name], like.indexes[name])
        }
        return (obj.reindex(order) if order else obj).transpose(*like.dims)

    def is_costly(self, obj: Any) -> bool:
        return True

    def is_same(self, rest: Any, other: Any) -> bool:
        return (
            type(rest) is type(other)
            and rest.identical(other)
            and repr(rest.encoding) == repr(other.encoding)
        )


register(LabelsAdapter(), xarray.DataArray, xarray.Dataset, xarray.Variable)
