"""The compiler, which implements ``jit``, ``graph``, ``vmap`` and compiled loops."""
