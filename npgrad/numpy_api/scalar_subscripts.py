"""Lets the class of tracked scalars be indexed without being a sequence."""

from __future__ import annotations

import ctypes


def make_subscript_only(cls: type) -> None:
    """Keep ``x[None]`` working on scalars without making them sequences, as NumPy's are.

    Python offers no way to say this: ``__getitem__`` fills the sequence slot too. With that slot,
    ``np.iterable`` is true, and NumPy replaces our error for ``out[0] = x[0]`` with its own.
    """
    word = ctypes.sizeof(ctypes.c_void_p)
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    sq_item = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cls, 44)
    tp_as_sequence = ctypes.c_void_p.from_address(id(cls) + object.__basicsize__ + 11 * word).value
    if tp_as_sequence and id(cls) < tp_as_sequence < id(cls) + type.__basicsize__:
        slot = ctypes.c_void_p.from_address(tp_as_sequence + 3 * word)
        if slot.value == sq_item:
            slot.value = None
