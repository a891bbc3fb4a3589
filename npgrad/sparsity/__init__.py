"""Finding the sparsity pattern of a Jacobian, and colouring it so that few passes compute it."""
