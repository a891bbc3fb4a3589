"""From the equations of a graph to fused nests of loops."""
