"""The docstrings of the elementwise functions that only call NumPy's function of the same name."""

from __future__ import annotations

_UNARY = """{summary}

Parameters
----------
x : Array or ndarray
    The input array.

Returns
-------
Array
    The result, with the shape of `x`.

See Also
--------
numpy.{name} : The function that computes the result.

Examples
--------
>>> import npgrad.array_api as xp
>>> xp.{name}(xp.asarray({0}))
Array({1})
"""

_BINARY = """{summary}

Parameters
----------
x1 : Array, ndarray or scalar
    The first operand.
x2 : Array, ndarray or scalar
    The second operand.

Returns
-------
Array
    The result, with the broadcast shape of the operands.

See Also
--------
numpy.{name} : The function that computes the result.

Examples
--------
>>> import npgrad.array_api as xp
>>> xp.{name}(xp.asarray({0}), {1})
Array({2})
"""

# For each function: its summary, then the operands and the result of its example.
_TABLE: dict[str, tuple[str, ...]] = {
    "abs": ("Compute the magnitude of each element.", "[-1.5, 2.0]", "[1.5, 2. ]"),
    "acos": (
        "Compute the arc cosine of each element, in radians.",
        "[1.0, 0.0]",
        "[0.        , 1.57079633]",
    ),
    "acosh": (
        "Compute the inverse of `cosh` for each element.",
        "[1.0, 2.0]",
        "[0.       , 1.3169579]",
    ),
    "asin": (
        "Compute the arc sine of each element, in radians.",
        "[0.0, 1.0]",
        "[0.        , 1.57079633]",
    ),
    "asinh": (
        "Compute the inverse of `sinh` for each element.",
        "[0.0, 1.0]",
        "[0.        , 0.88137359]",
    ),
    "atan": (
        "Compute the arc tangent of each element, in radians.",
        "[0.0, 1.0]",
        "[0.        , 0.78539816]",
    ),
    "atanh": (
        "Compute the inverse of `tanh` for each element.",
        "[0.0, 0.5]",
        "[0.        , 0.54930614]",
    ),
    "bitwise_invert": ("Flip every bit of each integer or boolean.", "[0, 5]", "[-1, -6]"),
    "ceil": ("Round each element up to a whole number.", "[-1.5, 1.2]", "[-1.,  2.]"),
    "conj": ("Negate the imaginary part of each element.", "[1 + 2j]", "[1.-2.j]"),
    "cos": ("Compute the cosine of each angle, given in radians.", "[0.0, xp.pi]", "[ 1., -1.]"),
    "cosh": (
        "Compute the hyperbolic cosine of each element.",
        "[0.0, 1.0]",
        "[1.        , 1.54308063]",
    ),
    "exp": ("Raise e to the power of each element.", "[0.0, 1.0]", "[1.        , 2.71828183]"),
    "floor": ("Round each element down to a whole number.", "[-1.5, 1.2]", "[-2.,  1.]"),
    "imag": ("Return the imaginary part of each element.", "[1 + 2j]", "[2.]"),
    "isfinite": (
        "Test which elements are neither infinite nor NaN.",
        "[1.0, xp.inf]",
        "[ True, False]",
    ),
    "isinf": ("Test which elements are infinite.", "[1.0, -xp.inf]", "[False,  True]"),
    "isnan": ("Test which elements are NaN.", "[1.0, xp.nan]", "[False,  True]"),
    "log": ("Compute the natural logarithm of each element.", "[1.0, xp.e]", "[0., 1.]"),
    "log1p": (
        "Compute ``log(1 + x)`` for each element, accurately also near 0.",
        "[1e-20]",
        "[1.e-20]",
    ),
    "log2": ("Compute the logarithm of each element to base 2.", "[1.0, 8.0]", "[0., 3.]"),
    "log10": ("Compute the logarithm of each element to base 10.", "[1.0, 100.0]", "[0., 2.]"),
    "logical_not": ("Negate each truth value.", "[True, False]", "[False,  True]"),
    "negative": ("Compute ``-x`` for each element.", "[-1.5, 2.0]", "[ 1.5, -2. ]"),
    "positive": ("Compute ``+x``, which copies each element.", "[-1.5, 2.0]", "[-1.5,  2. ]"),
    "real": ("Return the real part of each element.", "[1 + 2j]", "[1.]"),
    "reciprocal": (
        "Compute ``1 / x`` for each floating-point element.",
        "[2.0, 4.0]",
        "[0.5 , 0.25]",
    ),
    "round": (
        "Round each element to the nearest whole number, and halves to even.",
        "[1.5, 2.5]",
        "[2., 2.]",
    ),
    "sign": (
        "Divide each element by its magnitude, giving 0 for 0.",
        "[-1.5, 0.0, 2.0]",
        "[-1.,  0.,  1.]",
    ),
    "signbit": (
        "Test which elements have a minus sign, as -0.0 does.",
        "[-0.0, 2.0]",
        "[ True, False]",
    ),
    "sin": ("Compute the sine of each angle, given in radians.", "[0.0, xp.pi / 2]", "[0., 1.]"),
    "sinh": (
        "Compute the hyperbolic sine of each element.",
        "[0.0, 1.0]",
        "[0.        , 1.17520119]",
    ),
    "sqrt": ("Compute the square root of each element.", "[4.0, 9.0]", "[2., 3.]"),
    "square": ("Multiply each element by itself.", "[-2.0, 3.0]", "[4., 9.]"),
    "tan": ("Compute the tangent of each angle, given in radians.", "[0.0, xp.pi / 4]", "[0., 1.]"),
    "trunc": ("Round each element towards 0, to a whole number.", "[-1.5, 1.2]", "[-1.,  1.]"),
    "add": ("Compute ``x1 + x2`` for each pair of elements.", "[1.0, 2.0]", "10.0", "[11., 12.]"),
    "atan2": (
        "Compute the angle of each point with y = `x1` and x = `x2`, in radians.",
        "[0.0]",
        "-1.0",
        "[3.14159265]",
    ),
    "bitwise_and": (
        "Compute ``x1 & x2`` for each pair of integers or booleans.",
        "[5, 6]",
        "3",
        "[1, 2]",
    ),
    "bitwise_left_shift": (
        "Compute ``x1 << x2`` for each pair of integers.",
        "[1, 3]",
        "2",
        "[ 4, 12]",
    ),
    "bitwise_or": (
        "Compute ``x1 | x2`` for each pair of integers or booleans.",
        "[4, 8]",
        "3",
        "[ 7, 11]",
    ),
    "bitwise_right_shift": (
        "Compute ``x1 >> x2`` for each pair of integers.",
        "[4, 12]",
        "2",
        "[1, 3]",
    ),
    "bitwise_xor": (
        "Compute ``x1 ^ x2`` for each pair of integers or booleans.",
        "[5, 6]",
        "3",
        "[6, 5]",
    ),
    "copysign": (
        "Combine each magnitude from `x1` with the sign from `x2`.",
        "[1.0, -2.0]",
        "-5.0",
        "[-1., -2.]",
    ),
    "divide": ("Compute ``x1 / x2`` for each pair of elements.", "[1.0, 3.0]", "2.0", "[0.5, 1.5]"),
    "equal": ("Test ``x1 == x2`` for each pair of elements.", "[1, 2]", "2", "[False,  True]"),
    "greater": ("Test ``x1 > x2`` for each pair of elements.", "[2, 3]", "2", "[False,  True]"),
    "greater_equal": (
        "Test ``x1 >= x2`` for each pair of elements.",
        "[1, 2]",
        "2",
        "[False,  True]",
    ),
    "hypot": (
        "Compute ``sqrt(x1**2 + x2**2)`` without overflow in the squares.",
        "[3.0]",
        "4.0",
        "[5.]",
    ),
    "less": ("Test ``x1 < x2`` for each pair of elements.", "[1, 2]", "2", "[ True, False]"),
    "less_equal": ("Test ``x1 <= x2`` for each pair of elements.", "[2, 3]", "2", "[ True, False]"),
    "logaddexp": (
        "Compute ``log(exp(x1) + exp(x2))`` without overflow.",
        "[0.0]",
        "1000.0",
        "[1000.]",
    ),
    "logical_and": (
        "Test where both operands are true.",
        "[True, False]",
        "True",
        "[ True, False]",
    ),
    "logical_or": (
        "Test where at least one operand is true.",
        "[True, False]",
        "False",
        "[ True, False]",
    ),
    "logical_xor": (
        "Test where exactly one operand is true.",
        "[True, False]",
        "True",
        "[False,  True]",
    ),
    "maximum": (
        "Return the larger of each pair of elements, or NaN if either is.",
        "[1.0, 3.0]",
        "2.0",
        "[2., 3.]",
    ),
    "minimum": (
        "Return the smaller of each pair of elements, or NaN if either is.",
        "[1.0, 3.0]",
        "2.0",
        "[1., 2.]",
    ),
    "multiply": ("Compute ``x1 * x2`` for each pair of elements.", "[1.0, 3.0]", "2.0", "[2., 6.]"),
    "nextafter": (
        "Step from each element of `x1` to the adjacent float towards `x2`.",
        "[0.0]",
        "1.0",
        "[5.e-324]",
    ),
    "not_equal": ("Test ``x1 != x2`` for each pair of elements.", "[1, 2]", "2", "[ True, False]"),
    "pow": ("Compute ``x1 ** x2`` for each pair of elements.", "[2.0, 3.0]", "2", "[4., 9.]"),
    "remainder": (
        "Compute ``x1 % x2`` for each pair of elements, with the sign of `x2`.",
        "[7, -7]",
        "3",
        "[1, 2]",
    ),
    "subtract": ("Compute ``x1 - x2`` for each pair of elements.", "[3.0, 5.0]", "2.0", "[1., 3.]"),
}


def docstring(name: str) -> str:
    """Return the docstring of the elementwise function with this name."""
    summary, *example = _TABLE[name]
    template = _UNARY if len(example) == 2 else _BINARY
    return template.format(*example, name=name, summary=summary)
