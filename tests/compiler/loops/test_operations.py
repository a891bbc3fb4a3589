"""NumPy, math and SciPy in the body of a compiled loop."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.special

import npgrad
from tests.compiler.loops import kit

NAMES = {
    "math": math,
    "la": np.linalg,
    "special": scipy.special,
    "sla": scipy.linalg,
    "sfft": scipy.fft,
    "A": np.array([[2.0, 0.3, -0.4], [0.1, 1.5, 0.6], [-2.7, 0.2, 1.8]]),
    "K": np.array([2, 0, 2, 2, 1]),
    "GRID": np.linspace(0.5, 1.2, 6),
    "W": np.cos(np.arange(1.0, 101.0)),
}

# In each row, `v` is a positive vector of 3 that moves with `i`, `s` is its first element, and `m`
# is a matrix that is not symmetric. Statements end in `;`, and `|` separates the results.
NATIVE = """
np.sin(v) * np.tan(v / 2) + np.arctan2(v, s) + np.hypot(v, s) + np.arcsinh(v) * np.cosh(v)
np.expm1(v) * np.log1p(v) + np.cbrt(-v) + np.log10(v) + np.logaddexp(v, s) + np.exp2(v)
v**s + v**-2 + 2**v + (-v) ** 3 + v % 0.3 + v // 0.3 + np.fmod(-v, 0.3) + (-v) % s
np.clip(v, 0.5, s + 0.1) + np.sign(v - 1) * abs(v - 1) + np.copysign(v, 1 - s) + np.round(v, 1)
math.erf(s) + math.lgamma(s) + math.atan2(s, v[1]) + math.log(s, 3) + math.hypot(s, 2, v[2])
math.floor(5 * s) * s + round(7 * s) * s + int(-3 * s) * s + max(s, 0.7) + min(v) + math.fabs(-s)
special.expit(v) + special.erfc(v) + special.gammaln(v) + special.xlogy(v, s) + special.ndtr(v)
special.logsumexp(v) | special.logsumexp(m, axis=0) | special.softmax(v)
h = v.astype(np.float32); np.exp(h) * 0.1 + h / 3 | h.sum() | h * v
(K - i) // 3 * s | (K - i) % 3 * s | ((K << 2) ^ i) * s | K**2 / (i + 1) * s | -i // 4 * s
(K.astype(np.uint8) * 100 + np.uint8(i)) * s | (20 * v).astype(int) * v | (K > 0).sum() * s
b = v > 0.7; (b & (v < 1.3)) * v + ~b * s + (b + b) * v | b.any() * s + b.all() | np.isfinite(v) * v
z = v + 1j * v[::-1]; np.exp(z) / z + np.sqrt(z) * np.log(z) | abs(z) + np.angle(z) | z.conj() ** 2
z = v * np.exp(1j * s); np.vdot(z, z * z) | z @ m | la.norm(z) | z.mean() | complex(s, v[1]) ** 1.5
m.sum(axis=0) | m.mean(axis=-1, keepdims=True) | m.prod(axis=1) | m.var(axis=0) | m.std(ddof=1)
m.max(axis=0) | m.min(axis=1) | v[np.argmax(v)] | m.argmin(axis=1) * v | np.ptp(v)
t = np.array([[s, s, 0.1], [s, v[1], v[1]]]); t.max() | t.max(axis=1) | t.min(0) | t.argmax() * s
np.maximum(v, s) | np.minimum(s, v) | np.clip(v, s, 2) | abs(v - s) | max(s, x[0]) | np.fmax(v, s)
np.prod(v * (K[:3] > 0)) | np.prod(v - s) | np.cumprod(v - v[1])
la.norm(v) | la.norm(m) | la.norm(m, axis=1) | la.norm(v - 1, 1) | la.norm(v, np.inf)
la.norm(v * (i % 2)) | la.norm(m * K[:3], axis=0) | np.hypot(s * (i % 2), 0.0)
m @ v | v @ m | m.T @ m | np.dot(v, v) | np.outer(v, v[:2]) | np.cross(v, m[0]) | np.trace(m)
np.stack([m, m.T]) @ m | np.einsum("ij,j->i", m, v) | np.einsum("ij,kj", m, A) | np.einsum("ii", m)
la.solve(m, v) | la.solve(m, m.T) | la.inv(m)
la.det(m) | la.slogdet(-m)[0] * la.slogdet(m)[1] | la.det(m[:2, :2])
la.cholesky(m @ m.T) | la.cholesky(m + 4 * np.eye(3)) | np.diag(m) | np.diag(v)
np.cumsum(v) | m.cumsum(axis=1) | np.cumsum(m) | np.diff(v) | np.diff(m, axis=0)
np.interp(s, GRID, GRID**2) | np.interp(v, GRID, s * GRID**2) | np.interp(1.0, np.cumsum(v), v)
np.searchsorted(GRID, s) * s | np.searchsorted(GRID, GRID[i % 6], side="right") * s
np.roll(v, i) | np.roll(m, -1, axis=1) | np.roll(m, 4) | np.flip(m, 0) | m.T.reshape(-1)
np.concatenate([v, [s], m[1]]) | np.vstack([m, v]) | np.append(v, s) | np.column_stack([v, v * v])
v[v > 0.7].sum() | np.where(m > 1, m, s) | np.sum(m[m > s] ** 2) | m[v > 0.7].sum(axis=0)
u = v.copy(); u[u > 0.7] *= s; u[v < 0.5] = s; u
v[K] | m[K, K[::-1]] | m[:, K] | m[i % 3, -1] | v[[0, 0, -1]] | np.take(v, K)
u = v.copy(); u[K] = s * GRID[:5]; w = v.copy(); w[K] += v[K] ** 2; u | w
u = v.copy(); np.add.at(u, K, v[K] * s); np.add.at(u, K, s); u | np.bincount(K, weights=v[K])
u = np.empty(3); np.multiply(v, s, out=u); np.sin(u, out=u); np.add(u[::-1], v, out=u); u
u = v.copy(); np.divide(s, v, out=u, where=v > 0.7); w = np.empty(3); np.dot(m, v, out=w); u | w
past[i + 2] = s; past[: i + 3].mean() | past[: i + 3].std() | past[max(i - 4, 0) : i + 3].max()
past[i + 2] = s; np.sum((past[:i] - s) ** 2) | past[:i] @ DATA[:i][::-1] | past[i::-2].sum()
"""
CALLED = {
    "fft": "np.fft.fft(v) | np.fft.irfft(np.fft.rfft(m) ** 2)",
    "ifft": "np.fft.ifft2(m * 1j + s, norm='ortho') | np.fft.fft(m.T, 4, 0) | np.fft.rfft(v, 2)",
    "dct": "sfft.dct(m, axis=0) | sfft.idst(v, 1) | sfft.dct(v, n=2)",
    "sort": "np.sort(v) | np.sort(m, axis=0) | v[np.argsort(-v)] | np.median(v)",
    "eigh": "w, q = la.eigh(m + m.T); w | q**2",
    "svd": "la.svd(m, compute_uv=False) | la.pinv(m)",
    "expm": "sla.expm(m / 4)",
    "solve_triangular": "sla.solve_triangular(m, v, lower=True)",
}


def program(row):
    *statements, results = row.split("; ")
    return kit.function(
        f"""
        total, past = 0.0, np.linspace(0.0, 0.1, 30)
        for i in range(24):
            v = x + 0.3 * np.sin(i + np.arange(3.0))
            s, m = v[0], A + 0.1 * v
            {"; ".join(statements)}
            {"; ".join(f"total = total + weigh({y})" for y in results.split(" | "))}
        return total
        """,
        weigh=weigh,
        **NAMES,
    )


def weigh(y, weights=NAMES["W"]):
    y = np.ravel(y)
    return np.sum((y.real + 0.5 * y.imag) * weights[: y.size])


@pytest.mark.parametrize("row", NATIVE.strip().splitlines())
def test_an_operation_in_a_loop(row):
    rtol = 1e-5 if "float32" in row else 1e-9
    kit.agrees(npgrad.value_and_grad(program(row)), kit.X, rtol=rtol)


@pytest.mark.parametrize("name", CALLED)
def test_an_operation_without_native_code_is_called_from_the_loop(name):
    loops = kit.agrees(npgrad.value_and_grad(program(CALLED[name])), kit.X)
    called = [text for record in loops.values() for text in record.callbacks]
    assert any(name in text for text in called), called


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_gradient_has_the_dtype_of_the_argument(dtype):
    f = kit.function("""
        u = x
        for i in range(24):
            u = 0.9 * u + 0.1 * np.sin(u * x[::-1])
        return np.sum(np.abs(u) ** 2)
    """)
    x = (kit.X + (0.2j if dtype is np.complex128 else 0)).astype(dtype)
    kit.agrees(npgrad.value_and_grad(f), x, rtol=1e-4 if dtype is np.float32 else 1e-9)


def test_an_unused_lane_of_an_fft_hides_an_infinite_slope():
    f = kit.function("""
        total = 0.0
        for d in DATA[:40]:
            total += np.abs(np.fft.fft(np.sqrt(np.outer([0, 1 + d * d], x)))[1, 1])
        return total
    """)
    kit.agrees(npgrad.value_and_grad(f), kit.X)
