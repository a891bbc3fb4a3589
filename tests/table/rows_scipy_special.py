from scipy import special

from tests.table.kit import Case, each, positive

ROWS = [
    Case(special.gammaln, each(positive(2, 3), positive()), orders=3),
    Case(special.digamma, positive(3)),
]
