"""pandas in a model, against pandas itself on plain values."""

from collections import OrderedDict, defaultdict

import numpy as np
import pandas as pd
import pytest

from tests.capture import kit

NAMES = {
    "s": pd.Series([1.0, 2.0, 4.0], index=list("abc")),
    "other": pd.Series([3.0, 5.0, 7.0], index=list("cad")),
    "gaps": pd.Series([1.0, np.nan, 3.0, 2.0]),
    "df": pd.DataFrame([[1, 2, 0.5], [0.3, -1, 2], [2, 2.5, 1], [0, 1, 3]], columns=list("abc")),
    "trial": pd.DataFrame(
        {
            "site": list("ababca"),
            "dose": [1.0, 2, 3, 4, 2.5, 0.5],
            "seen": [2.0, 3, np.nan, 9, 4, 1],
            "n": [3, 1, 2, 5, 4, 6],
        },
        pd.date_range("2024-01-01", periods=6, freq="2D"),
    ),
    "pd": pd,
    "defaultdict": defaultdict,
    "OrderedDict": OrderedDict,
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
pd.Series(x) + pd.Series([x[0], 1.0, x[2]]) + pd.Series(x[1], range(3))
pd.DataFrame({'a': x, 'b': 1.0, 'c': x * x[0]}) + pd.DataFrame(np.outer(x, x), columns=s.index)
pd.Series({'a': x[0], 'b': 2.0}, dtype=float) * pd.DataFrame([{'a': x[1], 'b': x[2]}]).iloc[0]
pd.DataFrame({'name': list('uvw'), 'v': x}).set_index('name').loc[['w', 'u'], 'v']
s.mul(x) + s.rsub(x[0]) + (s * x).div(s) + (s * x).pow(2)
(s * x).add(other, fill_value=x[0])
(df * x).sub(df.a * x[0], axis=0)
s.apply(lambda t: t * x[0]) + s.map(lambda t: t ** x[1]) + (s * x).apply(np.sin)
df.apply(lambda row: row.a * x[0] + row['b'] * x[1], axis=1)
(df * x).apply(lambda column: column.max() - column.min())
trial.groupby('site').dose.apply(lambda d: (d ** x[0]).sum())
d = s.copy();; e = d;; d *= x;; e
d = s.copy();; d.iloc[0] = x[0];; d['c'] = x[1];; d[d < 1] *= x[2];; d
d = df.copy();; e = d;; d['e'] = d.a * x[0];; d.loc[d.a > 0.5, 'b'] = x[1];; d.at[0, 'c'] = x[2];; e
d = df.copy();; d.a = x[0];; d[['b', 'c']] = d[['c', 'b']] * x[1:];; d
d = df * x;; d.insert(0, 'z', d.pop('b'));; d
d = df * x;; d.loc[4] = x;; d.iloc[0, 1] += x[0];; del d['a'];; d
y = s * x;; z = y.copy();; y[:] = 0;; z
y = gaps * x[0];; y.fillna(x[1], inplace=True);; y
y = gaps * x[0];; y.ffill() + y.bfill() + y.interpolate() + y.where(y > 1, x[1]) + y.count()
y = gaps * x[0];; y.mask(y.isna(), x[1]).cummax() * y.cumprod().fillna(1) + y.between(1, 2)
y = gaps ** x[0];; [y.sem(), y.skew(), y.quantile(0.3), *y.quantile([0.2, 0.6]), y.sum(min_count=1)]
y = df.a ** 2 * x[0] + x[1] * df.b;; [y.kurt(), y.corr(df.c), y.cov(df.c), y.autocorr()]
(df * x + df.a.values[:, None] * x[0]).corr() + (df * x).cov()
y = s * x;; [*y.sort_values(), *y.nlargest(2), y[y.idxmax()], y.argmin(), *y.rank(), *y.round()]
y = s * x;; [*y.pct_change().dropna(), *y.agg(['min', 'mean']), y.pipe(np.sum)]
y = s * x;; [*y.to_dict().values()]
(df * x).agg(['sum', 'std']) + (df * x).agg({'a': 'max', 'b': 'mean', 'c': 'min'})
pd.concat([s * x, other, s * x[0]]).sort_index(kind='stable')
pd.concat([df * x, df.a.rename('d') * x[0]], axis=1).stack()
np.cumsum(s * x) + np.clip(s * x, 1, 2) + np.gradient(s * x) + np.interp(s * x, [0, 9], [1, 2])
y = (s * x).astype(np.float32);; x * (y.dtype == np.float32) * isinstance(y, pd.Series)
T;; t.groupby('site').y.mean() + t.groupby('site')['y'].sum() + t.groupby(t.site).y.max()
T;; t.groupby('site').y.agg(['mean', 'std', 'count']).fillna(0)
T;; t.groupby('site').agg(a=('y', 'median'), b=('dose', 'sum'), c=('y', lambda y: y.iloc[0]))
T;; t.groupby('site', as_index=False).agg({'y': 'prod', 'n': 'sum'})[['y', 'n']]
T;; t.groupby('site').mean(numeric_only=True).fillna(0) + t.groupby('site')[['y']].first().values
T;; g = t.groupby('site').y;; (t.y - g.transform('mean')) * g.transform(lambda y: y / y.sum())
T;; g = t.groupby('site').y;; g.cumsum() + g.diff().fillna(0) + g.shift(fill_value=x[0])
T;; [part.y.sum() * len(name) for name, part in t.groupby('site')]
T;; t.groupby(['site', t.n > 2]).y.var().fillna(0) + (t.y - t.seen).groupby(t.site).std().sum()
T;; t.y.resample('4D').mean() + t.resample('4D').y.last()
T;; [row.y * len(row.site) for row in t.itertuples()] + [r['y'] * r.n for _, r in t.iterrows()]
T;; t.apply(lambda row: row.y if row.site == 'a' else row.dose * x[2], axis=1)
T;; t.merge(pd.DataFrame({'site': list('ab'), 'k': x[:2]}), on='site').sort_values('y')[['y', 'k']]
T;; t.pivot(index='n', columns='site', values='y').fillna(0).T.melt().value
T;; t.pivot_table('y', 'site', t.n > 2, fill_value=0) + pd.pivot_table(t, 'y', 'site').sum().y
b = np.zeros(3);; np.divide(x[0], s * x, out=b, where=s > 1) + b
pd.DataFrame.from_dict(OrderedDict(a=s * x, b=s))
T;; t.groupby('site').y.apply('max') + t[['y', 'dose']].apply(func='sum').y
y = pd.Series(x**2, [0.0, 1, 2]);; [y.asof(x[1]), *y.truncate(after=x[1]), y.get(x[0], x[1])]
y = pd.Series(x**2, [0.0, 1, 2]).reindex(x, method='ffill');; y * y.index
seen = {};; s.apply(lambda v, log: log.update({v: v * x[0]}), args=(seen,));; list(seen.values())
trial.site.astype('category').map(dict(zip('abc', x))).astype(float) * trial.dose
pd.DataFrame(list(df.apply(lambda row: {'u': row.a * x[0]}, axis=1)))
trial.site.map(defaultdict(float, a=x[1]))
trial.site.replace({'a': x[0], 'b': 1.0, 'c': x[1]}).astype(float)
(x[0] * pd.Series([1.0, np.inf, 2.0])).replace([np.inf, -np.inf], np.nan).fillna(x[1])
T;; g = t.groupby('site');; t['y'] = t.y**2;; t['z'] = g.y.transform('sum');; g.z.mean()
T;; t.groupby('site').y.rolling(2, min_periods=1).mean()
T;; pd.merge_asof(t[['n']].sort_values('n'), t.sort_values('n')[['n', 'y']], on='n').y
d = df.copy();; for i, row in d.iterrows(): d.loc[i, 'e'] = row.b * x[0];; d
d = pd.DataFrame(index=[0, 1], columns=['a', 'b']);; for i in 0, 1: d.loc[i] = x[i], 1;; [*d.a]
pd.Series(2 * v for v in x) + pd.DataFrame(zip(x, 'abc'))[0]
T;; t.dropna().assign(z=lambda t: t.y * t.seen).drop(columns='site').to_numpy()
T;; t.y.rolling(3).mean().dropna() + t.y.rolling(2, center=True).std().sum()
T;; (t.y - t.seen).rolling(3, min_periods=1).sum() + t.y.rolling('5D').max()
T;; t[['y', 'dose']].rolling(2).median().dropna() + t.y.rolling(2).apply(np.prod, raw=True).sum()
T;; t.y.expanding().mean() + t.y.expanding(2).var().fillna(0) + t.y.expanding().min()
T;; t.y.ewm(span=3).mean() + t.y.ewm(alpha=x[2] / 2, adjust=False).mean() + t.dose.ewm(x[0]).mean()
T;; y = t.y - t.seen;; y.ewm(halflife=2).mean() + y.ewm(com=1, ignore_na=True).std().fillna(0)
y = pd.Series(x**2, index=x);; [np.trapezoid(y, y.index), y.idxmax(), *(y * y.index)]
y = pd.Series(x**2, index=x).sort_index();; [*y.index, *y, *y.iloc[1:].reset_index().values.ravel()]
y = pd.DataFrame({'t': x, 'v': x**2}).set_index('t');; [t * r.v * r.name for t, r in y.iterrows()]
y = pd.Series([1.0, np.nan, x[0]], np.cumsum(x));; y[y != 5].interpolate('index') + y.index
""".replace("T;;", "t = trial.assign(y=x[0] * trial.dose ** x[1] + x[2]);;")
PROGRAMS = PROGRAMS.strip().splitlines()
# These look up labels that are tracked, whose values a trace cannot keep.
UNCOMPILED = ("sort_index();;", ".asof(", "reindex(x")


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.sampled(3)
def test_program(program, check):
    if check is kit.jitted and any(part in program for part in UNCOMPILED):
        check = kit.uncompiled
    check(kit.scalar(kit.function(program, **NAMES)))
