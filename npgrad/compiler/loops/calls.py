"""Calls of everything but Python functions: built-ins, classes, methods and libraries."""

from __future__ import annotations

import bisect
import cmath
import functools
import heapq
import inspect
import itertools
import math
import numbers
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from npgrad.capture import known_callees
from npgrad.capture.call_hooks import REPLACED
from npgrad.capture.entered_functions import special_method
from npgrad.capture.hook_support import GENERATORS
from npgrad.compiler.loops import (
    arrays,
    attributes,
    draws,
    indexing,
    inputs,
    iterators,
    library_calls,
    mappings,
    operators,
    reductions,
    scalars,
    sequences,
    stand_ins,
)
from npgrad.compiler.loops.float_errors import ErrorState
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    FACTORY,
    NONE,
    UNBOUND,
    Array,
    Constant,
    Function,
    Invoke,
    Method,
    Number,
    Object,
    Result,
    Symbol,
    Then,
    Tuple,
    Unsupported,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import FLOAT64, INT64
from npgrad.core import registry
from npgrad.errors import function_name

Keywords = Mapping[str, Symbol]
Handler = Callable[..., Result | None]  # It gives ``None`` to leave a call to the library.
HANDLERS: dict[Any, Handler] = {}
STAND_INS = {
    sum: "sum_", any: "any_", all: "all_", divmod: "divmod_", filter: "filter_", math.fsum: "fsum",
    math.prod: "prod", math.dist: "dist", math.isclose: "isclose", functools.reduce: "reduce",
    itertools.chain: "chain", itertools.count: "count", itertools.pairwise: "pairwise",
    itertools.product: "product", itertools.combinations: "combinations", np.ndindex: "ndindex",
    np.fromiter: "fromiter", bisect.bisect_left: "bisect_left", bisect.bisect_right: "bisect_right",
    heapq.heappush: "heappush", heapq.heappop: "heappop", sorted: "sorted_",
}  # fmt: skip


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    """Register a handler, which takes the translation and then the arguments of the call."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _attempt(
    handler: Handler, t: Translation, args: Sequence[Any], keywords: Keywords
) -> Result | None:
    try:
        _signature(handler).bind(t, *args, **keywords)
    except TypeError:
        return None
    return handler(t, *args, **keywords)


_signature = functools.cache(inspect.signature)


def call(t: Translation, f: Symbol, args: Sequence[Symbol], keywords: Keywords) -> Result:
    if isinstance(f, Method):
        if isinstance(f.function, Constant) and type(f.function.value) is str:
            return _method(t, f.this, f.function.value, args, keywords)
        return Invoke(f.function, [f.this, *args], keywords)
    if isinstance(f, Tuple) and f.kind is functools.partial:
        function, given, named = f.items
        return Invoke(
            function,
            [*sequences.all_items(t, given), *args],
            mappings.items(t, named) | dict(keywords),
        )
    if method := attributes.special(t, f, "__call__"):
        return Invoke(method, [f, *args], keywords)
    if isinstance(f, Constant) and type(f.value) is ErrorState:  # Its __enter__ or its __exit__.
        return NONE
    if not isinstance(f, Constant) or not callable(f.value):
        raise Unsupported(f"it calls {sequences.describe(f)}")
    function = f.value
    if function in (int, float) and not args and not keywords:
        return t.literal(function())
    if (
        function in HANDLERS
        and (result := _attempt(HANDLERS[function], t, args, keywords)) is not None
    ):
        return result
    if function in STAND_INS:
        return t.stand_in(STAND_INS[function], *args, **keywords)
    if type(function) is FunctionType and function.__globals__ is vars(stand_ins):
        defaults = mappings.as_symbol(t, function.__defaults__ or ())
        named = t.new(
            dict,
            {name: mappings.as_symbol(t, x) for name, x in (function.__kwdefaults__ or {}).items()},
        )
        return Invoke(
            Function(function.__code__, Constant(function.__globals__), (), defaults, named),
            args,
            keywords,
        )
    if known_callees.is_python_class(function) or function is SimpleNamespace:
        return _construct(t, function, args, keywords)
    if not _is_pure(function):
        raise Unsupported(f"it calls {function_name(function)}")
    return _library(t, function, args, keywords)


def _is_pure(f: Any) -> bool:
    if id(getattr(f, "__func__", f)) in REPLACED:
        return False
    if isinstance(f, np.ufunc) or isinstance(getattr(f, "__self__", None), np.ufunc):
        return not getattr(f, "__self__", f).__name__.endswith("(vectorized)")
    module = known_callees.module_of(f.__func__ if type(f) is MethodType else f)
    if (
        known_callees.side_effect(f.__func__ if type(f) is MethodType else f) is not None
        or "random" in module
    ):
        return False
    if (
        registry.lookup(f) is not None
        or module in ("math", "cmath")
        or f in (np.finfo, np.iinfo, np.dtype)
    ):
        return True
    function = getattr(f, "__func__", f)
    may_draw = type(function) is FunctionType and known_callees.may_draw(function)
    is_numerical = module.startswith(
        (
            "scipy.special",
            "scipy.stats",
            "scipy.linalg",
            "numpy.lib",
            "numpy.polynomial",
            "numpy._core.numeric",
            "numpy._core.shape_base",
        )
    )
    return (is_numerical and not may_draw and not f.__name__.startswith("set")) or (
        isinstance(f, type) and issubclass(f, np.generic)
    )


def _library(t: Translation, f: Any, args: Sequence[Symbol], keywords: Keywords) -> Result:
    keywords = dict(keywords)
    if type(f) is np.ufunc and f.nout == 1 and len(args) == f.nin + 1:
        *args, keywords["out"] = args
    out = keywords.get("out", NONE)
    if "where" not in keywords and isinstance(out, Array):
        del keywords["out"]
        return operators.write_into(t, out, _library(t, f, args, keywords))  # type: ignore[arg-type]
    if type(f) is np.ufunc and len(args) == f.nin and not keywords:
        return operators.elementwise(t, f, [sequences.as_numeric(t, x) for x in args])
    return library_calls.call(t, f, args, keywords)


def _construct(t: Translation, cls: Any, args: Sequence[Symbol], keywords: Keywords) -> Result:
    if cls is SimpleNamespace and not args:
        return t.new(cls, {name: arrays.stored(x) for name, x in keywords.items()})
    if (
        issubclass(cls, tuple)
        and hasattr(cls, "_fields")
        and special_method(cls, "__new__").__func__.__code__.co_name == "<lambda>"
    ):
        given = {
            name: mappings.as_symbol(t, x)
            for name, x in cls._field_defaults.items()
            if isinstance(x, numbers.Number | str | None)
        }
        positional = dict(zip(cls._fields, args, strict=False))
        given |= positional | dict(keywords)
        if (
            given.keys() == set(cls._fields)
            and len(args) <= len(cls._fields)
            and positional.keys().isdisjoint(keywords)
        ):
            return Tuple(tuple(arrays.stored(given[name]) for name in cls._fields), cls)
    is_plain = cls.__new__ is object.__new__ and type(cls).__call__ is type.__call__
    if (
        is_plain
        and attributes.is_instance(Object(cls))
        and not hasattr(cls, "__del__")
        and not inspect.isabstract(cls)
    ):
        return t.stand_in("construct", Constant(cls), *args, **keywords)
    raise Unsupported(f"it makes a {cls.__name__}")


@handles(stand_ins.instance_of)
def _instance_of(t: Translation, cls: Constant) -> Result:
    return t.new(cls.value, {})


@handles(object.__init__)
def _object_init(t: Translation, this: Symbol) -> Result:
    return NONE


def _method(
    t: Translation, this: Symbol, name: str, args: Sequence[Symbol], keywords: Keywords
) -> Result:
    if isinstance(this, Number | Array):
        handler = _ARRAY_METHODS.get(name) if isinstance(this, Array) else None
        result = handler and _attempt(handler, t, [this, *args], keywords)
        if result is None and name in ("resize", "setflags", "tofile", "dump", "view", "byteswap"):
            raise Unsupported(f"it calls {name} of an array")
        return result or library_calls.call(t, name, [this, *args], keywords)
    if isinstance(this, Object) and issubclass(this.kind, GENERATORS):
        return draws.draw(t, this, name, args, keywords)
    table = (
        _DICT_METHODS
        if mappings.is_mapping(this)
        else _LIST_METHODS
        if isinstance(this, Object) and this.kind in (list, deque)
        else {}
    )
    if name == "_replace" and isinstance(this, Tuple) and not args:
        return _construct(
            t, this.kind, [], dict(zip(this.kind._fields, this.items, strict=True)) | dict(keywords)
        )  # type: ignore[attr-defined]
    if name in table and (result := _attempt(table[name], t, [this, *args], keywords)) is not None:
        return result
    raise Unsupported(f"it calls {name} of {sequences.describe(this)}")


def _done(*ignored: Any) -> Symbol:
    return NONE


def _rearranged(t: Translation, x: Object, change: Callable[[Any], Any]) -> Symbol | None:
    if (items := sequences.known_items(t, x)) is None:
        return None
    changed = list(items) if x.kind is list else deque(items, sequences.limit_of(t, x))
    try:
        change(changed)
    except IndexError:
        return None
    return _done(sequences.replace_items(t, x, list(changed)))  # type: ignore[func-returns-value]


def _insert(t: Translation, x: Object, index: Symbol, item: Symbol, /) -> Symbol | None:
    at = scalars.as_index(t, index).value
    return None if at is None else _rearranged(t, x, lambda items: items.insert(at, item))


def _rotate(t: Translation, x: Object, count: Symbol | None = None, /) -> Symbol | None:
    steps = scalars.as_index(t, count).value if count else 1
    return None if steps is None else _rearranged(t, x, lambda items: items.rotate(steps))


_LIST_METHODS: dict[str, Any] = {
    "append": lambda t, x, item, /: _done(sequences.append(t, x, item)),
    "extend": lambda t, x, items, /: None if x is items else t.stand_in("extend", x, items),
    "pop": lambda t, x, index=None, /: sequences.pop(
        t, x, scalars.as_index(t, index) if index else t.b.constant(-1)
    ),
    "popleft": lambda t, x, /: sequences.pop(t, x, t.b.constant(0)),
    "appendleft": lambda t, x, item, /: _rearranged(t, x, lambda items: items.appendleft(item)),
    "reverse": lambda t, x, /: _rearranged(t, x, lambda items: items.reverse()),
    "clear": lambda t, x, /: _rearranged(t, x, lambda items: items.clear()),
    "insert": _insert,
    "rotate": _rotate,
    "copy": lambda t, x, /: _list(t, x) if x.kind is list else None,
}


def _dict_get(t: Translation, x: Any, key: Symbol, default: Symbol = NONE, /) -> Result:
    return Then(
        lambda: mappings.get(t, x, mappings.key_of(key)),
        lambda found, held: held[0] if found is UNBOUND else found,
        [default],
    )


def _dict_update(t: Translation, x: Any, other: Symbol | None = None, /, **named: Symbol) -> Result:
    for key, value in ((mappings.items(t, other) if other else {}) | named).items():
        mappings.set_(t, x, key, value)
    return NONE


@handles(dict)
def _dict(t: Translation, other: Symbol | None = None, /, **named: Symbol) -> Result:
    made = t.new(dict, {})
    if other is None or mappings.is_mapping(other):
        _dict_update(t, made, other, **named)
        return made
    return t.stand_in("dict_of", other, t.new(dict, dict(named)))


_DICT_METHODS: dict[str, Any] = {
    "get": _dict_get,
    "update": _dict_update,
    "copy": lambda t, x, /: _dict(t, x) if x.kind is dict else None,
    "keys": lambda t, x, /: mappings.as_symbol(t, tuple(mappings.keys(t, x))),
    "values": lambda t, x, /: Tuple(tuple(mappings.items(t, x).values())),
    "items": lambda t, x, /: Tuple(
        tuple(
            Tuple((mappings.as_symbol(t, key), value))
            for key, value in mappings.items(t, x).items()
        )
    ),
}


@handles(defaultdict)
def _defaultdict(t: Translation, factory: Symbol, /) -> Result:
    return t.new(defaultdict, {FACTORY: factory})


@handles(len)
def _len(t: Translation, x: Symbol, /) -> Result:
    return operators.length(t, x)


@handles(range)
def _range(
    t: Translation, first: Symbol, second: Symbol | None = None, step: Symbol | None = None, /
) -> Result:
    bounds = (
        (first, second, step or t.integer(1)) if second else (t.integer(0), first, t.integer(1))
    )
    return Tuple(tuple(t.integer(indexing.as_integer(t, x)) for x in bounds), range)


@handles(slice)
def _slice(
    t: Translation, first: Symbol, second: Symbol | None = None, step: Symbol = NONE, /
) -> Result:
    return Tuple((first, second, step) if second else (NONE, first, NONE), slice)


@handles(iter)
def _iter(t: Translation, x: Symbol, /) -> Result:
    return operators.iterate(t, x)


@handles(next)
def _next(t: Translation, iterator: Symbol, default: Symbol = UNBOUND, /) -> Result:
    def or_default(x: Symbol, held: Sequence[Symbol]) -> Result:
        t.guard(x is not UNBOUND or held[0] is not UNBOUND, "an iterator has no next item")
        return held[0] if x is UNBOUND else x

    return Then(lambda: iterators.advance(t, iterator), or_default, [default])


@handles(reversed)
def _reversed(t: Translation, x: Symbol, /) -> Result | None:
    return iterators.over(t, arrays.stored(x), backward=True) if sequences.is_sequence(x) else None


def _combine(
    t: Translation, kind: type, more: Keywords, given: Sequence[Symbol], count: int = 0
) -> Result:
    """The first ``count`` of the ``given`` are iterators already."""
    if count == len(given):
        return iterators.combined(t, kind, given, **more)

    def go_on(iterator: Symbol, held: Sequence[Symbol]) -> Result:
        parts = [*held[:count], iterator, *held[count + 1 : len(given)]]
        return _combine(t, kind, dict(zip(more, held[len(given) :], strict=True)), parts, count + 1)

    return Then(lambda: operators.iterate(t, given[count]), go_on, [*given, *more.values()])


@handles(zip)
def _zip(t: Translation, *iterables: Symbol, strict: Any = None) -> Result | None:
    if strict is not None and getattr(strict, "value", None) is None:
        return None
    return _combine(t, zip, {"strict": NONE} if strict and strict.value else {}, iterables)


@handles(enumerate)
def _enumerate(t: Translation, iterable: Symbol, start: Symbol | None = None) -> Result:
    return _combine(
        t, enumerate, {"count": t.integer(scalars.as_index(t, start) if start else 0)}, [iterable]
    )


@handles(map)
def _map(t: Translation, function: Symbol, first: Symbol, /, *rest: Symbol) -> Result:
    return _combine(t, map, {"function": function}, [first, *rest])


def _define_combinations(function: Any) -> None:
    @handles(function)
    def combine(t: Translation, *args: Symbol, **keywords: Any) -> Result | None:
        """A few combinations of a few items are listed, so that their loop is unrolled."""
        given = [x.value if isinstance(x, Number) else sequences.known_items(t, x) for x in args]
        counts = {name: getattr(x, "value", None) for name, x in keywords.items()}
        if None in given or None in counts.values():
            return None
        found = list(itertools.islice(function(*given, **counts), inputs.MAX_ITEMS + 1))
        return (
            iterators.over(t, Tuple(tuple(map(Tuple, found))))
            if len(found) <= inputs.MAX_ITEMS
            else None
        )


for _function in itertools.product, itertools.combinations, itertools.permutations:
    _define_combinations(_function)


@handles(list)
def _list(t: Translation, x: Symbol = Tuple(()), /) -> Result:  # noqa: B008
    items = sequences.known_items(t, x)
    return t.stand_in("list_", x) if items is None else sequences.new_list(t, items)


@handles(tuple)
def _tuple(t: Translation, x: Symbol = Tuple(()), /) -> Result:  # noqa: B008
    return (
        Tuple(tuple(sequences.all_items(t, x)))
        if sequences.is_sequence(x)
        else t.stand_in("tuple_", x)
    )


@handles(deque)
def _deque(t: Translation, iterable: Symbol = Tuple(()), maxlen: Symbol = NONE) -> Result:  # noqa: B008
    made = sequences.new_list(t, [], deque, maxlen)
    return Then(lambda: t.stand_in("extend", made, iterable), lambda _, held: held[0], [made])


def _define_extremum(function: Any, comparison: str) -> None:
    @handles(function)
    def extremum(t: Translation, first: Symbol, /, *rest: Symbol, **keywords: Symbol) -> Result:
        xs: Any = [first, *rest]
        if not rest or keywords or not all(isinstance(x, Number | Array) for x in xs):
            return t.stand_in(
                "extremum",
                t.boolean(function is max),
                Tuple(tuple(xs)) if rest else first,
                **keywords,
            )
        if (
            any(isinstance(x, Array) for x in xs)
            or len({family(kind) for x in xs for kind in x.kinds}) > 1
        ):
            return t.stand_in(
                "extremum", t.boolean(function is max), Tuple(tuple(xs)), Constant(stand_ins.itself)
            )
        best = first
        for x in xs[1:]:
            wins = scalars.compute(
                t, registry.lookup(getattr(operator, comparison)), [x, best], notes_ties=False
            )  # type: ignore[list-item]
            best = scalars.select(t, wins.x, x, best)  # type: ignore[arg-type]
        return best


_define_extremum(min, "lt")
_define_extremum(max, "gt")


@handles(abs)
def _abs(t: Translation, x: Symbol, /) -> Result:
    return operators.unary(t, "abs", x)


@handles(bool, operator.truth)
def _bool(t: Translation, x: Symbol, /) -> Result:
    return operators.truth(t, x)


def _define_operator(function: Any, name: str) -> None:
    handles(function)(lambda t, a, b, /: operators.binary(t, name, a, b))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lt le gt ge eq ne".split():
    _define_operator(getattr(operator, f"__{_name}__"), _name)
_define_operator(pow, "pow")
handles(operator.neg)(lambda t, x, /: operators.unary(t, "neg", x))
handles(operator.getitem)(lambda t, x, index, /: operators.subscript(t, x, index))
handles(operator.index)(lambda t, x, /: t.integer(indexing.as_integer(t, x)))


def _real(t: Translation, x: Symbol) -> Number:
    if not isinstance(x, Number | Array) or x.dtype.kind == "c" or getattr(x, "ndim", 0):
        raise Unsupported(f"it takes {sequences.describe(x)} for a real number")
    return arrays.scalar(t, x)


@handles(float)
def _float(t: Translation, x: Symbol, /) -> Result:
    if method := attributes.special(t, x, "__float__"):
        return t.invoke(method, x)
    if isinstance(x, Constant) and type(x.value) is str:
        try:
            return t.literal(float(x.value))
        except ValueError:
            raise Unsupported("it takes text that is no number for one") from None
    return t.number(elements.convert(t.b, _real(t, x).x, FLOAT64), float)


def _define_rounding(function: Any, ufunc: str) -> None:
    @handles(function)
    def to_int(t: Translation, x: Symbol, /) -> Result:
        value: Any = _real(t, x).x
        value = t.b.apply(ufunc, value) if value.type == "f" else value
        return t.integer(elements.convert(t.b, value, INT64))  # type: ignore[arg-type]


for _function, _name in (
    (int, "trunc"),
    (math.trunc, "trunc"),
    (math.floor, "floor"),
    (math.ceil, "ceil"),
    (round, "rint"),
):
    _define_rounding(_function, f"np.{_name}")


def _define_test(function: Any) -> None:
    @handles(function)
    def test(t: Translation, x: Symbol, /) -> Result | None:
        if not isinstance(x, Number):
            return None
        return t.boolean(scalars.operate(t, f"np.{function.__name__}", x).x)  # type: ignore[arg-type]


for _function in math.isnan, math.isinf, math.isfinite, cmath.isnan, cmath.isinf, cmath.isfinite:
    _define_test(_function)


def _class_of(t: Translation, x: Symbol) -> type:
    if isinstance(x, Number):
        return next(iter(scalars.settled(t, x).kinds))
    if isinstance(x, Array | Constant):
        return np.ndarray if isinstance(x, Array) else type(x.value)
    kind = FunctionType if isinstance(x, Function) else getattr(x, "kind", None)
    if not isinstance(kind, type):
        raise Unsupported(f"it asks for the class of {sequences.describe(x)}")
    return kind


@handles(type)
def _type(t: Translation, x: Symbol, /) -> Result:
    return Constant(_class_of(t, x))


def _classes(x: Symbol) -> Any:
    if not isinstance(x, Tuple | Constant):
        raise Unsupported("isinstance is given something other than classes")
    return tuple(map(_classes, x.items)) if isinstance(x, Tuple) else x.value


@handles(isinstance)
def _isinstance(t: Translation, x: Symbol, classes: Symbol, /) -> Result:
    if not isinstance(x, Number):
        return t.boolean(issubclass(_class_of(t, x), _classes(classes)))
    others = [kind for kind in x.kinds if not issubclass(kind, _classes(classes))]
    return t.boolean(
        t.all_of([t.b.op("not", t.b.op("eq", x.tag, tag_of(kind))) for kind in others])
    )


@handles(callable)
def _callable(t: Translation, x: Symbol, /) -> Result:
    return t.boolean(
        isinstance(x, Method) or special_method(_class_of(t, x), "__call__") is not None
    )


def _name_in(x: Symbol) -> str:
    if not isinstance(x, Constant) or type(x.value) is not str:
        raise Unsupported("the name of an attribute varies")
    return x.value


@handles(getattr)
def _getattr(t: Translation, x: Symbol, name: Symbol, default: Symbol | None = None, /) -> Result:
    return attributes.get(t, x, _name_in(name), default)


@handles(hasattr)
def _hasattr(t: Translation, x: Symbol, name: Symbol, /) -> Result:
    return Then(
        lambda: attributes.get(t, x, _name_in(name), UNBOUND),
        lambda found, _: t.boolean(found is not UNBOUND),
    )


handles(setattr)(lambda t, x, name, value, /: attributes.set_(t, x, _name_in(name), value))
handles(object.__setattr__)(
    lambda t, x, name, value, /: attributes.set_(t, x, _name_in(name), value, directly=True)
)


@handles(super)
def _super(
    t: Translation, cls: Symbol | None = None, this: Symbol | None = None, /
) -> Result | None:
    frame = t.frame
    if cls is None and "__class__" in frame.cells:
        name, cell = frame.flow.first_argument, frame.cells.get(frame.flow.first_argument)
        own = (
            inputs.field(t, t.variables, name)
            if frame is t.state.frames[0] and not cell
            else frame.variables.get(name)
        )
        cls, this = (
            inputs.field(t, frame.cells["__class__"], None),
            inputs.field(t, cell, None) if cell else own,
        )  # type: ignore[arg-type]
    return Tuple((cls, this), super) if cls and this else None


@handles(functools.partial)
def _partial(t: Translation, function: Symbol, /, *args: Symbol, **keywords: Symbol) -> Result:
    return Tuple((function, Tuple(args), t.new(dict, dict(keywords))), functools.partial)


@handles(np.errstate)
def _errstate(t: Translation, **settings: Any) -> Result | None:
    found = tuple(sorted((name, getattr(x, "value", None)) for name, x in settings.items()))
    return Constant(ErrorState(found)) if all(how == "ignore" for _, how in found) else None


def _dtype(x: Symbol, default: Any) -> np.dtype[Any]:
    if not isinstance(x, Constant):
        raise Unsupported("a dtype varies")
    return np.dtype(default if x.value is None else x.value)


def _shape(t: Translation, x: Symbol) -> tuple[Any, ...]:
    lengths = [x] if isinstance(x, Number) else sequences.all_items(t, x)
    return arrays.checked_shape(t, [indexing.as_integer(t, n) for n in lengths])


def _define_creation(function: Any, like: Any, value: int) -> None:
    handles(function)(
        lambda t, shape, dtype=NONE: arrays.filled(t, _dtype(dtype, float), _shape(t, shape), value)
    )

    @handles(like)
    def alike(t: Translation, a: Symbol, dtype: Symbol = NONE) -> Result:
        x = sequences.as_numeric(t, a)
        x = scalars.settled(t, x, floats_only=True) if isinstance(x, Number) else x
        return arrays.filled(t, _dtype(dtype, x.dtype), getattr(x, "shape", ()), value)


_define_creation(np.zeros, np.zeros_like, 0)
_define_creation(np.empty, np.empty_like, 0)
_define_creation(np.ones, np.ones_like, 1)


@handles(np.full)
def _full(t: Translation, shape: Symbol, fill_value: Symbol, dtype: Symbol = NONE) -> Result | None:
    if not isinstance(fill_value, Number):
        return None
    x = scalars.settled(t, fill_value, floats_only=True) if dtype is NONE else fill_value
    value = elements.convert(t.b, x.x, to := _dtype(dtype, x.dtype))
    return arrays.generate(t, to, _shape(t, shape), lambda at: value)


@handles(np.arange)
def _arange(t: Translation, *bounds: Symbol) -> Result | None:
    if not 0 < len(bounds) < 4 or not all(
        isinstance(x, Number) and x.dtype == INT64 for x in bounds
    ):
        return None
    return sequences.as_numeric(t, _range(t, *bounds))  # type: ignore[arg-type]


def _define_conversion(function: Any, copies: bool) -> None:
    @handles(function)
    def convert(t: Translation, object: Symbol, dtype: Symbol = NONE) -> Result:  # noqa: A002
        x = sequences.as_numeric(t, object, is_cast=dtype is not NONE)
        x = (
            scalars.settled(t, x, floats_only=True)
            if isinstance(x, Number) and dtype is NONE
            else x
        )
        to = _dtype(dtype, x.dtype)
        is_kept = isinstance(x, Array) and to == x.dtype and not (copies and x is object)
        return x if is_kept else arrays.copy(t, x, to)


_define_conversion(np.array, copies=True)
_define_conversion(np.asarray, copies=False)
_define_conversion(np.asanyarray, copies=False)


@handles(np.reshape)
def _reshape(t: Translation, a: Symbol, *shape: Symbol) -> Result | None:
    if not isinstance(a, Array) or not shape:
        return None
    lengths = shape if isinstance(shape[0], Number) else sequences.all_items(t, shape[0])
    return arrays.reshape(t, arrays.stored(a), [indexing.as_integer(t, n) for n in lengths])


@handles(np.shape)
def _shape_of(t: Translation, a: Symbol) -> Result:
    return Tuple(tuple(map(t.integer, getattr(sequences.as_numeric(t, a), "shape", ()))))


handles(np.ndim)(lambda t, a: t.integer(getattr(sequences.as_numeric(t, a), "ndim", 0)))
handles(np.isscalar)(
    lambda t, x, /: t.boolean(isinstance(x, Number)) if isinstance(x, Number | Array) else None
)


@handles(np.searchsorted)
def _searchsorted(
    t: Translation, a: Symbol, v: Symbol, side: Any = Constant("left")
) -> Result | None:  # noqa: B008
    knots, x = sequences.as_numeric(t, a), sequences.as_numeric(t, v)
    if (
        getattr(knots, "ndim", 0) != 1
        or "c" in (knots.dtype.kind, x.dtype.kind)
        or getattr(side, "value", 0) not in ("left", "right")
    ):
        return None
    return reductions.search(t, knots, x, strictly=side.value == "left")  # type: ignore[arg-type]


@handles(np.nonzero, np.where)
def _nonzero(t: Translation, a: Symbol) -> Result | None:
    return Tuple(tuple(indexing.true_positions(t, a))) if isinstance(a, Array) and a.ndim else None


@handles(np.flatnonzero)
def _flatnonzero(t: Translation, a: Symbol) -> Result | None:
    return indexing.true_positions(t, a)[0] if isinstance(a, Array) and a.ndim == 1 else None


@handles(np.add.at)
def _add_at(t: Translation, a: Symbol, indices: Symbol, b: Symbol, /) -> Result | None:
    value = sequences.as_numeric(t, b)
    if (
        not isinstance(a, Array)
        or a.dtype.kind not in "fc"
        or a.dtype.itemsize < 8 * a.buffer.width
    ):
        return None
    return _done(
        indexing.write(t, arrays.stored(a), operators.index_items(t, indices), value, "add_to")
    )  # type: ignore[func-returns-value]


@handles(np.copyto)
def _copyto(t: Translation, dst: Symbol, src: Symbol) -> Result:
    return _done(operators.write_into(t, dst, sequences.as_numeric(t, src)))


def _tolist(t: Translation, a: Array, /) -> Result | None:
    return t.stand_in("python_numbers", a) if a.ndim == 1 else None


_ARRAY_METHODS: dict[str, Any] = {
    "copy": lambda t, a, /: arrays.copy(t, a),
    "fill": lambda t, a, x, /: _done(arrays.assign(t, a, x)) if isinstance(x, Number) else None,
    "reshape": _reshape,
    "searchsorted": _searchsorted,
    "nonzero": _nonzero,
    "tolist": _tolist,
}
