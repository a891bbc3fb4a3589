"""Calls into ase, as its users write them."""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones

PACKAGE = "ase"
FIELD = "atomistic simulation"


def cluster_energy(x=(1.15, 0.5, 1.0, 0.9)):
    """Lennard-Jones energy of three atoms."""
    atoms = Atoms("Ar3", positions=[[0, 0, 0], [x[0], 0, 0], [x[1], x[2], 0]])
    atoms.calc = LennardJones(epsilon=x[3], sigma=1.0)
    return atoms.get_potential_energy()


def copper_energy(x=(3.7,)):
    """Effective-medium energy of copper by lattice constant."""
    atoms = bulk("Cu", "fcc", a=x[0])
    atoms.calc = EMT()
    return atoms.get_potential_energy()


def water_geometry(x=(0.95, -0.25, 0.92)):
    """Harmonic restraints on a bond and an angle of a molecule."""
    atoms = Atoms("OH2")
    atoms.set_positions(np.array([[0, 0, 0], [x[0], 0, 0], [x[1], x[2], 0]]))
    return (
        50 * (atoms.get_distance(0, 1) - 1.0) ** 2 + 0.01 * (atoms.get_angle(1, 0, 2) - 109.5) ** 2
    )
