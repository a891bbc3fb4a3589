"""Well-known numerical kernels as Python loops over NumPy slices.

Each function builds ``(loss, starting point)``.
"""

import numpy as np


def _random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def _positive_definite(n):
    a = _random(n, n) - 1
    return a @ a.T / n + np.eye(n)


def jacobi_1d():
    """Two vectors that a helper updates from each other in place."""

    def kernel(steps, A, B):
        for _ in range(steps):
            B[1:-1] = (A[:-2] + A[1:-1] + A[2:]) / 3
            A[1:-1] = (B[:-2] + B[1:-1] + B[2:]) / 3

    def loss(x):
        A, B = x.copy(), x.copy()
        kernel(2_000, A, B)
        return np.sum(A**2)

    return loss, _random(2_000)


def heat_3d():
    """A seven-point stencil on swapped buffers."""

    def loss(x):
        A, B = x.copy(), x.copy()
        for _ in range(100):
            centre = A[1:-1, 1:-1, 1:-1]
            B[1:-1, 1:-1, 1:-1] = centre + 0.125 * (
                (A[2:, 1:-1, 1:-1] - 2 * centre + A[:-2, 1:-1, 1:-1])
                + (A[1:-1, 2:, 1:-1] - 2 * centre + A[1:-1, :-2, 1:-1])
                + (A[1:-1, 1:-1, 2:] - 2 * centre + A[1:-1, 1:-1, :-2])
            )
            A, B = B, A
        return np.sum(A**2)

    return loss, _random(36, 36, 36)


def seidel_2d():
    """A row updated as a slice, then swept element by element."""

    def loss(x):
        A, n = x.copy(), len(x)
        for _ in range(20):
            for i in range(1, n - 1):
                above = A[i - 1, :-2] + A[i - 1, 1:-1] + A[i - 1, 2:]
                below = A[i + 1, :-2] + A[i + 1, 1:-1] + A[i + 1, 2:]
                A[i, 1:-1] += above + below + A[i, 2:]
                for j in range(1, n - 1):
                    A[i, j] += A[i, j - 1]
                    A[i, j] /= 9
        return np.sum(A**2)

    return loss, _random(60, 60)


def fdtd_2d():
    """Three staggered fields updated in place, with a source on one edge."""
    source = np.sin(np.arange(200) / 10)

    def loss(x):
        ex, ey, hz = x[0].copy(), x[1].copy(), x[2].copy()
        for t in range(len(source)):
            ey[0, :] = source[t]
            ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
            ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
            hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
        return np.sum(hz**2)

    return loss, _random(3, 120, 140)


def adi():
    """Tridiagonal sweeps along columns, forwards and backwards, on transposed views."""

    def sweep(u, v, r):
        n = len(u)
        p, q = np.zeros_like(u), np.zeros_like(u)
        q[1:-1, 0] = v[1:-1, 0]
        for j in range(1, n - 1):
            pivot = 1 + 2 * r - r * p[1:-1, j - 1]
            rhs = r * (u[:-2, j] + u[2:, j]) + (1 - 2 * r) * u[1:-1, j]
            p[1:-1, j] = r / pivot
            q[1:-1, j] = (rhs + r * q[1:-1, j - 1]) / pivot
        for j in range(n - 2, 0, -1):
            v[1:-1, j] = p[1:-1, j] * v[1:-1, j + 1] + q[1:-1, j]

    def loss(x):
        u, v = x.copy(), x.copy()
        for _ in range(20):
            sweep(u, v, 0.4)
            sweep(v.T, u.T, 0.4)
        return np.sum(u**2)

    return loss, _random(80, 80)


def cholesky():
    """Dot products of row prefixes that grow."""

    def loss(x):
        A = x.copy()
        for i in range(A.shape[0]):
            for j in range(i):
                A[i, j] -= np.dot(A[i, :j], A[j, :j])
                A[i, j] /= A[j, j]
            A[i, i] = np.sqrt(A[i, i] - np.dot(A[i, :i], A[i, :i]))
        return np.sum(np.tril(A))

    return loss, _positive_definite(180)


def ludcmp():
    """An LU factorisation in place, then two triangular solves."""
    b = _random(130, seed=1)

    def loss(matrix):
        A, n = matrix.copy(), len(b)
        x, y = np.zeros_like(b), np.zeros_like(b)
        for i in range(n):
            for j in range(i):
                A[i, j] = (A[i, j] - A[i, :j] @ A[:j, j]) / A[j, j]
            for j in range(i, n):
                A[i, j] -= A[i, :i] @ A[:i, j]
        for i in range(n):
            y[i] = b[i] - A[i, :i] @ y[:i]
        for i in range(n - 1, -1, -1):
            x[i] = (y[i] - A[i, i + 1 :] @ x[i + 1 :]) / A[i, i]
        return x @ x

    return loss, _positive_definite(130)


def trmm():
    """A triangular product by dot products of column suffixes."""

    def loss(x):
        A, B = x[0], x[1].copy()
        for i in range(B.shape[0]):
            for j in range(B.shape[1]):
                B[i, j] += np.dot(A[i + 1 :, i], B[i + 1 :, j])
        B *= 1.5
        return np.mean(B**2)

    return loss, _random(2, 130, 130)


def syr2k():
    """A symmetric rank-2k update, one row prefix at a time."""

    def loss(x):
        A, B, C = x[0], x[1], x[2].copy()
        for i in range(A.shape[0]):
            C[i, : i + 1] *= 1.2
            for k in range(A.shape[1]):
                C[i, : i + 1] += 1.5 * A[: i + 1, k] * B[i, k] + 1.5 * B[: i + 1, k] * A[i, k]
        return np.mean(C**2)

    return loss, _random(3, 90, 90)


def gramschmidt():
    """Columns orthogonalised against each other in place."""

    def loss(x):
        A, n = x.copy(), x.shape[1]
        Q, R = np.zeros_like(A), np.zeros((n, n), dtype=A.dtype)
        for k in range(n):
            R[k, k] = np.linalg.norm(A[:, k])
            Q[:, k] = A[:, k] / R[k, k]
            for j in range(k + 1, n):
                R[k, j] = Q[:, k] @ A[:, j]
                A[:, j] -= R[k, j] * Q[:, k]
        return np.sum(R) + np.sum(Q**3)

    return loss, _random(150, 120)


def durbin():
    """Flipped prefixes, one of which overlaps the slice that it updates."""

    def loss(r):
        y = np.empty_like(r)
        y[0] = alpha = -r[0]
        beta = 1.0
        for k in range(1, len(r)):
            beta *= 1 - alpha**2
            alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
            y[:k] += alpha * np.flip(y[:k])
            y[k] = alpha
        return np.sum(y**2)

    return loss, 0.4 / np.arange(1, 2_501) ** 1.5


def deriche():
    """Recursive filters along each axis of an image, in both directions."""

    def smooth(image, alpha):
        e = np.exp(-alpha)
        k = (1 - e) ** 2 / (1 + 2 * alpha * e - e**2)
        ahead, back = np.zeros_like(image), np.zeros_like(image)
        for j in range(2, image.shape[1]):
            fed = k * (image[:, j] + e * (alpha - 1) * image[:, j - 1])
            ahead[:, j] = fed + 2 * e * ahead[:, j - 1] - e**2 * ahead[:, j - 2]
        for j in range(image.shape[1] - 3, -1, -1):
            fed = k * e * ((alpha + 1) * image[:, j + 1] - e * image[:, j + 2])
            back[:, j] = fed + 2 * e * back[:, j + 1] - e**2 * back[:, j + 2]
        return ahead + back

    def loss(image):
        return np.mean(smooth(smooth(image, 0.25).T, 0.25) ** 2)

    return loss, _random(400, 500)


def correlation():
    """A vector times a block that shrinks, assigned to a row and a column at once."""

    def loss(x):
        data = (x - x.mean(axis=0)) / (np.sqrt(len(x)) * x.std(axis=0))
        m = data.shape[1]
        corr = np.eye(m, dtype=data.dtype)
        for i in range(m - 1):
            corr[i + 1 :, i] = corr[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
        return np.sum(corr**2)

    return loss, _random(600, 500)


def floyd_warshall():
    """A whole matrix relaxed through np.add.outer."""

    def loss(x):
        path = x.copy()
        for k in range(path.shape[0]):
            path[:] = np.minimum(path, np.add.outer(path[:, k], path[k, :]))
        return np.sum(path)

    return loss, _random(220, 220) ** 6


def nussinov():
    """A triangular table of maxima, with three nested scalar loops."""
    bases = np.random.default_rng(2).integers(0, 4, 70)

    def loss(energy):
        n = len(bases)
        table = np.zeros((n, n))
        for i in range(n - 1, -1, -1):
            for j in range(i + 1, n):
                table[i, j] = max(table[i, j - 1], table[i + 1, j])
                if i < j - 1 and bases[i] + bases[j] == 3:
                    table[i, j] = max(table[i, j], table[i + 1, j - 1] + energy[i, j])
                for k in range(i + 1, j):
                    table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
        return table[0, -1]

    return loss, _random(70, 70)


def spmv():
    """Rows of a CSR matrix, each a slice of values and a gather by columns."""
    rng = np.random.default_rng(3)
    indptr = np.concatenate([[0], np.cumsum(rng.integers(1, 16, 10_000))]).astype(np.int32)
    indices = rng.integers(0, 10_000, indptr[-1]).astype(np.int32)

    def loss(p):
        x, data = p[:10_000], p[10_000:]
        y = np.empty(indptr.size - 1, data.dtype)
        for i in range(indptr.size - 1):
            columns = indices[indptr[i] : indptr[i + 1]]
            y[i] = data[indptr[i] : indptr[i + 1]] @ x[columns]
        return np.mean(y**2)

    return loss, _random(10_000 + indptr[-1])


def cavity_flow():
    """Navier-Stokes with an inner pressure iteration and boundary rows."""
    n, dt = 41, 0.001
    h = 2 / (n - 1)

    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)

    def around(f):
        return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]

    def loss(x):
        nu, rho, lid = x
        u, v, p = (np.zeros((n, n)) for _ in range(3))
        for _ in range(60):
            un, vn = u.copy(), v.copy()
            b = rho * ((ddx(u) + ddy(v)) / dt - ddx(u) ** 2 - 2 * ddy(u) * ddx(v) - ddy(v) ** 2)
            for _ in range(30):
                p[1:-1, 1:-1] = (around(p) - h**2 * b) / 4
                p[:, -1], p[:, 0] = p[:, -2], p[:, 1]
                p[0, :] = p[1, :]
                p[-1, :] = 0
            for new, old, push in ((u, un, ddx(p)), (v, vn, ddy(p))):
                carried = un[1:-1, 1:-1] * ddx(old) + vn[1:-1, 1:-1] * ddy(old)
                spread = nu * (around(old) - 4 * old[1:-1, 1:-1]) / h**2
                new[1:-1, 1:-1] += dt * (spread - carried - push / rho)
            u[-1, :] = lid
        return np.sum(u**2 + v**2)

    return loss, np.array([0.1, 1.0, 1.0])


def nbody():
    """Leapfrog with all pairs by broadcasting, a masked power and np.hstack."""
    mass = _random(50, 1, seed=4) / 50

    def acceleration(pos):
        x, y, z = pos[:, 0:1], pos[:, 1:2], pos[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        inv_r3 = dx**2 + dy**2 + dz**2 + 0.1**2
        inv_r3[inv_r3 > 0] = inv_r3[inv_r3 > 0] ** -1.5
        return np.hstack(((dx * inv_r3) @ mass, (dy * inv_r3) @ mass, (dz * inv_r3) @ mass))

    def loss(start):
        pos, vel, dt = start.copy(), np.zeros_like(start), 0.002
        acc, energy = acceleration(pos), np.zeros(300)
        for i in range(300):
            vel += acc * dt / 2
            pos += vel * dt
            acc = acceleration(pos)
            vel += acc * dt / 2
            energy[i] = 0.5 * np.sum(mass * vel**2)
        return energy.mean()

    return loss, _random(50, 3)


def conv2d():
    """A window for each output pixel, broadcast to five dimensions and summed over three."""
    images = _random(4, 32, 32, 3, seed=5)

    def loss(weights):
        k, size = weights.shape[0], images.shape[1] - weights.shape[0] + 1
        output = np.empty((len(images), size, size, weights.shape[3]))
        for i in range(size):
            for j in range(size):
                window = images[:, i : i + k, j : j + k, :, np.newaxis]
                output[:, i, j, :] = np.sum(window * weights[np.newaxis], axis=(1, 2, 3))
        return np.mean(output**2)

    return loss, _random(5, 5, 3, 16) - 1


def conjugate_gradient():
    """Matrix-vector products and vector updates until the residual is small."""
    b = _random(300, seed=6)
    laplacian = 2 * np.eye(300) - np.eye(300, k=1) - np.eye(300, k=-1)

    def loss(shift):
        A = laplacian + np.diag(shift)
        x, r, p = np.zeros_like(b), b.copy(), b.copy()
        squared = r @ r
        while np.sqrt(squared) > 1e-11:
            Ap = A @ p
            alpha = squared / (p @ Ap)
            x += alpha * p
            r -= alpha * Ap
            squared, before = r @ r, squared
            p = r + squared / before * p
        return b @ x

    return loss, 0.01 * _random(300)


WORKLOADS = [
    jacobi_1d, heat_3d, seidel_2d, fdtd_2d, adi, cholesky, ludcmp, trmm, syr2k, gramschmidt,
    durbin, deriche, correlation, floyd_warshall, nussinov, spmv, cavity_flow, nbody, conv2d,
    conjugate_gradient,
]  # fmt: skip
