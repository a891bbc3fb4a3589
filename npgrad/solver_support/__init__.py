"""What the rules of SciPy's solvers share: running a callback, and differentiating it."""
