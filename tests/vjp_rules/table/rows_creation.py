import tempfile

import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, FLOAT, Case, each, real


def scaled(load, source, **kwargs):
    """Read two numbers beside ``x``, and multiply them by it in place."""

    def via(x):
        loaded = load(source(), like=x, **kwargs)
        loaded *= x
        return loaded

    return Case(load, real(2), via=via, orders=0 if load in (np.loadtxt, np.genfromtxt) else 2)


def from_file(x):
    with tempfile.TemporaryFile() as file:
        np.array([1.0, 2.0]).tofile(file)
        file.seek(0)
        return np.fromfile(file, like=x) * x


ROWS = [
    Case(
        np.require,
        real(2, 3),
        each(None, complex),
        each(None, "F", ["C_CONTIGUOUS", "w", "ENSUREARRAY"]),
        via=lambda x, *args: np.require(x, *args, like=x),
    ),
    Case(np.require, real(3), via=lambda x: np.require(x[1:], requirements="O", like=x)),
    Case(
        np.fromfunction,
        real(3),
        via=lambda x: np.fromfunction(lambda i, j, k: k * i + x * j, (2, 3), like=x, k=2),
    ),
    Case(
        np.fromiter,
        real(3),
        each(-1, 2, 0),
        via=lambda x, count: np.fromiter((v * v for v in x), x.dtype, count, like=x),
        dtypes=FLOAT + COMPLEX,
    ),
    Case(np.fromiter, real(2), via=lambda x: np.fromiter([(x[0], 1), x], (float, 2), like=x)),
    scaled(np.frombuffer, lambda: bytearray(np.array([1.0, 2.0]).tobytes())),
    scaled(np.fromstring, lambda: "1 2", sep=" "),
    scaled(np.loadtxt, lambda: ["1,2"], delimiter=","),
    scaled(np.genfromtxt, lambda: ["1 2"]),
    Case(np.fromfile, real(2), via=from_file, orders=0),  # A jit cannot replay a file.
    *[
        Case(func, each(real(2, 2), real()), precision=3, orders=0)
        for func in (np.array2string, np.array_repr, np.array_str)
    ],
]
