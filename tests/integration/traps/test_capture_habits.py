"""Ordinary Python around the arithmetic: objects, callbacks, logging, old buffers."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgrad
from tests.integration.traps import check

pytestmark = pytest.mark.capture
WEIGHTS = np.array([1.0, 2.0, 3.0])


def root(t):
    return math.sqrt(t)


@pytest.mark.parametrize("fresh", [WEIGHTS.copy, lambda: WEIGHTS * 1, lambda: np.linspace(1, 3, 3)])
def test_any_plain_array_can_be_filled(fresh):
    def f(x):
        out = fresh()
        out[0] = x[0] ** 2
        return np.sum(out * x)

    check.grad(f, [2.0, 1.0, 1.0], [12.0, 2.0, 3.0])


class Workspace:
    """Its buffer and a view of it exist before any transform runs."""

    def __init__(self):
        self.work = np.zeros(3)
        self.tail = self.work[1:]

    @property
    def energy(self):
        return np.sum(self.work**2)

    def __bool__(self):
        return bool(self.work[0] > 0)


def test_old_buffer_is_seen_through_an_old_view_and_a_property():
    space = Workspace()

    def f(x):
        space.work[:] = 0
        space.work += x
        return space.tail.sum() + space.energy

    check.grad(f, [1.0, 2.0, 3.0], [2.0, 5.0, 7.0])
    check.equal(space.work, [1.0, 2.0, 3.0])


def test_old_buffer_decides_a_branch():
    space = Workspace()

    def f(x):
        space.work[:] = x
        return x[0] * (2 if space else 1)

    check.grad(f, [1.0, 2.0, 3.0], [2.0, 0.0, 0.0])


def test_old_buffer_holds_true_values_after_an_exception():
    space = Workspace()

    def f(x):
        space.work[:2] = x
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        npgrad.grad(f)(np.array([4.0, 5.0]))
    check.equal(space.work, [4.0, 5.0, 0.0])


def test_old_buffer_read_through_a_strided_alias():
    def f(x):
        store = np.zeros(3)
        alias = np.lib.stride_tricks.as_strided(store, (2,), (8,))
        store[:] = x**2
        return np.nansum(alias) + x[0]

    check.grad(f, [1.0, 2.0, 3.0], [3.0, 4.0, 0.0])


def test_a_value_left_in_an_object_is_a_constant_next_time():
    class Filter:
        last = 1.0

        def step(self, x):
            out = np.sum(self.last * x)
            self.last = 2 * x
            return out

    step = npgrad.grad(Filter().step)
    check.equal(step(np.array([3.0])), [1.0])
    check.equal(step(np.array([5.0])), [6.0])


def test_scalars_are_immutable():
    def f(x):
        total = x[0] * 1
        before = total
        total += x[1]
        return before * total

    check.grad(f, [2.0, 3.0], [7.0, 2.0])


def test_dataclass_operator_and_super():
    @dataclasses.dataclass
    class Length:
        square: float

        def __post_init__(self):
            self.side = math.sqrt(self.square)

        def __add__(self, other):
            return self.side + math.sqrt(other.square)

    class Doubled(Length):
        def __add__(self, other):
            return 2 * super().__add__(other)

    check.grad(lambda x: Doubled(x[0]) + Length(x[1]), [4.0, 16.0], [0.5, 0.25])


@pytest.mark.parametrize(
    "total",
    [
        lambda x: sum(map(root, x)),
        lambda x: sum(root(t) for t in x),
        lambda x: math.fsum([root(t) for t in sorted(x, key=root)]),
        lambda x: functools.reduce(lambda acc, t: acc + root(t), x, 0.0),
        lambda x: np.vectorize(root)(x).sum(),
        lambda x: np.apply_along_axis(lambda row: root(row[0]), 1, x[:, None]).sum(),
        lambda x: np.fromiter(map(root, x), float).sum(),
        lambda x: eval("math.sqrt(x[0]) + math.sqrt(x[1])"),
    ],
)
def test_callbacks(total):
    check.grad(total, [4.0, 16.0], [0.25, 0.125])


def test_function_without_source():
    scope = {}
    exec("import math\ndef f(x): return math.sqrt(x[0])", scope)
    check.grad(scope["f"], [4.0], [0.25])


def test_logging_the_loss():
    history = []

    def f(x):
        loss = np.sum(x * x)
        history.append((float(loss), loss.item(), f"{loss:.1f}", "%.1f" % loss))  # noqa: UP031
        return loss

    check.grad(f, [1.0, 2.0], [2.0, 4.0])
    assert history[-1] == (5.0, 5.0, "5.0", "5.0")


def test_item_and_tolist_keep_the_gradient():
    check.grad(lambda x: x[0].item() * x.tolist()[1], [2.0, 3.0], [3.0, 2.0])


def test_type_checks_take_the_same_branch():
    def f(x):
        same = type(x) is np.ndarray and isinstance(x[0], float) and np.isscalar(x[0])
        return np.sum(x) * (2 if same else 1)

    check.grad(f, [1.0], [2.0])


def test_a_swallowed_refusal_still_counts():
    def f(x):
        try:
            copied = np.frombuffer(x.tobytes())
        except Exception:  # noqa: BLE001
            copied = np.array([3.0])
        return np.sum(copied * x)

    with pytest.raises(npgrad.GradientLostError, match="bytes"):
        npgrad.grad(f)(np.array([3.0]))


def test_memoised_callee():
    cached = functools.cache(root)
    check.grad(lambda x: cached(x[0]) + x[0], [4.0], [1.25])


def test_callee_in_a_thread_pool():
    def f(x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(root, x))

    check.grad(f, [4.0, 16.0], [0.25, 0.125])


@pytest.mark.parametrize(
    "name",
    """argsort fix fliplr flipud isreal matrix_transpose nan_to_num trace unique_values
    where""".split(),
)
def test_a_list_of_tracked_numbers_counts_as_an_array(name):
    def f(x, convert):
        return x * np.sum(getattr(np, name)(convert([[x, 1.0], [4.0, 3.0]])))

    assert npgrad.grad(f)(2.5, list) == npgrad.grad(f)(2.5, np.array)
