"""Tools for the rules of SciPy's solvers, which run and differentiate the user's callbacks.

A *callback* is a function that the user passes to a solver, such as an integrand or the right-hand
side of an ODE. A *solve* is one call of a solver. A *point* is the arguments that the solver itself
passes to the callback, such as ``(t, y)``. The *parameters* of a solve are the tracked values that
it depends on.

A callback is traced once for each *branch*, which is one path through its control flow. A branch
consists of a *body*, which is its graph, and of its *shared values*: everything that it reads
besides the point, and which is therefore the same at all points.

A *caveat* is a reason to distrust a derivative. It is text that completes the warning "the
derivative of <solver> at <line> ...", or the empty string if there is nothing to warn of.
"""
