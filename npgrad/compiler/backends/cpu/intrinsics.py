"""The few operations that kernels need beyond numba's own."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

SCRATCH_BYTES = 8 * 520  # One block of float64, padded so that rows do not share cache sets.
_WORD = ir.IntType(64)


def _tag(builder: Any, slot: int) -> Any:
    """Tells LLVM that accesses to different slots never overlap, so that it can vectorise."""
    module = builder.module
    root = module.add_metadata([ir.MetaDataString(module, "npgrad")])
    kind = module.add_metadata([ir.MetaDataString(module, f"slot{slot}"), root, _WORD(0)])
    return module.add_metadata([kind, kind, _WORD(0)])


def _element(context: Any, builder: Any, dtype: Any, address: Any, index: Any) -> Any:
    return builder.gep(
        builder.inttoptr(address, context.get_data_type(dtype).as_pointer()), [index]
    )


@intrinsic(prefer_literal=True)
def load(typing: Any, kind: Any, address: Any, index: Any, slot: Any) -> Any:
    """``address[index]``, for elements of the NumPy scalar type ``kind``."""
    dtype = kind.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_element(context, builder, dtype, args[1], args[2]))
        value.set_metadata("tbaa", _tag(builder, slot.literal_value))
        return context.data_model_manager[dtype].from_data(builder, value)

    return dtype(kind, types.int64, types.int64, slot), generate


@intrinsic(prefer_literal=True)
def store(typing: Any, value: Any, address: Any, index: Any, slot: Any) -> Any:
    """``address[index] = value``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.data_model_manager[value].as_data(builder, args[0])
        stored = builder.store(data, _element(context, builder, value, args[1], args[2]))
        stored.set_metadata("tbaa", _tag(builder, slot.literal_value))
        return context.get_dummy_value()

    return types.none(value, types.int64, types.int64, slot), generate


@intrinsic
def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """``a if condition else b``, without a branch."""
    return a(types.boolean, a, a), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def accumulate(typing: Any, total: Any, term: Any) -> Any:
    """An addition that may be reordered, which lets a sum vectorise. Nothing else may be."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc",))

    return types.float64(types.float64, types.float64), generate


@intrinsic
def scratch(typing: Any) -> Any:
    """The address of a row on the stack that holds one block."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = cgutils.alloca_once(builder, ir.IntType(8), size=SCRATCH_BYTES)
        row.align = 64
        return builder.ptrtoint(row, _WORD)

    return types.int64(), generate


@intrinsic
def call_loop(typing: Any, function: Any, data: Any, length: Any, rows: Any, steps: Any) -> Any:
    """Call a ufunc's inner loop on rows with these byte steps, the result's last."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tables = [cgutils.alloca_once_value(builder, args[i]) for i in (3, 2, 4)]
        pointers = [builder.bitcast(table, cgutils.voidptr_t) for table in tables]
        loop = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * 4).as_pointer()
        extra = builder.inttoptr(args[1], cgutils.voidptr_t)
        builder.call(builder.inttoptr(args[0], loop), [*pointers, extra])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, length, rows, steps), generate
