"""``progress=True`` reports on stderr and leaves the result as it is."""

import itertools

import numpy as np
import pytest

from npgrad.optim import curve_fit, least_squares, minimize, progress

T = np.linspace(0, 2, 9)
SEEN = 3 * np.exp(-T) + 0.1 * np.cos(9 * T)


def decay(t, a, k):
    return a * np.exp(-k * t)


def misfit(p):
    return decay(T, *p) - SEEN


def squares(p):
    return np.sum(misfit(p) ** 2)


FITS = {
    "minimize": lambda **kw: minimize(squares, [1, 1], **kw).x,
    "simplex": lambda **kw: minimize(squares, [1, 1], method="Nelder-Mead", **kw).x,
    "least_squares": lambda **kw: least_squares(misfit, [1, 1], **kw).x,
    "differences": lambda **kw: least_squares(misfit, [1, 1], "2-point", **kw).x,
    "curve_fit": lambda **kw: curve_fit(decay, T, list(SEEN), **kw)[0],
    "curve_fit with jac": lambda **kw: curve_fit(decay, T, SEEN, jac="2-point", method="trf", **kw)[
        0
    ],
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_lines_come_once_a_second_and_at_the_end(fit, capsys, monkeypatch):
    quiet = fit()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 0.4).__next__)
    np.testing.assert_array_equal(fit(progress=True), quiet)
    out, err = capsys.readouterr()
    *running, last = err.splitlines()
    calls = int(last.split(" calls")[0].split()[-1])
    assert not out and len(running) == calls // 3 > 0
    assert "done" in last and float(last.split()[-1]) == pytest.approx(squares(quiet), rel=1e-4)


def test_a_cost_that_is_not_known_is_left_out(capsys):
    curve_fit(decay, T, SEEN, sigma=np.eye(9), progress=True)
    assert capsys.readouterr().err.endswith(" calls\n")
