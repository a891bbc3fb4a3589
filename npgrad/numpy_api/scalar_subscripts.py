"""A ctypes patch that lets tracked scalars be indexed without being sequences."""

from __future__ import annotations

import ctypes


def make_subscript_only(cls: type) -> None:
    """Make ``cls`` indexable but not a sequence, as NumPy's scalar types are.

    Defining ``__getitem__`` for ``x[None]`` also fills the type's ``sq_item`` slot, and Python has
    no way to clear it. With that slot filled, ``np.iterable`` is true, and NumPy replaces npgrad's
    error for ``out[0] = x[0]`` with its own.
    """
    word = ctypes.sizeof(ctypes.c_void_p)
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    sq_item = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cls, 44)
    tp_as_sequence = ctypes.c_void_p.from_address(id(cls) + object.__basicsize__ + 11 * word).value
    if tp_as_sequence and id(cls) < tp_as_sequence < id(cls) + type.__basicsize__:
        slot = ctypes.c_void_p.from_address(tp_as_sequence + 3 * word)
        if slot.value == sq_item:
            slot.value = None
