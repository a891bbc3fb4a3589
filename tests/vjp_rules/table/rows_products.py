import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, numpy_before, real

ALL = FLOAT + COMPLEX


def write_to_diagonal(subscripts, a, v):
    a = a * 2
    np.einsum(subscripts, a)[...] *= v
    return a


def into_buffer(func):
    def call(*args):
        out = np.zeros_like(args[-1], shape=(2,))
        assert func(*args, out=out) is out
        return out

    return call


def einsum(subscripts, *shapes, dtypes=DOUBLE, **kwargs):
    return Case(np.einsum, subscripts, *[real(*shape) for shape in shapes], dtypes=dtypes, **kwargs)


def skip_nan_row(x):
    return np.einsum("ij,j->i", np.array([[1.0, 2.0], [np.nan, np.inf]]), x)[0]


# NumPy 2.5 no longer takes vectors in the plane.
VECTORS = each(real(2), real(3)) if numpy_before("2.5.0") else real(3)
ROWS = [
    Case(np.dot, each(real(), real(2), real(1, 2)), each(real(2), real(2, 3)), dtypes=ALL),
    Case(np.dot, real(2, 1, 2), each(real(2), real(2, 2, 1), 2.0, [1, 2]), dtypes=FLOAT),
    Case(np.dot, real(2, 0), each(real(0), real(1, 0, 2))),
    Case(np.dot, real(2, 3), real(3), via=into_buffer(np.dot)),
    Case(np.vdot, real(2, 2), real(4), dtypes=ALL),
    Case(np.inner, each(real(), real(2), real(2, 1, 2)), each(real(2), real(3, 2)), dtypes=DOUBLE),
    Case(np.inner, real(2), real(2, 1, 2), dtypes=ALL),
    Case(np.outer, each(real(), real(0), real(2, 2)), real(2), dtypes=ALL),
    Case(np.linalg.outer, real(2), real(3)),
    Case(np.linalg.matmul, real(2, 3), real(3)),
    Case(np.tensordot, real(2, 2), real(2, 2), each(0, 1, 2, (0, -1), ([1, 0], [0, 1]))),
    Case(np.linalg.tensordot, real(2, 3), real(3, 1), axes=1, dtypes=ALL),
    Case(np.kron, each(real(), real(2), real(2, 1, 2)), real(2, 2), dtypes=DOUBLE),
    Case(np.kron, real(2), each(real(0), real(2)), dtypes=ALL),
    Case(np.cross, real(3), real(2, 3), dtypes=ALL),
    Case(np.cross, real(3, 2), real(1, 3), axisa=0, axisc=0, dtypes=DOUBLE),
    Case(np.cross, VECTORS, VECTORS, dtypes=DOUBLE),
    Case(np.linalg.cross, real(3, 1), real(3, 2), axis=0, dtypes=DOUBLE),
    Case(np.trace, real(2, 3), each(0, 1, -3), dtypes=ALL),
    Case(np.trace, real(2, 2, 2), axis1=2, axis2=0, dtype=np.complex128),
    Case(np.linalg.trace, real(2, 2, 3), offset=1),
    Case(np.vecdot, real(2, 2), each(real(2), real(1, 2)), dtypes=ALL),
    Case(np.vecdot, real(2, 3), real(2), axis=0, keepdims=each(False, True), dtypes=DOUBLE),
    Case(np.linalg.vecdot, real(2), real(2), dtypes=ALL),
    Case(np.matvec, real(3, 2), each(real(2), real(2, 2)), dtypes=ALL),
    Case(np.vecmat, each(real(2), real(2, 2)), real(2, 3), dtypes=ALL),
    Case(np.linalg.multi_dot, [real(2), real(2, 3), real(3, 1), real(1)], dtypes=ALL),
    Case(np.linalg.multi_dot, each([real(2), real(2)], [real(1, 2), real(2, 2), real(2)])),
    einsum("ij,jk", (2, 3), (3, 2), dtypes=ALL),
    einsum("ij, jk -> ki", (2, 1), (3, 2), order=each("C", "F", "A"), optimize=True),
    einsum("ba", (2, 3)),
    einsum("i", (2,)),
    einsum("", ()),
    einsum("ii", (2, 2), dtypes=ALL),
    einsum("iji->ji", (2, 3, 2)),
    einsum("ij->", (2, 3)),
    einsum("aB,c", (2, 1), (2,)),
    einsum("iij,k->j", (2, 2, 2), (2,)),
    einsum("...i,...i", (2, 1, 2), (3, 2)),
    einsum("i...,i->...", (2, 2, 1), (2,)),
    einsum("...i->i", (2, 2), optimize=True),
    einsum(",i->i", (), (2,), dtypes=ALL),
    einsum("ij,jk", (2, 0), (0, 2)),
    einsum("i,i", (1,), (0,)),
    einsum("i,i", (2,), (2,), dtype=np.complex128),
    einsum(
        "i,ij,j->j",
        *[(2,), (2, 2), (2,)],
        optimize=each(False, "optimal", ("greedy", 1), ["einsum_path", (0, 2), (0, 1)]),
    ),
    Case(np.einsum, "i,i,", real(2), [1, 2], 2.0),
    Case(np.einsum, real(2, 3), [0, 27], real(3), [27], dtypes=DOUBLE),
    Case(np.einsum, real(2, 3), [..., 1], real(2), [2], [2, ..., 1], dtypes=DOUBLE),
    Case(np.einsum, "ij,j", real(2, 3), real(3), via=into_buffer(np.einsum)),
    Case(np.einsum, "ii->i", real(2, 2), real(2), via=write_to_diagonal),
    Case(
        np.einsum_path, "i,i", real(2), real(2), via=lambda *a: np.einsum_path(*a)[0][1], orders=0
    ),
    Exact(skip_nan_row, [1.0, 1.0], grad=[1.0, 2.0]),
]
