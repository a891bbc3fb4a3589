"""Translates random draws. The program calls the real generator, and logs what that returns."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.loops import arrays, library_calls
from npgrad.compiler.loops.examples import Call
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    Array,
    Constant,
    Number,
    Object,
    Result,
    Symbol,
    Unsupported,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.callbacks import EffectCall, Log, NumPyCall
from npgrad.compiler.native.program import DRAWS, SAMPLERS, Control
from npgrad.core.values import SCALAR_TYPES

# These methods are rewritten as functions of a standard draw, so that they can be differentiated
# with respect to their parameters.
_OF_NUMPY = {name: name for name in ("normal", "lognormal", "uniform", "exponential")}
_OF_PYTHON = {"gauss": "gauss", "expovariate": "expovariate", "uniform": "plain_uniform"}
# Without arguments, each of these gives a Python float.
_SAMPLERS = {
    "random",
    "random_sample",
    "rand",
    "randn",
    "standard_normal",
    "standard_exponential",
    "gauss",
}
_NO_DRAWS = {"seed", "shuffle", "spawn", "setstate", "set_state", "getstate", "get_state"}


def draw(
    t: Translation,
    generator: Object,
    name: str,
    args: Sequence[Symbol],
    keywords: Mapping[str, Symbol],
) -> Result:
    known = (np.random.Generator, np.random.RandomState, random.Random)
    if (
        generator.kind not in known
        or generator.source is None
        or name in _NO_DRAWS
        or "out" in keywords
        or name[0] == "_"
    ):
        raise Unsupported(f"it calls .{name}() of a random generator")
    stand_in = (_OF_PYTHON if generator.kind is random.Random else _OF_NUMPY).get(name)
    if stand_in and (args or keywords or name != "gauss"):
        return t.stand_in(stand_in, generator, *args, **keywords)
    sources = t.interface.generators
    if generator.source not in sources:
        sources.append(generator.source)
    if (
        name in _SAMPLERS
        and not keywords
        and all(isinstance(x, Constant) and x.value is None for x in args)
    ):
        return _sample(t, (sources.index(generator.source), name))
    described, leaves = library_calls.describe(t, None, args, keywords)
    fn = partial(_draw, sources.index(generator.source), name, described)
    spare = [copy.deepcopy(t.surroundings[source]) for source in sources]
    examples = [_example_of(fn, spare, leaves, i) for i in (0, 1)]
    if type(examples[0]) not in SCALAR_TYPES and type(examples[0]) is not np.ndarray:
        raise Unsupported(f".{name}() of a random generator returns a {type(examples[0]).__name__}")
    shape = [p if p == q else None for p, q in zip(*map(np.shape, examples), strict=True)]
    for x in leaves:
        library_calls.assume_constant_here(t, x)
    place, get = library_calls.expect_result(t, np.result_type(examples[0]), shape)
    views, words = library_calls.pass_arguments(t, leaves)
    t.b.call(EffectCall(NumPyCall(fn, views, [place])), words)
    if type(examples[0]) is np.ndarray:
        return arrays.stored(arrays.copy(t, get()))
    return t.number(elements.load(t.b, get().buffer, 0), type(examples[0]))


def _sample(t: Translation, sampler: tuple[int, str]) -> Number:
    """Draw one float. The program calls the generator's method directly, with no Python frame."""
    b, samplers = t.b, t.interface.samplers
    samplers += [sampler] * (sampler not in samplers)
    number, count = samplers.index(sampler) + 1, b.load(t.control, int(Control.DRAWN))
    at = b.op("mul", count, 2)
    with b.when(b.op("le", b.load(t.control, int(Control.LOGGED)), count)):
        t.guard(
            b.op("eq", b.load(t.control, int(Control.LOGGED)), -1),
            "it draws more random numbers when it is run again",
        )
        b.reserve(DRAWS, b.op("add", at, 2))
        b.store(DRAWS, at, b.effect("sample", [b.load(SAMPLERS, number)], None, "f"))
        b.store(DRAWS, b.op("add", at, 1), float(number))
    t.guard(
        b.test("np.equal", b.load(DRAWS, b.op("add", at, 1)), float(number)),
        "it draws random numbers in another order when it is run again",
    )
    b.store(t.control, int(Control.DRAWN), b.op("add", count, 1))
    return t.number(b.load(DRAWS, at), float)


def _draw(
    position: int, name: str, described: Call, generators: Sequence[Any], *leaves: Any
) -> Any:
    args, keywords = described.arguments(leaves)
    return getattr(generators[position], name)(*args, **keywords)


def _example_of(
    fn: Any, generators: Sequence[Any], leaves: Sequence[Number | Array], i: int
) -> Any:
    def example(x: Number | Array) -> Any:
        if isinstance(x, Number):
            return x.dtype.type(5 + i if x.dtype.kind in "iu" else 0.5).item()
        shape = [n.value if n.value is not None else 5 + i for n in x.shape]
        return np.full(shape, 1 / max(shape[-1:] + [1]) if x.dtype.kind == "f" else 1, x.dtype)

    try:
        return fn(generators, *map(example, leaves))
    except Exception as error:  # noqa: BLE001 - the loop then leaves this draw to Python.
        raise Unsupported(f"a random draw raises {type(error).__name__}") from None


def save(generators: Sequence[Any]) -> list[Any]:
    return [
        x.bit_generator.state
        if isinstance(x, np.random.Generator)
        else x.getstate()
        if isinstance(x, random.Random)
        else x.get_state(legacy=False)
        for x in generators
    ]


def rewind(
    generators: Sequence[Any], states: Sequence[Any], samplers: Sequence[tuple[int, str]]
) -> Log:
    """Restore the generators' states and return a new log, so that a run repeats its draws."""
    for x, state in zip(generators, states, strict=True):
        if isinstance(x, np.random.Generator):
            x.bit_generator.state = state
        else:
            (x.setstate if isinstance(x, random.Random) else x.set_state)(state)
    return Log(generators, samplers=[getattr(generators[i], name) for i, name in samplers])
