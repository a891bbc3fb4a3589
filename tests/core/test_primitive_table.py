"""The table of primitives, and the names by which passes, back ends and devices know them."""

import numpy as np
import pytest

from npgrad import nn  # noqa: F401 - it has a primitive of its own
from npgrad.autodiff import ties
from npgrad.capture import tie_detection
from npgrad.compiler.fusion import products, reductions, support
from npgrad.compiler.native import formulas
from npgrad.compiler.runtime import python_emitter
from npgrad.core import registry, structures
from npgrad.core.primitive import PRIMITIVES, Primitive
from npgrad.device import cupy_fixes, cupy_precision

registry.load_waiting(everything=True)
STRUCTURES = structures.Structure.__subclasses__()


def test_each_has_its_name_and_one_of_six_structures():
    assert len(STRUCTURES) == 6
    assert {type(op.structure) for op in PRIMITIVES.values()} == set(STRUCTURES)
    assert all(op.name == name and " " not in name for name, op in PRIMITIVES.items())


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="already a primitive named 'np.sum'"):
        Primitive("np.sum", np.sin)
    with pytest.raises(ValueError, match="already"):
        PRIMITIVES["np.sin"].computed_by("np.cos", np.cos)


def test_every_name_that_is_switched_on_exists():
    names = {
        *support.MOVEMENTS,
        *support.SCANS,
        *support.POSITIONS,
        *products.PRODUCTS,
        *products.OF_MATRICES,
        *reductions.ACCUMULATIONS,
        *python_emitter._INFIX,
        *cupy_fixes.REPLACEMENTS,
        *cupy_fixes.NAMED_RESULTS,
        *cupy_precision.FACTORISATIONS,
        *ties._SQUARE_ROOTS,
        *tie_detection._MAGNITUDES,
        *filter(None, [getattr(op.structure, "combine", None) for op in PRIMITIVES.values()]),
    }
    assert names - PRIMITIVES.keys() == set()


def test_every_formula_is_in_the_language():
    found = [getattr(op.structure, "formula", None) for op in PRIMITIVES.values()]
    used = [formulas.functions_in(formulas.parse(formula)) for formula in filter(None, found)]
    assert set().union(*used) == formulas.FUNCTIONS
