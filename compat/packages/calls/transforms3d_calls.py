"""Calls into transforms3d, as its users write them."""

import numpy as np
from transforms3d import affines, axangles, euler, quaternions

PACKAGE = "transforms3d"
FIELD = "rigid-body geometry"

_POINT = np.array([0.4, -1.0, 2.0])


def euler_alignment(x=(0.3, -0.5, 0.9)):
    """Distance of a rotated vector from a target."""
    return np.sum((euler.euler2mat(*x, axes="sxyz") @ _POINT - np.array([1.0, 0.5, 1.8])) ** 2)


def composed_yaw(x=(0.9, 0.2, -0.3, 0.25)):
    """Yaw of the product of two quaternions."""
    turn = quaternions.axangle2quat([0.0, 1.0, 1.0], 0.4)
    return euler.quat2euler(quaternions.qmult(x / quaternions.qnorm(x), turn))[2]


def affine_reach(x=(0.5, 1.2, -0.4, 0.7, 1.3)):
    """Length of a point moved by a composed affine map."""
    rotation = axangles.axangle2mat([1.0, 2.0, 0.5], x[3])
    matrix = affines.compose(x[:3], rotation, [x[4], 1.0, 1.0])
    return np.linalg.norm((matrix @ np.append(_POINT, 1.0))[:3])
