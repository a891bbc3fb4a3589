"""``explain``: how a function is differentiated, what that costs, and whether it is right."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from npgrad.compiler.jit import Compiled
from npgrad.compiler.loop_report import Cause, LoopRecord, recording_loops
from npgrad.core.context import context
from npgrad.core.parts import numbers_of
from npgrad.core.pytree import flatten, map_leaves, unflatten
from npgrad.core.values import Value, as_plain
from npgrad.errors import GradientWarning, describe_site, function_name
from npgrad.transforms.gradients import Transformed, value_and_grad

_MIN_LISTED = 16  # Iterations of a loop that is not compiled.
_STEPS = (1e-6, 1e-4, 1e-8, 1e-2, 1e-3)  # Relative to each element. The last two are for float32.
_TOLERANCE = 1e-4
_REPEATS = 3  # Calls after the first, as long as they take less than a second in all.


@dataclass(frozen=True)
class Explanation:
    """The report of ``explain``. ``str`` gives its text."""

    _text: str

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def explain(f: Callable[..., Any], *args: Any) -> Explanation:
    """Report why the gradient of a function is slow, and whether it is right.

    The report gives each hot loop by file and line, whether it was compiled and if not why, what
    `jit` would do, the cost of a gradient beside that of the plain run, and whether a finite
    difference agrees with the gradient. To find that out, `f` is called about fifteen times.

    Parameters
    ----------
    f : callable
        Is differentiated in its first argument. If it returns arrays, their elements are added
        up with fixed weights. It may also be the result of `grad`, `jit` or their kin.
    *args
        The arguments of one typical call.

    Returns
    -------
    Explanation
        ``print`` it, or take ``str`` of it.

    Examples
    --------
    >>> import numpy as np, npgrad
    >>> def decay(rate):
    ...     level = 1.0
    ...     for _ in range(10_000):
    ...         level -= 1e-4 * rate * level
    ...     return level
    >>> "compiled" in str(npgrad.explain(decay, 0.5))
    True
    """
    if not callable(f) or not args:
        raise TypeError("explain needs a function and its arguments, as in explain(loss, x)")
    chosen, has_aux = (0,), False
    while isinstance(f, Compiled | Transformed):
        chosen, has_aux = getattr(f, "_argnums", chosen), getattr(f, "_has_aux", has_aux)
        f = f._f
    loss = _Loss(f, has_aux)
    plain = _Timing(loss, args, repeats=1)
    lines = [f"npgrad.explain({function_name(f)})", ""]
    gradient = value_and_grad(loss, chosen)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            eager = _Timing(gradient, args)
            with recording_loops() as loops:
                gradient(*_copied(args))
    except Exception as error:  # noqa: BLE001 - the report is the place for it.
        return Explanation(
            "\n".join([*lines, f"The gradient raises {type(error).__name__}: {error}"])
        )
    verdict, compiled = _under_jit(gradient, args)
    costs = [f"the plain run takes {_duration(plain.best)}", eager.beside(plain, "a gradient")]
    costs += [compiled.beside(plain, "a gradient under jit")] if compiled else []
    caveats = [str(x.message) for x in caught if issubclass(x.category, GradientWarning)]
    sections = {
        "Loops": [line for record in loops.values() for line in _describe(record)]
        or ["no loop runs often enough to matter"],
        "jit": [verdict],
        "Cost": costs,
        "Check": [_check(loss, args, chosen, eager.result[1]), *dict.fromkeys(caveats)],
    }
    for title, entries in sections.items():
        lines += [title, *(f"  {entry}" for entry in entries), ""]
    return Explanation("\n".join(lines[:-1]))


class _Loss:
    """A function's result as one real number."""

    def __init__(self, f: Callable[..., Any], has_aux: bool) -> None:
        self._f, self._has_aux = f, has_aux

    def _reachable(self) -> tuple[Any, ...]:
        return (self._f,)

    def __call__(self, *args: Any) -> Any:
        capture = context.capture
        result = capture.resolve(capture.call(self._f, *args)) if capture else self._f(*args)
        leaves = flatten(numbers_of(result[0] if self._has_aux else result))[0]
        total = 0.0
        for y in (y for y in leaves if not isinstance(y, str | None)):
            weights = 1 + np.sin(np.arange(np.size(y))).reshape(np.shape(y)) / 2
            total = total + np.sum((np.real(y) + np.imag(y) / 2) * weights)
        return total


def _copied(args: Sequence[Any]) -> Any:
    """The function may write to its arguments."""
    return map_leaves(lambda x: copy.copy(x) if isinstance(x, np.ndarray) else x, tuple(args))


class _Timing:
    def __init__(self, f: Callable[..., Any], args: Sequence[Any], repeats: int = _REPEATS) -> None:
        times: list[float] = []
        while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < 1):
            given, start = _copied(args), perf_counter()
            self.result = f(*given)
            times.append(perf_counter() - start)
        self.first, self.best = times[0], min(times[1:])

    def beside(self, plain: _Timing, what: str) -> str:
        ratio = float(f"{self.best / plain.best:.2g}")
        return (
            f"{what} takes {_duration(self.best)}, {ratio:g} times the plain run "
            f"(the first call took {_duration(self.first)})"
        )


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _cause(cause: Cause) -> str:
    text, site = cause
    return f"{text} ({describe_site(site)})" if site else text


def _describe(record: LoopRecord) -> Iterator[str]:
    place, total = describe_site(record.place), record.native + record.python
    if record.native:
        yield f"{place}: compiled; {record.native:,} of {total:,} iterations ran natively"
    elif total < _MIN_LISTED:
        return
    elif record.obstacle or record.stops:
        cause = record.obstacle or record.stops.most_common(1)[0][0]
        yield f"{place}: not compiled, because {_cause(cause)}; {total:,} iterations ran in Python"
        return
    else:
        yield f"{place}: not compiled, because it does too little work at a time for that to pay"
    for inner in record.inner_loops:
        yield f"{describe_site(inner)}: compiled, as part of the loop at {place}"
    for cause, count in record.stops.most_common():
        yield f"  Python took over {count:,} time{'s' * (count > 1)}, because {_cause(cause)}"
    if record.obstacle:
        yield f"  some ran in Python, because {_cause(record.obstacle)}"
    for name, site in record.callbacks.items():
        yield f"  {_cause((name, site))} has no native code, and is called from the loop"


def _under_jit(gradient: Callable[..., Any], args: Sequence[Any]) -> tuple[str, _Timing | None]:
    compiled = Compiled(gradient, strict=False, quiet=True)
    with warnings.catch_warnings(action="ignore"):
        timing = _Timing(compiled, args, _REPEATS + 1)
    stats = compiled.stats()
    if obstacle := compiled._outermost.obstacle:
        return f"jit would run it uncompiled: {obstacle}", None
    if not stats.replays:
        return f"jit would not replay it: {[*stats.reasons][-1]}", None
    return "jit would trace it once and then replay it", timing


def _check(loss: _Loss, args: Sequence[Any], chosen: Sequence[int], gradients: Any) -> str:
    """Compare the slope along one direction with differences of the plain function."""
    rng = np.random.default_rng(0)
    leaves, tree = flatten(tuple(args[i] for i in chosen))
    slope, directions = 0.0, dict[int, Any]()
    for i, (x, g) in enumerate(zip(leaves, flatten(gradients)[0], strict=True)):
        data = np.asarray(as_plain(x) if isinstance(x, Value) else x)
        if g is not None and data.dtype.kind in (
            "fc" if type(x) is int and len(leaves) > 1 else "fciu"
        ):
            size = np.where(data == 0, np.max(np.abs(data), initial=0) or 1, np.abs(data))
            directions[i] = (
                size * rng.uniform(0.5, 1, data.shape) * rng.choice([-1, 1], data.shape)
            )[()]
            slope += float(
                np.sum(
                    np.real(np.asarray(as_plain(g) if isinstance(g, Value) else g)) * directions[i]
                )
            )

    def moved(step: float) -> float:
        given = [x + step * directions[i] if i in directions else x for i, x in enumerate(leaves)]
        changed = dict(zip([i % len(args) for i in chosen], unflatten(tree, given), strict=True))
        return float(as_plain(loss(*_copied([changed.get(i, x) for i, x in enumerate(args)]))))

    if (value := moved(0)) != moved(0):
        return "the function gives another result at each call, so a finite difference cannot tell"
    estimates = []
    for step in _STEPS:
        try:
            estimates.append((moved(step) - moved(-step)) / (2 * step))
        except (ArithmeticError, ValueError):  # The step has left the function's domain.
            continue
        rounding = 1e-15 * abs(value) / step if step > 1e-7 else 0.0
        if abs(estimates[-1] - slope) <= _TOLERANCE * abs(slope) + rounding:
            both = f"{estimates[-1]:.6g} and {slope:.6g}"
            return f"a finite difference agrees with the gradient ({both})"
    if not estimates:
        return "the function raises beside this point, so a finite difference cannot tell"
    return (
        f"a finite difference DISAGREES with the gradient: along one direction it gives "
        f"{estimates[0]:.6g}, and the gradient {slope:.6g}. Look for a jump, a search that stops "
        "at a tolerance, or a number that goes through text or an int."
    )
