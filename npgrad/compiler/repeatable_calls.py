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
    types: list[Type]  # Of its inputs.
    variant: Variant | None  # None if the function itself ran.


def call_repeatably(
    choices: Choices,
    function: object,
    inputs: list[Any],
    serve: Callable[[], tuple[Any, Variant | None]],
    repeat: Callable[[Variant | None, list[Any]], Any],
) -> Any:
    """``serve`` a call and log the variant that it took, or ``repeat`` it from the log.

    A repeated variant takes what is outside the function to be as it was then.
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
    while choices.calls and choices.calls[-1].start < start:  # Those that this call has made.
        choices.calls.pop()
    # After the call, since what a work array held before does not matter.
    constants = [x for x in inputs if not is_differentiated(resolve(x, depth=0))]
    choices.calls.append(CompiledCall(start, next_order(), sum(map(checksum, constants))))
    return result
