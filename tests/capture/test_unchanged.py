"""Code that touches no tracked value behaves exactly as it does without capture."""

import argparse
import asyncio
import dataclasses
import enum
import inspect
import math
import textwrap
import warnings
from types import CodeType

import numpy as np
import pytest

import npgrad
from npgrad.capture import rewrite

PROGRAMS = """
class Manager:
    def __enter__(self): log.append('in'); return 1
    def __exit__(self, kind, error, tb): log.append(kind); return kind is KeyError
for key in 'ab':
    with Manager() as one, Manager():
        try: log.append({'a': one}[key])
        finally: log.append('finally')
with 3: pass

class Echo:
    def __iter__(self): log.append('iter'); return self
    def __next__(self): return 1
    def send(self, value): raise StopIteration(value)
def outer(): log.append((yield from Echo()))
g = outer(); next(g); g.send(5)

async def numbers():
    for i in range(3): yield await asyncio.sleep(0, i)
async def main(): return max([i * 2 async for i in numbers()], await asyncio.sleep(0, []))
coroutine = main()
while True: log.append(coroutine.send(None))

@dataclasses.dataclass
class P:
    a: int
for subject in (P(1), [1, 2, 3], {'k': 2}, 1.5):
    match subject:
        case P(a) | [a, *_] | {'k': a} | float(a) if a > 0: log.append(a)
P()

class Meta(type):
    def __call__(cls, *args): return super().__call__(*args), args
class Colour(enum.Flag):
    RED = 1; BLUE = len(log) + 2
class C(metaclass=Meta):
    __slots__ = ('a',)
    def __init__(self, a): self.a = a
log += [C(1)[0].a, repr(Colour(1) | Colour.BLUE), Colour.__module__]
C(1)[0].b = 2

class Field:
    def __get__(self, obj, kind): return kind.__name__
    def __set__(self, obj, value): log.append(value)
class Base:
    field = Field()
    @property
    def p(self): return 1
class C(Base):
    def __getattribute__(self, name): return 7 if name == "q" else super().__getattribute__(name)
    q = property(lambda self: 0)
    def __delitem__(self, key): log.append(key)
    @property
    def p(self): return super().p + 1
c = C(); c.field = c.p + c.q; del c[c.field]; c.missing

def f(a, /, *rest, k=2, **more): return a, rest, k, more
log += [f(*np.arange(2), **{'a': 1}), f(1, k=3), sum([[1]], []), max([], default=0)]
f(*1)

class A:
    def __add__(self, other): return NotImplemented
A() + 1

class A:
    def __lt__(self, other): return NotImplemented
A() < A()

class A:
    __iadd__ = None
    def __add__(self, other): return 1
a = A(); a += 1

class A:
    def __bool__(self): return 1
if A(): pass

class A:
    def __iter__(self): return [1]
for item in A(): pass

class A:
    def __init__(self): return 1
A()

class A:
    def __init__(self): warnings.warn('made', stacklevel=2)
    def __neg__(self): warnings.warn('negated', stacklevel=2)
-A()
list(map(lambda a: warnings.warn('mapped', stacklevel=2), [1]))
np.ones(1) / 0

def depth(n): return n and 1 + depth(n - 1)
log.append(depth(700))

a = 2
log += [eval(' a + 1'), eval(*['a']), sorted(locals())]
eval(3)

class Sub(np.ndarray): pass
a = np.arange(4.0).reshape(2, 2)
results = [
    np.apply_along_axis(np.cumsum, 0, a.view(Sub)),
    np.apply_along_axis(lambda row: np.ma.masked_less(row, 1), 0, a),
    np.apply_along_axis(lambda row: set.union(*row), 0, np.array([[{1}], [{2}]])),
    np.apply_along_axis(str, 0, a),
    np.apply_over_axes(np.sum, np.ma.masked_less(a, 1), 0),
    np.piecewise(a.view(Sub), [a > 1], [np.negative, 7]),
    np.pad(np.array(['a']), 1, lambda line, *rest: line.fill('b')),
]
log += map(repr, results)

def rows(buffer):
    for buffer[0] in (3, 1, 2): yield buffer
def key(row): log.append(row[0]); return row[0]
min(rows([0]), key=key); max(rows([0]), key=key)
log.append(np.fromiter(rows([0]), (int, 1)).tolist())

class A:
    def __init__(self, result): self.result = result
    def __float__(self): return self.result
    __int__ = __bool__ = __complex__ = __float__
    def __round__(self, n=7): return n
log += [round(A(1), None), round(A(1), ndigits=2)]
warnings.simplefilter('error')
for convert in (float, int, bool, complex):
    for result in (1, 1.5, True, 1j, np.float64(2)):
        try: log.append(repr(convert(A(result))))
        except (TypeError, DeprecationWarning) as error: log.append(repr(error))
""".strip().split("\n\n")


def outcome(source, wrap):
    scope = {"np": np, "asyncio": asyncio, "dataclasses": dataclasses, "enum": enum}
    scope |= {"warnings": warnings, "__name__": __name__}
    exec(f"def program(log):\n{textwrap.indent(source, '    ')}", scope)
    log = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            wrap(scope["program"])(log)
        except Exception as error:  # noqa: BLE001 - it is part of the outcome.
            log.append(repr(error))
    return log, [(str(w.message), w.filename, w.lineno) for w in caught]


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_same_outcome(source):
    outcome("pass", npgrad.differentiable)  # The first call may load rules.
    assert outcome(source, npgrad.differentiable) == outcome(source, lambda f: f)


def test_a_callback_whose_results_become_tracked_is_called_once_for_each():
    seen, buffer = [], np.zeros(2)

    def f(x):
        def line(row):
            seen.append(row[0])
            return row * x if row[0] > 3 else np.square(row, out=buffer)

        def piece(part):
            seen.append(part[0])
            return part * x if part[0] > 3 else part

        a = np.arange(8.0)
        lines = np.apply_along_axis(line, 1, a.reshape(4, 2))
        return lines.sum() + np.piecewise(a, [a < 4], [piece, piece]).sum()

    assert npgrad.value_and_grad(f)(2.0) == (14 + 44 + 6 + 44, 44)
    assert seen == [0, 2, 4, 6, 0, 4]


def test_a_generator_may_reuse_a_buffer_of_tracked_values():
    def rows(x):
        buffer = np.zeros(1)
        for k in (3, 1, 2):
            buffer[0] = k * x
            yield buffer

    def least(x):
        return min(((row, row[0]) for row in rows(x)), key=lambda pair: pair[0][0])[1]

    assert npgrad.value_and_grad(lambda x: np.fromiter(rows(x), (float, 1)).sum())(2.0) == (12, 6)
    assert npgrad.value_and_grad(least)(2.0) == (2, 1)


def test_a_callback_alone_brings_a_tracked_value_into_plain_data():
    def f(x):
        def fill(line, widths, axis, options):
            line[0] = x

        scaled = np.apply_over_axes(lambda a, axis: x * a.sum(axis), np.ones((2, 2)), (0, 1))
        return np.pad(np.ones(2), 1, fill).sum() + scaled.sum()

    assert npgrad.value_and_grad(f)(3.0) == (5 + 36, 1 + 24)


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, dataclasses, np.polynomial.polyutils])
def test_every_code_object_can_be_rewritten(module):
    todo = [compile(inspect.getsource(module), "<module>", "exec")]
    for code in todo:
        assert rewrite.rewrite(code).co_firstlineno == code.co_firstlineno
        todo += [const for const in code.co_consts if isinstance(const, CodeType)]


def test_a_function_that_cannot_be_rewritten_runs_on_the_protocols(monkeypatch):
    def unreadable(x):
        return np.nansum(x * x)

    def fills(x):
        buffer = np.zeros(1)
        buffer[0] = math.sin(x)
        return unreadable(buffer)

    real = rewrite.rewrite
    monkeypatch.setattr(
        rewrite, "rewrite", lambda code: {}[0] if code is unreadable.__code__ else real(code)
    )
    assert npgrad.grad(unreadable)(3.0) == 6
    with pytest.raises(npgrad.GradientLostError, match="unreadable"):
        npgrad.grad(fills)(3.0)
