"""Functions that turn a function into its derivative: ``grad``, ``jacobian`` and others."""
