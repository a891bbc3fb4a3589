"""NumPy's protocols and ndarray's methods, and the ways to register a function with them."""
