"""Everything that a derivative rule may use besides NumPy calls.

Each function works whether or not the call is being captured or traced, so no rule has to check.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from npgrad.core.context import context, count_of
from npgrad.core.storage import link_of
from npgrad.core.structures import Elementwise
from npgrad.core.values import Value, is_differentiated, live_nodes, raw, snapshot, wrap
from npgrad.dispatch import Op


def needs_derivative(x: Any) -> bool:
    """Return whether ``x`` is being differentiated. If not, the rule may take a shortcut.

    A result of ``False`` also tells a running trace that its graph must not be differentiated with
    respect to ``x``.
    """
    if is_differentiated(x):
        return True
    if context.trace is not None:
        context.trace.assume_constant(x)
    return False


def may_need_derivative(x: Any) -> bool:
    """Return whether ``x`` is being differentiated, or belongs to a graph that later may be."""
    trace = context.trace
    if trace is not None and trace.keeps_derivatives and trace.node_of(x) is not None:
        if x.dtype.kind in "fc":
            return True
    return is_differentiated(x)


def as_constant(x: Any) -> Any:
    """Return the value of ``x`` without its derivatives. The result may share its memory."""
    if context.trace is not None and context.trace.keeps_derivatives and isinstance(x, Value):
        x = stop_gradient_op(x)
    nodes = tuple(node for node in live_nodes(x) if not node.level.differentiates)
    return wrap(raw(x), nodes) if nodes else raw(x)


stop_gradient_op = Op(
    "stop_gradient", lambda x: snapshot(x), structure=Elementwise(), never_raises=True
)


def call_library(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call Python code of NumPy or SciPy on tracked values, under capture if that is active."""
    capture = context.capture
    return f(*args, **kwargs) if capture is None else capture.call(f, *args, **kwargs)


def call_for_value(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``f`` and ignore the ties in it, because the rule supplies the derivative itself."""
    capture, start = context.capture, context.count_ties()
    value = f(*args, **kwargs)
    if capture:
        capture.dismiss_ties(start)
    return value


def tracked_contents(obj: Any) -> Any:
    """Return ``obj`` with each shadowed buffer in it replaced by its tracked contents.

    Rules use this on arrays that a library has returned or stored.
    """
    return obj if context.capture is None else context.capture.resolve(obj)


def stores_in_attribute(obj: Any, name: str) -> None:
    """Tell capture that an attribute holds tracked values, which must not outlive the transform."""
    if context.capture is not None:
        context.capture.note_attribute(obj, name)


def stores_in_container(container: Any) -> None:
    """Tell capture that a list holds tracked values, which must not outlive the transform."""
    if context.capture is not None:
        context.capture.note_container(container)


def runs_python_on_data(reason: str) -> None:
    """Abandon the running trace, because the result depends on data outside of any primitive."""
    if context.trace is not None:
        context.trace.abandon(reason)


def writes_keep_gradients(x: Any) -> bool:
    """Return whether an element of ``x`` that is overwritten with itself keeps its gradient."""
    return context.recording and not (isinstance(x, Value) and link_of(x).detached)


def count_along(x: Any, axes: Sequence[int]) -> Any:
    """Return the number of elements along ``axes``, as a traced int if it varies between calls."""
    shape = x.shape if context.trace is None else context.trace.read_shape(x, None)
    return count_of([shape[axis] for axis in axes])


def compressed_matrix(kind: type, data: Any, indices: Any, indptr: Any, shape: Any) -> Any:
    """Make SciPy's CSR or CSC matrix of the class ``kind``, whose ``data`` may be tracked."""
    matrix = kind((raw(data), raw(indices), raw(indptr)), tuple(map(raw, shape)))
    if isinstance(data, Value) and data._nodes:
        matrix.data = data
        stores_in_attribute(matrix, "data")
    return matrix
