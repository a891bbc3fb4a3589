"""The vocabulary of the test table. Each ``rows_*.py`` beside this file defines ``ROWS``."""

import itertools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import numpy as np

FLOAT = (np.float64, np.float32)
COMPLEX = (np.complex128,)
DOUBLE = (np.float64,)


@dataclass(frozen=True)
class Input:
    """An array argument that is differentiated: ``make(rng, is_complex)`` draws its value."""

    label: str
    make: Callable

    def __repr__(self):
        return self.label


def uniform(low, high, *shape):
    def make(rng, is_complex):
        x = rng.uniform(low, high, shape)
        return x + 1j * rng.uniform(0.1, 0.6, shape) if is_complex else x

    return Input(f"uniform{list(shape)}", make)


def real(*shape):
    return Input(f"real{list(shape)}", uniform(-2, 2, *shape).make)


def positive(*shape):
    return Input(f"positive{list(shape)}", uniform(0.5, 2, *shape).make)


def nonzero(*shape):
    def make(rng, is_complex):
        return positive(*shape).make(rng, is_complex) * rng.choice([-1, 1], shape)

    return Input(f"nonzero{list(shape)}", make)


def well_conditioned(*shape):
    def make(rng, is_complex):
        return 0.3 * real(*shape).make(rng, is_complex) + 3 * np.eye(*shape[-2:])

    return Input(f"well_conditioned{list(shape)}", make)


def given(values):
    """An input with these values, for NaNs, sorted data and the like."""
    return Input(f"given{list(np.shape(values))}", lambda rng, is_complex: np.array(values))


class each:
    """A row for each of these values of an argument."""

    def __init__(self, *values):
        self.values = values


def _name(func):
    if isinstance(func, tuple):
        return f"{func[0].__name__}.{func[1]}"
    module = (getattr(func, "__module__", None) or "").removeprefix("numpy").lstrip(".")
    return f"{module}.{func.__name__}".lstrip(".")


def _fill(obj, replace):
    if isinstance(obj, Input):
        return replace(obj)
    if type(obj) in (tuple, list):
        return type(obj)(_fill(item, replace) for item in obj)
    if type(obj) is dict:
        return {key: _fill(item, replace) for key, item in obj.items()}
    return obj.copy() if isinstance(obj, np.ndarray) else obj


@dataclass
class Row:
    func: object
    via: Callable
    args: tuple
    kwargs: dict
    dtypes: tuple
    order: int
    host_only: bool
    compiles: bool
    name: str = field(init=False)

    def __post_init__(self):
        def show(value):
            text = f"array{list(value.shape)}" if isinstance(value, np.ndarray) else repr(value)
            text = re.sub("0x[0-9a-f]+", "", text)  # Names have to be the same in every process.
            return getattr(value, "__name__", None) or "".join(text.split())[:40]

        parts = [*map(show, self.args), *(f"{k}={show(v)}" for k, v in self.kwargs.items())]
        self.name = f"{_name(self.func)}({','.join(parts)})"

    def inputs(self, dtype, seed=0):
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        found = []
        _fill((self.args, self.kwargs), found.append)
        is_complex = np.dtype(dtype).kind == "c"
        return [np.asarray(spec.make(rng, is_complex)).astype(dtype) for spec in found]

    def __call__(self, *inputs):
        rest = iter(inputs)
        args, kwargs = _fill((self.args, self.kwargs), lambda spec: next(rest))
        return self.via(*args, **kwargs)


def Case(func, *args, via=None, dtypes=FLOAT, orders=2, host_only=False, compiles=True, **kwargs):
    """Rows that hold ``func(*args, **kwargs)`` against NumPy and against finite differences.

    Args:
        func: What the registry knows: a function, an operator or ``(ufunc, method)``.
        via: What to call in its place, for a function that writes or whose result needs
            reducing to something unique (the signs of eigenvectors).
        orders: Up to which order derivatives are checked.
        host_only: The function takes no array of another device.
        compiles: ``jit`` can replay the function; if not, it has to say so and run it.
    """
    if via is None:
        via = getattr(*func) if isinstance(func, tuple) else func
    choices = [x.values if isinstance(x, each) else (x,) for x in (*args, *kwargs.values())]
    rows = []
    for picked in itertools.product(*choices):
        keywords = dict(zip(kwargs, picked[len(args) :], strict=True))
        rows.append(
            Row(func, via, picked[: len(args)], keywords, dtypes, orders, host_only, compiles)
        )
    return rows


@dataclass
class Exact:
    """The gradient of ``sum(func(x))`` at a zero, a tie or a kink, which is known exactly."""

    func: Callable
    x: object
    grad: object
    warns: bool = False

    @property
    def name(self):
        return f"{getattr(self.func, '__name__', 'f')}({''.join(repr(self.x).split())[:40]})"


def load():
    """All ``Row`` and all ``Exact`` entries of the table."""
    entries = []
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        for entry in import_module(f"tests.vjp_rules.table.{path.stem}").ROWS:
            entries += entry if isinstance(entry, list) else [entry]
    return [e for e in entries if isinstance(e, Row)], [e for e in entries if isinstance(e, Exact)]


def numpy_before(version):
    return np.lib.NumpyVersion(np.__version__) < version
