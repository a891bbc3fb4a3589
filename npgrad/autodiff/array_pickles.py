"""Pickling and unpickling an ``Array``."""

from __future__ import annotations

import operator
from typing import Any

from npgrad.autodiff.backward_style import is_leaf, role_of, set_requires_grad
from npgrad.core.escape_guards import guard_exit
from npgrad.core.pickle_names import permanent
from npgrad.core.storage import Role, link_of
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import CLASSES, DEVICE_SCALAR, is_array, is_scalar, wrap
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of, is_available, named
from npgrad.memory.indexing import detached_view


def reduced(x: Any) -> tuple[Any, ...]:
    """Return what ``__reduce_ex__`` gives for an ``Array``.

    An array with ``requires_grad=True`` comes back as a new such array, without its ``.grad``.
    """
    leaf, role = is_leaf(x), role_of(x)
    data = guard_exit(detached_view(x) if leaf else x, "was pickled")
    device = device_of(data)
    if x._nodes and node_on(AMBIENT, x) is None and role is None:  # It has outlived its level.
        if device is CPU:
            return operator.getitem, ([data], 0)
        return _uploaded, (device.download(data), device.name)
    if device is CPU and role is None and not (x._link and x._link.storage.has_plain_alias):
        return wrap, (data,)
    # A plain array on the same memory may be in the same pickle, and then they go on sharing it.
    shared = device is CPU and link_of(x).storage.has_plain_alias
    if not shared and is_array(data):
        data = device.download(data)[...]
    return _restored, (data, device.name, is_scalar(x), shared, role, leaf)


@permanent("_uploaded")
def _uploaded(host: Any, device: str) -> Any:
    """Put unpickled data on its original device, or on the current GPU if that one is absent."""
    return named(device if is_available(device) else device.partition(":")[0]).upload(host)


@permanent("_restored")
def _restored(
    host: Any, device: str, scalar: bool, shared: bool, role: Role | None, leaf: bool
) -> Any:
    x = wrap(_uploaded(host, device))
    if scalar and device != CPU.name:
        x.__class__ = CLASSES[DEVICE_SCALAR]
    set_requires_grad(x, leaf)
    if shared or role:
        link_of(x).storage.has_plain_alias, link_of(x).role = shared, role
    return x
