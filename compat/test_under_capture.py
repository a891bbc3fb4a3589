"""The comparison of NumPy's own tests with and without capture works, and can fail."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from npgrad.capture.entered_functions import SUPPORTED

# Each test but the first looks for hooks in one kind of code, so it has to differ.
PRYING = """
import sys
import warnings

import numpy as np


def is_plain(frame):
    return not any(map(callable, frame.f_code.co_consts))


class Spy:
    def __len__(self):
        assert is_plain(sys._getframe().f_back)
        return 2

    def __getitem__(self, i):
        return [1.0, 2.0][i]


def test_same():
    assert np.trim_zeros([0, 1]) == [1]


def test_itself():
    assert is_plain(sys._getframe())


def test_dispatched():
    np.diff(Spy())


def test_plain_arguments():
    seen = []
    with np.errstate(divide="call", call=lambda *_: seen.append(is_plain(sys._getframe().f_back))):
        np.polynomial.polyutils.mapparms(np.ones(2), np.arange(2.0))
    assert seen and all(seen)


def test_warning():
    if not is_plain(sys._getframe()):
        warnings.warn("hooked")
"""


@pytest.mark.skipif(not SUPPORTED, reason="capture does not know this Python")
def test_only_the_tests_that_look_for_hooks_differ(tmp_path):
    (tmp_path / "test_prying.py").write_text(PRYING)
    script = Path(__file__).with_name("under_capture.py")
    done = subprocess.run(
        [sys.executable, script, "--noconftest", "numpy.lib.tests.test_ufunclike", "test_prying"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    names = ["itself", "dispatched", "plain_arguments", "warning"]
    differing = re.findall(r"^DIFFERS (.*)", done.stdout, re.MULTILINE)
    assert differing == [f"test_prying::test_{name}" for name in names], done.stdout + done.stderr
    assert done.returncode == 1
    assert int(re.search(r"^plain: \d+ \((\d+) passed\)", done.stdout, re.MULTILINE)[1]) > 5
    assert re.search(r"^code objects rewritten: .* numpy", done.stdout, re.MULTILINE)
