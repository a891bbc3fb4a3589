import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, each, real

ALL = FLOAT + COMPLEX
MASK = np.array([[True, False, True], [False, True, True]])
PICKS = np.array([[2, 0], [1, 1]])


def Writes(func, *args, **kwargs):
    """Rows in which ``func`` changes a copy of its first argument."""

    def via(x, *args, **kwargs):
        y = np.copy(x)
        assert func(y, *args, **kwargs) is None
        return y

    return Case(func, *args, via=via, **kwargs)


ROWS = [
    Writes(np.put, real(2, 3), [4, -1, 4], each(real(), real(2), real(4), []), dtypes=ALL),
    Writes(np.put, real(3), [-5, 7], real(2), mode=each("wrap", "clip")),
    Writes(np.put, real(), 0, real()),
    Writes(np.put_along_axis, real(2, 3), PICKS, each(real(2, 2), real(2), 1), 1, dtypes=ALL),
    Writes(np.put_along_axis, real(4), PICKS[0], real(2), None),
    Writes(np.putmask, real(2, 3), MASK, each(real(), real(4), [1, 2], []), dtypes=ALL),
    Writes(np.place, real(2, 3), MASK.ravel(), each(real(3), real(5), 1), dtypes=ALL),
    Writes(np.copyto, real(2, 3), each(real(1, 1, 3), 2), where=each(True, MASK), dtypes=ALL),
    Writes(np.copyto, each(real(), real(0)), real(), casting="no"),
    Writes(np.fill_diagonal, real(3, 3), each(real(), real(2), real(3), 0), dtypes=ALL),
    Writes(np.fill_diagonal, real(5, 2), real(3), wrap=each(False, True), dtypes=DOUBLE),
    Writes(np.fill_diagonal, each(real(2, 2, 2), real(2, 4), real(0, 0)), real(), dtypes=DOUBLE),
]
