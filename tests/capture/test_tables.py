"""pandas as data, against pandas itself on plain values."""

import numpy as np
import pandas as pd
import pytest

import npgrad
from tests.capture import kit

NAMES = {
    "s": pd.Series([1.0, 2.0, 4.0], index=list("abc")),
    "other": pd.Series([3.0, 5.0, 7.0], index=list("cad")),
    "gaps": pd.Series([1.0, np.nan, 3.0, 2.0]),
    "df": pd.DataFrame([[1, 2, 0.5], [0.3, -1, 2], [2, 2.5, 1], [0, 1, 3]], columns=list("abc")),
    "pd": pd,
}
PROGRAMS = """
s * x + x[0] / s - x * s
np.exp(-x[0] * s) + np.maximum(s, x[1]) + np.hypot(x, s)
df.a * x[0] + df['b'] ** 2 * x[1] + df.c.values * x[2] + df['c'].to_numpy()
df @ x + df.dot(x) + np.dot(df, x) + df.values @ x
[x @ s, s @ x, (s * x) @ s[::-1], s.dot(x), np.sum(s * x), np.linalg.norm(s * x)]
(s * x + other).dropna()
(s * x - other * x).fillna(0.5)
y = gaps * x[0];; [y.sum(), y.mean(), y.std(), y.var(ddof=0), y.max(), y.median(), y.prod()]
y = gaps * x[0];; [np.sum(y), np.mean(y), np.std(y), np.min(y)]
(gaps * x[0]).cumsum().dropna()
y = df * x;; [*y.sum(), *y.mean(axis=1), *y.std(), *np.sum(y, axis=0), np.mean(y)]
y = df * x;; (y - y.mean()) / y.std()
np.sum(df * x) * np.ones(3)
np.sum(a=s * x) + np.var(s * x, ddof=1)
y = df * x;; [y.a[1], y.loc[2, 'b'], y.iloc[0, 2], *y['c'], *y.T[0], *y[y.a > 0.5].b]
y = s * x;; [*y[y > 1], *y.diff().dropna(), *y.shift(1).fillna(0), *y.clip(1, 2), y['b']]
y = s * x;; z = y;; y += x;; z
y = s * x;; y.values[0] + np.asarray(y) + y.to_numpy() + np.where(s > 1, y, 0)
b = np.zeros(3);; b += s * x;; b[:2] = (s * x)[1:];; b
b = np.zeros(3);; b[:] = x;; s * b + b * s + np.multiply(s, b)
[x[0] * row.a + x[1] for row in df.itertuples()] + [x[0] * t for t in s]
y = s * x;; y * ((y > 1) & (s < 3) | ~(y < 9))
(s * x > 1) * x
s * [x[0], x[1], 1.0]
abs(-(s * x)) ** 2 + +(s * x)
s.clip(x[0], 3 * x[1])
""".strip().splitlines()


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program, check):
    check(kit.scalar(kit.function(program, **NAMES)))


@pytest.mark.parametrize(
    "program",
    [
        "(s * x).rolling(2).sum()", "pd.Series(x)", "pd.DataFrame({'a': x})", "s.mul(x)",
        "d = df.copy();; d['e'] = d.a * x[0];; d.e", "s.apply(lambda t: t * x[0])",
        "s.map(lambda t: t * x[0])", "d = s.copy();; d *= x;; d",
        "d = s.copy();; d.iloc[0] = x[0];; d",
        "d = s.copy();; e = d;; d *= x;; e", "y = s * x;; v = y.values;; y *= 2;; y",
    ],
)  # fmt: skip
def test_right_or_loud(program):
    try:
        kit.eager(kit.scalar(kit.function(program, **NAMES)))
    except (npgrad.GradientLostError, npgrad.NonDifferentiableError):
        pass
