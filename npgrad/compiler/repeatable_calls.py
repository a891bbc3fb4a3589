"""Calls of a compiled function inside ``checkpoint``, which compares two runs bit by bit.

Compiled code rounds differently, so the second run has to replay exactly where the first one did.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.ir.graph import Type
from npgrad.compiler.variants import Variant
from npgrad.core.context import Choices, CompiledCall, context
from npgrad.core.tape import next_order
from npgrad.core.values import checksum, is_differentiated, raw


class _Choice(NamedTuple):
    function: object
    types: list[Type]  # The types of its inputs.
    variant: Variant | None  # None if the function itself ran.


def call_repeatably(
    choices: Choices,
    function: object,
    inputs: list[Any],
    serve: Callable[[], tuple[Any, Variant | None]],
    repeat: Callable[[Variant | None, list[Any]], Any],
) -> Any:
    """Run a call by ``serve`` and log the variant it used, or ``repeat`` the logged variant.

    A repeated variant does not check the globals and attributes that the function reads. It assumes
    that they are as they were in the first run.
    """
    position, made, start = choices.position, choices.made, next_order()
    choices.position += 1
    types = [Type.of(raw(x)) for x in inputs]
    earlier = made[position] if position < len(made) else None
    if isinstance(earlier, _Choice) and earlier.function is function:
        is_traced = context.trace is not None and any(map(context.trace.node_of, inputs))
        result = repeat(
            earlier.variant if types == earlier.types and not is_traced else None, inputs
        )
    else:
        made += [None] * (position + 1 - len(made))
        result, variant = serve()
        made[position] = _Choice(function, types, variant)
    while choices.calls and choices.calls[-1].start < start:  # Drop the calls nested in this one.
        choices.calls.pop()
    # The checksum is taken after the call, since the earlier contents of a work array do not
    # matter.
    constants = [x for x in inputs if not is_differentiated(resolve(x, depth=0))]
    choices.calls.append(CompiledCall(start, next_order(), sum(map(checksum, constants))))
    return result
