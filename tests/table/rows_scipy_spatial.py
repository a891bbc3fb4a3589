from scipy.spatial import distance

from tests.table.kit import each, positive, real
from tests.table.rows_python_numbers import captured

ROWS = [
    captured(distance.cdist, real(3, 2), real(2, 2), each("euclidean", "cosine")),
    captured(distance.cdist, real(3, 5), real(2, 5), each("euclidean", "sqeuclidean")),
    captured(distance.pdist, real(3, 2), each("euclidean", "cityblock")),
    captured(distance.pdist, real(3, 2), "minkowski", p=3, w=positive(2)),
    captured(distance.minkowski, real(3), real(3)),
    captured(distance.squareform, each(real(3), real(3, 3)), checks=False),
]
