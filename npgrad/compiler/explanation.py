"""``npgrad.explain``: reports what makes a gradient slow, and checks it by a finite difference."""

from __future__ import annotations

import copy
import math
import re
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
from npgrad.errors import GradientWarning, describe_site, function_name, is_installed_file
from npgrad.transforms.gradients import Transformed, value_and_grad

_MIN_LISTED = 16  # A loop that is not compiled is listed only if it has this many iterations.
_STEPS = (1e-6, 1e-4, 1e-8, 1e-2, 1e-3)  # Relative to each element. The last two are for float32.
_TOLERANCE = 1e-4
_REPEATS = 3  # Calls after the first, as long as they take less than a second in all.

# What to do about a loop that stays in Python. The first pattern found in the reason applies.
_ADVICE = {
    r"formats a string|% to a string|calls (print|str|repr|format|logging\.\w+)$|of a string": (
        "move printing, logging and work on strings out of the loop, or do it only now and then"
    ),
    r"of a (Root)?Logger": (
        "move logging out of the loop, or do it only now and then, even if its level is off"
    ),
    r"generator yields inside": (
        "if the loop is wrapped in a progress bar such as tqdm, remove that; "
        "otherwise loop over a range, an array or a list"
    ),
    r"interp1d|Spline|Interpolator|PPoly": (
        "evaluate the interpolator at all times before the loop, or use np.interp, which compiles"
    ),
    r"(appends|stores) a view": "store a copy, as in history.append(u[1:].copy())",
    r"array that it also appends": "append a copy, as in history.append(u.copy())",
    r"pandas": "take the columns out as arrays before the loop, as in df['flow'].to_numpy()",
    r"dict whose keys vary": "create the dict before the loop, or use a list or an array",
    r"dict or set key that": "use an int as the key, such as the number of the step",
    r"of a set|builds a set": "use a boolean array, or a dict that is created before the loop",
    r"calls default_rng": "create one generator before the loop, and draw from it in the loop",
    r"wrapped in npgrad": "move the loop inside the wrapped function, or call it unwrapped",
    r"keep changing their types": "give each variable and list item one type in all iterations",
    r"^it calls (?!a SciPy solver)": (
        "make that call once, on whole arrays, before or after the loop, "
        "or write it out with NumPy functions"
    ),
}


@dataclass(frozen=True)
class Explanation:
    """The report that `npgrad.explain` returns. Print it, or call ``str`` on it for the text."""

    _text: str

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def explain(f: Callable[..., Any], *args: Any) -> Explanation:
    """Report what makes the gradient of a function slow, and check that the gradient is right.

    The report has four sections:

    ``Loops``
        Each long Python loop, by file and line, and whether it was compiled to machine code. If
        it was not, the report gives the reason, the line responsible and often some advice.
    ``jit``
        Whether `npgrad.jit` can compile the gradient, and if not, why.
    ``Cost``
        The time of the function itself, of its gradient, and of its gradient under `npgrad.jit`.
    ``Check``
        Whether a finite difference in one random direction agrees with the gradient, followed by
        any `npgrad.GradientWarning` that the gradient gave.

    Parameters
    ----------
    f : callable
        The function to examine. It is differentiated with respect to its first argument. If it
        returns an array, such as residuals, or several results, the report is about a weighted
        sum of their elements. If `f` comes from `npgrad.grad`, `npgrad.jacobian`, `npgrad.jit` or
        a similar function, the report is about the function inside it, with the same
        ``argnums`` and ``has_aux``.
    *args
        The arguments of one typical call of `f`.

    Returns
    -------
    Explanation
        The report. Print it, or call ``str`` on it for the text.

    Raises
    ------
    TypeError
        If `f` is not callable, or no arguments are given.

    See Also
    --------
    npgrad.check_grads : Check derivatives more thoroughly, and raise if they are wrong.
    npgrad.no_compile : Turn off compilation.

    Notes
    -----
    `f` is called about fifteen times. An exception from a plain call of `f` propagates. If only
    the gradient raises, the report shows that exception in place of its sections.

    The wording of the report is meant for people, and may change between versions.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def decay(rate):
    ...     level = 1.0
    ...     for _ in range(10_000):
    ...         level -= 1e-4 * rate * level
    ...     return level
    >>> print(npgrad.explain(decay, 0.5))  # doctest: +ELLIPSIS
    npgrad.explain(decay)
    <BLANKLINE>
    Loops
      ...: compiled; 10,000 of 10,000 iterations ran as machine code
    <BLANKLINE>
    jit
      npgrad.jit can compile the gradient
    <BLANKLINE>
    Cost
      the function itself takes ...
    <BLANKLINE>
    Check
      a finite difference agrees with the gradient (...)
    """
    if not callable(f) or not args:
        raise TypeError("explain needs a function and its arguments, as in explain(loss, x)")
    chosen, has_aux = (0,), False
    while isinstance(f, Compiled | Transformed):
        chosen, has_aux = getattr(f, "_argnums", chosen), getattr(f, "_has_aux", has_aux)
        f = f._f
    loss = _Loss(f, has_aux)
    plain = _Timing(loss, args, repeats=1)
    lines = [f"npgrad.explain({function_name(f)})"]
    if loss.size > 1:
        lines += [
            f"  the function returns {loss.size:,} numbers, "
            "so this report is about the gradient of a weighted sum of them"
        ]
    if len(args) > len(chosen):
        lines += [
            f"  this report is about the derivatives with respect to {_arguments(chosen)} only; "
            "for others, pass npgrad.grad(f, argnums=...) in place of f"
        ]
    lines += [""]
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
    caveats = [str(x.message) for x in caught if issubclass(x.category, GradientWarning)]
    verdict, compiled = _under_jit(gradient, args, warns=bool(caveats))
    costs = [
        f"the function itself takes {_duration(plain.best)}",
        eager.beside(plain, "its gradient"),
    ]
    costs += [compiled.beside(plain, "its gradient under jit")] if compiled else []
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


def _arguments(positions: Sequence[int]) -> str:
    if tuple(positions) == (0,):
        return "the first argument"
    return f"the arguments at positions {', '.join(map(str, positions))}"


class _Loss:
    """Wraps a function so that it returns one real number: a weighted sum of its results."""

    def __init__(self, f: Callable[..., Any], has_aux: bool) -> None:
        self._f, self._has_aux = f, has_aux
        self.size = 0  # The number of elements in the results of the latest plain call.

    def _reachable(self) -> tuple[Any, ...]:
        return (self._f,)

    def __call__(self, *args: Any) -> Any:
        capture = context.capture
        result = capture.resolve(capture.call(self._f, *args)) if capture else self._f(*args)
        leaves = flatten(numbers_of(result[0] if self._has_aux else result))[0]
        numeric, total = [y for y in leaves if not isinstance(y, str | None)], 0.0
        if not capture:  # Under jit, setting an attribute would be a side effect.
            self.size = sum(map(np.size, numeric))
        for y in numeric:
            weights = 1 + np.sin(np.arange(np.size(y))).reshape(np.shape(y)) / 2
            total = total + np.sum((np.real(y) + np.imag(y) / 2) * weights)
        return total


def _copied(args: Sequence[Any]) -> Any:
    """Copy the arrays among the arguments, since the function may write to them."""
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
            f"{what} takes {_duration(self.best)}, {ratio:g} times as long "
            f"(the first call took {_duration(self.first)})"
        )


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _cause(cause: Cause) -> str:
    text, site = cause
    return f"{text} ({describe_site(site)})" if site else text


def _advice(cause: Cause) -> list[str]:
    found = (text for pattern, text in _ADVICE.items() if re.search(pattern, cause[0]))
    return [f"  advice: {text}" for text in found][:1]


def _describe(record: LoopRecord) -> Iterator[str]:
    place, total = describe_site(record.place), record.native + record.python
    if record.native:
        yield f"{place}: compiled; {record.native:,} of {total:,} iterations ran as machine code"
    elif total < _MIN_LISTED:
        return
    elif record.obstacle or record.stops:
        cause = record.obstacle or record.stops.most_common(1)[0][0]
        yield f"{place}: not compiled; {total:,} iterations ran in Python"
        yield f"  reason: {_cause(cause)}"
        yield from _advice(cause)
        return
    elif is_installed_file(record.place[0].co_filename):
        return  # A short loop in a package is nothing that the user could act on.
    else:
        yield f"{place}: not compiled; {total:,} iterations ran in Python"
        yield "  reason: it does too little work at a time to be worth compiling by itself"
    for inner in record.inner_loops:
        yield f"{describe_site(inner)}: compiled, as part of the loop at {place}"
    for cause, count in record.stops.most_common():
        yield f"  Python took over {count:,} time{'s' * (count > 1)}, because {_cause(cause)}"
    if record.obstacle:
        yield f"  some iterations ran in Python, because {_cause(record.obstacle)}"
    if record.python > record.native > 0 and (record.obstacle or record.stops):
        yield from _advice(record.obstacle or record.stops.most_common(1)[0][0])
    for name, site in record.callbacks.items():
        yield f"  {_cause((name, site))} has no compiled version, so it runs in Python"


def _under_jit(
    gradient: Callable[..., Any], args: Sequence[Any], warns: bool
) -> tuple[str, _Timing | None]:
    compiled = Compiled(gradient, strict=False, quiet=True)
    with warnings.catch_warnings(action="ignore"):
        timing = _Timing(compiled, args, _REPEATS + 1)
    stats = compiled.stats()
    if obstacle := compiled._outermost.obstacle:
        return f"npgrad.jit cannot compile the gradient: {obstacle}", None
    if not stats.replays and warns:
        return "npgrad.jit would not help at this point, where the gradient gives a warning", None
    if not stats.replays:
        return f"npgrad.jit would not reuse its compiled code: {[*stats.reasons][-1]}", None
    return "npgrad.jit can compile the gradient", timing


def _check(loss: _Loss, args: Sequence[Any], chosen: Sequence[int], gradients: Any) -> str:
    """Compare the derivative along a random direction with central differences of ``loss``."""
    rng = np.random.default_rng(0)
    leaves, tree = flatten(tuple(args[i] for i in chosen))
    derivative, directions = 0.0, dict[int, Any]()
    for i, (x, g) in enumerate(zip(leaves, flatten(gradients)[0], strict=True)):
        data = np.asarray(as_plain(x) if isinstance(x, Value) else x)
        kinds = "fc" if type(x) is int and len(leaves) > 1 else "fciu"
        if g is not None and data.dtype.kind in kinds:
            size = np.where(data == 0, np.max(np.abs(data), initial=0) or 1, np.abs(data))
            directions[i] = (
                size * rng.uniform(0.5, 1, data.shape) * rng.choice([-1, 1], data.shape)
            )[()]
            derivative += float(
                np.sum(
                    np.real(np.asarray(as_plain(g) if isinstance(g, Value) else g)) * directions[i]
                )
            )

    def moved(step: float) -> float:
        given = [x + step * directions[i] if i in directions else x for i, x in enumerate(leaves)]
        changed = dict(zip([i % len(args) for i in chosen], unflatten(tree, given), strict=True))
        return float(as_plain(loss(*_copied([changed.get(i, x) for i, x in enumerate(args)]))))

    cannot_tell = "so a finite difference cannot tell whether the gradient is right"
    if not math.isfinite(value := moved(0)):
        return f"the function returns inf or NaN here, {cannot_tell}"
    if value != moved(0):
        return f"the function returns a different result at each call, {cannot_tell}"
    estimates = []
    for step in _STEPS:
        try:
            with np.errstate(all="ignore"):
                estimate = (moved(step) - moved(-step)) / (2 * step)
        except (ArithmeticError, ValueError):  # The step has left the function's domain.
            continue
        if not math.isfinite(estimate):
            continue
        estimates.append(estimate)
        rounding = 1e-15 * abs(value) / step if step > 1e-7 else 0.0
        if abs(estimates[-1] - derivative) <= _TOLERANCE * abs(derivative) + rounding:
            both = f"{estimates[-1]:.6g} and {derivative:.6g}"
            return f"a finite difference agrees with the gradient ({both})"
    if not estimates:
        return f"the function raises or is not finite near this point, {cannot_tell}"
    return (
        f"a finite difference DISAGREES with the gradient: along one direction it gives "
        f"{estimates[0]:.6g}, and the gradient {derivative:.6g}. Look for a jump in the "
        "function, a search such as bisection that stops at a tolerance, or a number that is "
        "converted to a string or an int."
    )
