import numpy as np
from scipy import sparse
from scipy.sparse import linalg

import npgrad
from tests.vjp_rules.table import kit
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, each, real

FORMATS = ("coo", "csr", "csc", "dia", "bsr", "lil")
PLACES = [0, 2, 1, 0, 2, 0], [1, 0, 1, 0, 2, 1]  # Out of order, with one duplicate.
ENTRIES, VECTOR = real(6), real(3)
PLAIN = sparse.csc_array([[4.0, 1.0, 0.0], [2.0, 5.0, 0.0], [0.0, -1.0, 3.0]])


def build(values, name):
    format, kind = name.split("_")
    return getattr(sparse, f"coo_{kind}")((values, PLACES)).asformat(format)


def dense(result):
    return result.toarray() if sparse.issparse(result) else result


def Case(func, via, *args, dtypes=DOUBLE, orders=1, **kwargs):
    via = npgrad.differentiable(lambda *args, f=via, **kwargs: dense(f(*args, **kwargs)))
    return kit.Case(func, *args, via=via, dtypes=dtypes, orders=orders, host_only=True, **kwargs)


def Method(name, use, *args, formats=FORMATS, kind="array", **kwargs):
    """A row for each different function that these formats have under this name."""
    owners = {getattr(getattr(sparse, f"{f}_{kind}"), name, None): f for f in reversed(formats)}
    owners.pop(None, None)

    def via(cls, values, *args):
        return use(build(values, cls), *args)

    cases = [Case(f, via, f"{of}_{kind}", ENTRIES, *args, **kwargs) for f, of in owners.items()]
    return [row for case in cases for row in case]


def Plain(name, *args, **kwargs):
    return Method(name, lambda a, *args: getattr(a, name)(*args), *args, **kwargs)


def InPlace(name, *args, **kwargs):
    def use(a, *args):
        getattr(a, name)(*args)
        return a

    return Method(name, use, *args, **kwargs)


def system(values):
    return (build(values, "csc_array") + 4 * PLAIN).tocsc()


OTHER_SOLVERS = [
    getattr(linalg, name) for name in "bicg cgs qmr tfqmr minres lgmres gcrotmk lsqr lsmr".split()
]


def unpreconditioned(solver):
    def call(values, b):
        a = system(values)
        if solver in (linalg.lsqr, linalg.lsmr):
            return solver(a, b, 0.3, atol=1e-14, btol=1e-14)[0]
        return solver(a + a.T, b, rtol=1e-13)[0]

    return call


def iterated(solver):
    def call(values, b):
        a = system(values)
        a = a.conj().T @ a if solver is linalg.cg else a
        return solver(a, b, b, rtol=1e-13, M=sparse.diags_array(1 / a.diagonal()))[0]

    return call


def lowest_modes(potential):
    w, v = linalg.eigsh(PLAIN + PLAIN.T + sparse.diags(potential), 2, sigma=0, v0=np.ones(3))
    return w, v**2


ROWS = [
    *(
        Case(cls, cls, real(2, 2) if format in ("dia", "lil") else (ENTRIES, PLACES))
        for format in FORMATS
        for cls in (getattr(sparse, f"{format}_{kind}") for kind in ("array", "matrix"))
    ),
    Case(sparse.csr_array, sparse.csr_array, (VECTOR, [1, 1, 0], [0, 2, 3]), dtypes=FLOAT),
    Plain("tocsr", formats=["coo", "csc", "dia", "bsr", "lil"]),
    Plain("tocsc", formats=["coo", "csr", "dia"]),
    Plain("tocoo", formats=["dia"]),
    Plain("tobsr", (1, 3), formats=["csr"]),
    Plain("tolil", formats=["csr"]),
    Plain("transpose", formats=["bsr"]),
    Plain("copy", formats=["lil"]),
    Plain("toarray"),
    Plain("todense"),
    Method("todense", lambda a: np.asarray(a.todense()), kind="matrix"),
    Plain("diagonal", 1),
    Plain("getrow", 0, formats=["csr", "lil"], kind="matrix"),
    Plain("getcol", 1, kind="matrix"),
    Plain("sum", each(None, 1)),
    Plain("multiply", real(3, 1)),
    Plain("__getitem__", ([2, 0], slice(1, None)), formats=["csc", "lil"]),
    Plain("__matmul__", each(VECTOR, real(3, 2)), formats=["csr"], dtypes=COMPLEX, orders=2),
    Plain("__rmatmul__", real(2, 3), formats=["csc", "coo"], dtypes=FLOAT),
    Plain("__mul__", each(real(), VECTOR), kind="matrix"),
    Plain("__rmul__", VECTOR, kind="matrix"),
    Plain("__rsub__", real(3, 3)),
    Method("__matmul__", lambda a: a @ PLAIN @ a.T, formats=["coo"], orders=2),
    Method("multiply", lambda a: a * a.T, formats=["csr"]),
    Method("__add__", lambda a: a + PLAIN),
    Method("__sub__", lambda a: a - a.T),
    InPlace("sum_duplicates", formats=["coo", "csr"]),
    InPlace("eliminate_zeros", formats=["coo", "csr"]),
    InPlace("sort_indices", formats=["csr"]),
    InPlace("__setitem__", ([0, 1], [1, 1]), real(2), formats=["csr", "lil", "coo"]),
    InPlace("setdiag", VECTOR),
    *(
        Case(f, lambda values, f=f: f([build(values, "csr_array"), PLAIN.tocsr()]), ENTRIES)
        for f in (sparse.hstack, sparse.vstack)
    ),
    *(
        Case(f, lambda values, f=f: f([[build(values, "coo_array"), None], [None, PLAIN]]), ENTRIES)
        for f in (sparse.bmat, sparse.block_array)
    ),
    Case(
        linalg.spsolve,
        lambda values, b, format: linalg.spsolve(system(values).asformat(format), b),
        ENTRIES,
        real(3, 2),
        each("csc", "csr"),
        dtypes=COMPLEX,
        orders=2,
    ),
    Case(
        linalg.splu,
        lambda values, b, trans: linalg.splu(system(values)).solve(b, trans),
        ENTRIES,
        VECTOR,
        each("N", "H"),
        dtypes=COMPLEX,
    ),
    Case(linalg.SuperLU.solve, lambda b: linalg.splu(PLAIN).solve(b, "T"), VECTOR),
    Case(linalg.cg, iterated(linalg.cg), ENTRIES, VECTOR, dtypes=COMPLEX, orders=2),
    *(Case(f, iterated(f), ENTRIES, VECTOR) for f in (linalg.bicgstab, linalg.gmres)),
    *(Case(f, unpreconditioned(f), ENTRIES, VECTOR) for f in OTHER_SOLVERS),
    Case(linalg.eigsh, lowest_modes, VECTOR, orders=2),
    Case(
        linalg.expm_multiply,
        lambda values, b: linalg.expm_multiply(build(values / 4, "csc_matrix"), b),
        ENTRIES,
        VECTOR,
    ),
]
