"""Rules for ``scipy.sparse``.

A matrix with tracked entries is SciPy's own object, whose ``data`` is an ``Array``. Capture follows
the methods that only compute on ``data``; those that call compiled code have rules here. Which
entries are stored follows from structure alone, since an entry that is 0 still has a gradient.
"""

from npgrad.core.registry import register_lazily
from npgrad.vjp_rules.scipy.sparse import arithmetic, assembly, indexing

register_lazily("scipy.sparse.linalg", f"{__name__}.linalg")

__all__ = ["arithmetic", "assembly", "indexing"]
