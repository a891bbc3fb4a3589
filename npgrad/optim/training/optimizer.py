"""The optimisers' base class, which holds the parameters and the state and checks each step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from npgrad.array import Array, asarray
from npgrad.autodiff.backward_style import is_frozen, is_leaf, no_grad, role_of
from npgrad.autodiff.state_dict import export_state, load_state
from npgrad.core.operands import as_array
from npgrad.core.pickle_names import with_public_class
from npgrad.core.pytree import Holder, containers, flatten, flatten_like, paths, skeleton
from npgrad.core.values import is_differentiated, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.memory.view_geometry import is_writeable

Rate = float | Callable[[Any], Any]
State = dict[str, Any]


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name} has to be {wanted}, not {value!r}")


def at_least_zero(**settings: float) -> None:
    for name, value in settings.items():
        require(value >= 0, name, value, "at least 0")


def as_pytree(given: Any) -> Any:
    """Return an iterator or a dict's values as a list, and anything else unchanged."""
    return list(given) if isinstance(given, Iterator | type({}.values())) else given


def _parameter(leaf: Any, path: str) -> Any:
    """Return a leaf as an array to update in place, or ``None`` for a string, a bool or None."""
    if isinstance(leaf, str | bytes | bool | None):
        return None
    x = asarray(leaf) if device_of(leaf) is not CPU else leaf
    if not isinstance(x, Array | np.ndarray) or not hasattr(x, "__setitem__"):
        fault = f"is a {type(leaf).__name__}. Make it an array, as with np.array(1.0)"
    elif x.dtype.kind not in "fc":
        fault = f"has dtype {x.dtype}. Convert it with .astype(float)"
    elif not is_writeable(raw(x)):
        fault = "is read-only. Pass a copy"
    elif isinstance(x, Array) and is_differentiated(x) and not is_leaf(x):
        fault = "was computed from other arrays. Pass those arrays, or call .detach() on it"
    else:
        return x
    raise TypeError(f"an optimiser updates its parameters in place, but {path} {fault}.")


class Optimizer:
    """The base class of the optimisers. All their state is in arrays that are updated in place.

    Each keyword in ``initial`` names a state array that every parameter gets, and gives its initial
    value. ``None`` leaves that array out.
    """

    _decays_directly = False  # Whether weight decay shrinks the parameter and skips the gradient.
    _raw_places: frozenset[int] = frozenset()  # The indices of parameters given as CuPy arrays.

    def __init__(
        self, params: Any, lr: Rate, weight_decay: float, maximize: bool, **initial: float | None
    ) -> None:
        at_least_zero(weight_decay=weight_decay, lr=0 if callable(lr) else lr)
        self._rate = np.zeros(())  # An array, so that jit needs no new trace for a new value.
        self.lr, self._weight_decay, self._maximize = lr, weight_decay, maximize
        leaves, tree = flatten(as_pytree(params))
        if any(isinstance(c, dict) and {"params", "lr"} <= c.keys() for c in containers(tree)):
            raise TypeError("npgrad has no parameter groups; make one optimiser for each group")
        self._tree, self._paths = skeleton(tree), paths(tree, "params")
        self._params = list(map(_parameter, leaves, self._paths))
        self._raw_places = frozenset(i for i, x in enumerate(leaves) if device_of(x) is not CPU)
        arrays = [id(x) for x, p in zip(leaves, self._params, strict=True) if p is not None]
        if not arrays:
            raise ValueError("the optimiser was given no parameters")
        if len(set(arrays)) < len(arrays):
            raise ValueError("an array is among the parameters twice; pass it once")
        self._step = np.zeros((), np.int64)
        self._states: list[State] = [{} for _ in leaves]
        for p, state in zip(self._params, self._states, strict=True):
            if p is not None:
                state["step"] = np.zeros(())  # It counts only the steps that had a gradient.
                for name, value in initial.items():
                    if value is not None:
                        fill = complex(value, value) if p.dtype.kind == "c" else value
                        state[name] = np.full_like(p, fill)

    @property
    def lr(self) -> Any:
        """The learning rate, or the function that computes it from the number of steps taken.

        It can be set at any time, to a number or to a function. A step that is compiled with
        `npgrad.jit` uses a new number without being compiled again. The other settings of an
        optimiser are fixed when it is created.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> opt = npgrad.optim.SGD(np.zeros(2), lr=0.1)
        >>> opt.lr = opt.lr / 2
        >>> print(opt.lr)
        0.05
        >>> opt.lr = lambda step: 0.1 * 0.99**step
        """
        return self._schedule or self._rate[()]

    @lr.setter
    def lr(self, lr: Any) -> None:
        self._schedule = lr if callable(lr) else None
        if not callable(lr):
            self._rate[...] = _as_rate(lr)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and not name.startswith("_"):
            raise AttributeError(f"only the lr of an optimiser can be set, not {name}")
        object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_public_class(self, super().__reduce_ex__(protocol))

    def __getstate__(self) -> dict[str, Any]:
        """Store a CuPy parameter unwrapped, so that the caller's copy of it is the one trained."""
        given = [raw(p) if i in self._raw_places else p for i, p in enumerate(self._params)]
        return {**vars(self), "_params": given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._params = [p if device_of(p) is CPU else asarray(p) for p in self._params]
        self._rate, self._step = _reloaded(self._rate), _reloaded(self._step)
        self._states = [
            {name: _reloaded(x, p) for name, x in arrays.items()}
            for p, arrays in zip(self._params, self._states, strict=True)
        ]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients that ``backward()`` has accumulated in the parameters.

        Each call of ``backward()`` adds to ``.grad``, so call this once in every training step.
        It is not needed if you pass the gradients to `step`.

        Parameters
        ----------
        set_to_none : bool, default True
            Whether to set each ``.grad`` to None. If False, an existing one becomes zeros.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
        >>> opt = npgrad.optim.SGD([w], lr=0.1)
        >>> np.sum(w**2).backward()
        >>> opt.zero_grad()
        >>> print(w.grad)
        None
        """
        for p in self._params:
            if getattr(p, "grad", None) is not None:
                p.grad = None if set_to_none else np.zeros_like(p.grad)

    def step(self, grads: Any = None) -> None:
        """Update the parameters in place, by one step.

        A parameter whose gradient is None stays as it is, and so does a frozen one
        (``requires_grad=False``).

        Parameters
        ----------
        grads : array, nested containers of arrays, or npgrad.nn.Module, optional
            The gradients, in the structure of the parameters, as `npgrad.grad` returns them. By
            default each parameter's ``.grad`` is used, which ``backward()`` has filled.

        Raises
        ------
        ValueError or TypeError
            If the gradients do not match the parameters. Nothing is updated in that case.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> w = np.array([1.0, 2.0])
        >>> opt = npgrad.optim.SGD(w, lr=0.1)
        >>> opt.step(npgrad.grad(lambda w: np.sum(w**2))(w))
        >>> print(w)
        [0.8 1.6]

        After ``backward()``, no argument is needed:

        >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
        >>> opt = npgrad.optim.SGD([w], lr=0.1)
        >>> np.sum(w**2).backward()
        >>> opt.step()
        >>> print(w.numpy())
        [0.8 1.6]
        """
        gradients = self._accumulated() if grads is None else self._given(grads)
        updates = []
        for p, g, state, path in zip(
            self._params, gradients, self._states, self._paths, strict=True
        ):
            if p is not None and g is not None:
                updates.append((p, _checked_gradient(g, p, state, path), state))
        lr = _as_rate(self._schedule(self._step[()])) if self._schedule else self._rate[()]
        with no_grad():
            for p, g, state in updates:
                state["step"] += 1
                if p.dtype.kind != "c":
                    self._advance(p, g, state, lr)
                    continue
                for part in np.real, np.imag:
                    halves = {name: x if name == "step" else part(x) for name, x in state.items()}
                    self._advance(part(p), part(g), halves, lr)
            self._step += 1

    def _accumulated(self) -> list[Any]:
        if "parameter" not in map(role_of, self._params):
            raise TypeError(
                "no parameter has requires_grad=True, so step needs their gradients: step(grads)"
            )
        return [getattr(p, "grad", None) for p in self._params]

    def _given(self, grads: Any) -> list[Any]:
        if callable(grads) and not isinstance(grads, Holder):
            raise TypeError("step takes gradients, not a closure; call the function before step")
        if isinstance(grads, Holder) and not isinstance(
            self._tree and self._tree.container, Holder
        ):
            grads = flatten(grads)[0]  # The parameters came as model.parameters().
        gradients = flatten_like(self._tree, as_pytree(grads), "grads")
        return [None if is_frozen(p) else g for p, g in zip(self._params, gradients, strict=True)]

    def _advance(self, p: Any, g: Any, state: State, lr: Any) -> None:
        if self._maximize:
            g = -g
        if self._weight_decay and self._decays_directly:
            p *= cast_like(p, 1 - lr * self._weight_decay)
        elif self._weight_decay:
            g = g + cast_like(p, self._weight_decay) * p
        p -= self._descent(g, state, lr)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        """Update the state, and return the amount to subtract from the parameter."""
        raise NotImplementedError

    def _arrays(self) -> State:
        names = [re.sub(r"\W+", ".", path).strip(".") for path in self._paths]
        names = names if len(set(names)) == len(names) else self._paths
        pairs = zip(names, self._states, strict=True)
        return {"step": self._step, **{f"{n}.{key}": x for n, s in pairs for key, x in s.items()}}

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Return a copy of the optimiser's state, such as its step counts and running means.

        The parameters and the settings, such as `lr`, are not part of the state.

        Returns
        -------
        dict of str to ndarray
            NumPy arrays under flat names, which ``np.savez(file, **state)`` can store.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> opt = npgrad.optim.SGD({"w": np.zeros(2)}, momentum=0.9)
        >>> list(opt.state_dict())
        ['step', 'params.w.step', 'params.w.momentum_buffer']
        """
        return export_state(self._arrays())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the optimiser's state, to resume a run.

        Parameters
        ----------
        state_dict : mapping of str to array_like
            The result of `state_dict`, or of ``np.load`` on a file that holds it.

        Raises
        ------
        ValueError
            If the names, shapes or dtypes do not match. Nothing is changed in that case.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> w = np.zeros(2)
        >>> first = npgrad.optim.Adam(w)
        >>> first.step(np.ones(2))
        >>> resumed = npgrad.optim.Adam(w)
        >>> resumed.load_state_dict(first.state_dict())
        >>> print(resumed.state_dict()["step"])
        1
        """
        load_state(self._arrays(), state_dict, type(self).__name__)


def _reloaded(x: Any, parameter: Any = None) -> Any:
    """Return an unpickled or copied state array on its parameter's device, owning its memory."""
    if isinstance(x, Array):
        return x.to(parameter.device)  # CuPy loads a raw array onto the current GPU.
    return x if x.flags.owndata else x.copy("K")  # jit does not write to a pickle's own buffer.


def _as_rate(lr: Any) -> Any:
    require(lr is not None and not np.ndim(lr) and np.isrealobj(lr), "lr", lr, "a real number")
    return lr


def cast_like(x: Any, number: Any) -> Any:
    """Cast a NumPy scalar to the dtype of ``x``, so that arithmetic does not promote ``x``."""
    return number.astype(x.dtype) if hasattr(number, "astype") else number


def _checked_gradient(g: Any, p: Any, state: State, path: str) -> Any:
    """Check a gradient against its parameter, and return it with that dtype and device."""
    g = as_array(g)
    if g.shape != p.shape:
        raise ValueError(f"the gradient of {path} has shape {g.shape}, not {p.shape}")
    if not np.can_cast(g.dtype, p.dtype, "same_kind"):
        raise TypeError(f"the gradient of {path} has dtype {g.dtype}, not {p.dtype}")
    for name, x in state.items():
        if name != "step" and (x.device != p.device or x.dtype != p.dtype):
            raise ValueError(f"{path} was moved with .to(); make the optimiser after that")
    if device_of(raw(g)) is not device_of(raw(p)):
        g = asarray(g, device=p.device)
    return g if g.dtype == p.dtype else g.astype(p.dtype)
