"""Calls into scikit-fem, as its users write them."""

import numpy as np
import skfem
from skfem.helpers import dot, grad
from skfem.models.elasticity import lame_parameters, linear_elasticity

PACKAGE = "scikit-fem"
FIELD = "finite elements"

_MESH = skfem.MeshTri().refined(2)


def heated_plate(x=(1.2, 0.8, 3.0)):
    """Mean temperature of a plate with a graded conductivity."""
    basis = skfem.Basis(_MESH, skfem.ElementTriP1())

    @skfem.BilinearForm
    def conduction(u, v, w):
        return (x[0] + x[1] * w.x[0]) * dot(grad(u), grad(v))

    @skfem.LinearForm
    def source(v, w):
        return x[2] * v

    system = skfem.condense(conduction.assemble(basis), source.assemble(basis), D=basis.get_dofs())
    return skfem.solve(*system).mean()


def cantilever_compliance(x=(200.0, 0.3)):
    """Compliance of a clamped plate by its elastic constants."""
    basis = skfem.Basis(_MESH, skfem.ElementVector(skfem.ElementTriP1()))
    stiffness = skfem.asm(linear_elasticity(*lame_parameters(x[0], x[1])), basis)
    force = basis.zeros()
    force[basis.nodal_dofs[1]] = -0.1
    clamped = basis.get_dofs(lambda point: np.isclose(point[0], 0.0))
    return force @ skfem.solve(*skfem.condense(stiffness, force, D=clamped))
