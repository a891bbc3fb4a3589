"""Which entries of a Jacobian can differ from 0, and how few passes give them all."""
