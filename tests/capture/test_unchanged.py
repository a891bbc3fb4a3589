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
