"""Calls into trimesh, as its users write them."""

import trimesh

PACKAGE = "trimesh"
FIELD = "triangle meshes"

_SPHERE = trimesh.creation.icosphere(subdivisions=1)


def ellipsoid_compactness(x=(1.0, 1.4, 0.7)):
    """Area cubed over volume squared of a stretched sphere."""
    mesh = trimesh.Trimesh(vertices=_SPHERE.vertices * x, faces=_SPHERE.faces, process=False)
    return mesh.area**3 / mesh.volume**2


def tilted_box_inertia(x=(1.0, 2.0, 0.5, 0.4)):
    """A moment of inertia of a rotated box."""
    mesh = trimesh.creation.box(extents=x[:3])
    mesh.apply_transform(trimesh.transformations.rotation_matrix(x[3], [1.0, 0.0, 0.0]))
    return mesh.moment_inertia[2, 2]
