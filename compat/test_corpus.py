"""Unedited NumPy programs, against plain NumPy's values and finite differences."""

import pytest

from registry import load
from run import check, npgrad_tool

TIERS = ("protocol", "capture")
UNCOMPILED = {"autoencoder", "tracer_transport"}  # They change objects that outlive the call.
CASES = [case for case in load() if case.tier in TIERS]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.tier}-{case.name}")


def test_every_tier_has_programs():
    assert {case.tier for case in CASES} == set(TIERS)


@each_case
def test_eager(case):
    assert check(case, npgrad_tool(jit=False), verbose=True) == ("RIGHT", "")


@each_case
def test_jit(case):
    tool = npgrad_tool(jit=True, strict=case.name not in UNCOMPILED)
    assert check(case, tool, repeat=True, verbose=True) == ("RIGHT", "")
