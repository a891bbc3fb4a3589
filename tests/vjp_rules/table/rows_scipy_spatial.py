import numpy as np
from scipy.spatial import ConvexHull, KDTree, cKDTree, distance, transform
from scipy.spatial.transform import Rotation

from tests.vjp_rules.table.kit import each, positive, real
from tests.vjp_rules.table.rows_python_numbers import captured
from tests.vjp_rules.table.rows_scipy_interpolate import SITES, used

TREE = cKDTree(SITES)


def within_reach(x):
    return x * len(TREE.query_ball_point(x, 1.5))


def replaced(v):
    turns = Rotation.identity(2)
    turns[1] = Rotation.from_rotvec(v)
    return turns.as_quat()


def kernel(name, use):
    """A row for one of Rotation's compiled functions. ``use`` gets three numbers, or their turn."""

    def via(v):
        result = use(v if name.startswith(("from", "set")) else Rotation.from_rotvec(v))
        return result.as_matrix() if isinstance(result, Rotation) else result

    return used(
        getattr(transform._rotation_cy, name), via, positive(3), orders=1 if name == "mean" else 2
    )


def in_python(name, use):
    """A row for one of the functions that serve a stack of rotations with several axes."""

    def via(v):
        result = use(v)
        return result.as_matrix() if isinstance(result, Rotation) else result

    return used(getattr(transform._rotation_xp, name), via, positive(1, 1, 3))


KERNELS = {
    "from_quat": lambda v: Rotation.from_quat(np.append(v, 1)),
    "from_matrix": lambda v: Rotation.from_matrix(np.eye(3) + np.outer(v, [0.1, 0.3, 0.2])),
    "from_rotvec": lambda v: Rotation.from_rotvec(v, degrees=True),
    "from_euler": lambda v: Rotation.from_euler("ZXZ", v),
    "from_davenport": lambda v: Rotation.from_davenport(np.eye(3), "e", v),
    "from_mrp": lambda v: Rotation.from_mrp(v),
    "compose_quat": lambda r: r * Rotation.from_mrp(r.as_rotvec()[::-1]),
    "inv": lambda r: r.inv(),
    "pow": lambda r: r**0.3,
    "mean": lambda r: Rotation.concatenate([r, r**0.5]).mean(),
    "as_quat": lambda r: r.as_quat(scalar_first=True),
    "as_matrix": lambda r: r.as_matrix(),
    "as_rotvec": lambda r: r.as_rotvec(),
    "as_euler": lambda r: r.as_euler("zyx"),
    "as_davenport": lambda r: r.as_davenport(np.eye(3), "i"),
    "as_mrp": lambda r: r.as_mrp(),
    "magnitude": lambda r: r.magnitude(),
    "apply": lambda r: r.apply(np.eye(3)[:2], inverse=True),
    "approx_equal": lambda r: r.as_quat() * r.approx_equal(r),
    "align_vectors": lambda r: Rotation.align_vectors(r.as_matrix() + 1, np.diag([1, 2, 3]))[0],
    "setitem": replaced,
}

ROWS = [
    captured(distance.cdist, real(3, 2), real(2, 2), each("euclidean", "cosine")),
    captured(distance.cdist, real(3, 5), real(2, 5), each("euclidean", "sqeuclidean")),
    captured(distance.pdist, real(3, 2), each("euclidean", "cityblock")),
    captured(distance.pdist, real(3, 2), "minkowski", p=3, w=positive(2)),
    captured(distance.minkowski, real(3), real(3)),
    captured(distance.squareform, each(real(3), real(3, 3)), checks=False),
    used(cKDTree.query, lambda x: TREE.query(x, 2)[0], real(3, 2)),
    used(cKDTree.query_ball_point, within_reach, real(2), compiles=False),
    used(cKDTree, lambda x: cKDTree(x).query(-x, 2)[0], real(4, 2), compiles=False),
    used(KDTree, lambda x: KDTree(x).query([0, 0], p=1)[0], real(4, 2), compiles=False),
    used(
        ConvexHull, lambda x: [ConvexHull(x).volume, ConvexHull(x).area], real(5, 3), compiles=False
    ),
]
if hasattr(transform, "_rotation_cy"):
    ROWS += [kernel(name, use) for name, use in KERNELS.items()]
    ROWS += [
        in_python("from_matrix", lambda v: Rotation.from_matrix(np.eye(3) + v[..., None] / 9)),
        in_python("from_rotvec", Rotation.from_rotvec),
        in_python("pow", lambda v: Rotation.from_mrp(v) ** 0.3),
        in_python("as_rotvec", lambda v: Rotation.from_mrp(v).as_rotvec(degrees=True)),
        in_python("as_euler", lambda v: Rotation.from_mrp(v).as_euler("ZXZ")),
        in_python("as_davenport", lambda v: Rotation.from_mrp(v).as_davenport(np.eye(3), "e")),
    ]
