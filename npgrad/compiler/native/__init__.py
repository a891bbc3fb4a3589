"""Programs of loads, stores and scalar operations: their derivatives and their machine code."""
