"""Derivative rules for ``scipy.integrate``: ODE solvers and quadrature.

``npgrad.solver_support`` defines the terms callback, branch, parameter and caveat. Its module
``switches`` defines switch, label, flip and level function, and ``columns`` defines column. In this
package a *node* is a collocation or quadrature node, not a node of a tape.
"""
