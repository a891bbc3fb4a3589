"""Unedited NumPy programs, against plain NumPy's values and finite differences."""

import pytest

from registry import load
from run import check, npgrad_tool

UNCOMPILED = {"autoencoder"}  # It changes an object that outlives the call.

each_case = pytest.mark.parametrize(
    "case", list(load()), ids=lambda case: f"{case.tier}-{case.name}"
)


@each_case
def test_eager(case):
    assert check(case, npgrad_tool(jit=False), verbose=True) == ("RIGHT", "")


@each_case
def test_jit(case):
    strict = case.tier in ("protocol", "capture") and case.name not in UNCOMPILED
    tool = npgrad_tool(jit=True, strict=strict)
    assert check(case, tool, repeat=True, verbose=True) == ("RIGHT", "")
