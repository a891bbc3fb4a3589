"""``Module``, the base class of layers and models, and ``Parameter``, a trainable array."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from npgrad.array import Array, asarray
from npgrad.autodiff.backward_style import in_place_of_parameter, is_leaf, relocate, role_of
from npgrad.autodiff.state_dict import export_state, load_state
from npgrad.core.pickle_names import with_public_class
from npgrad.core.pytree import Holder
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import is_scalar
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import detached_view
from npgrad.nn._structure import COLLECTIONS, replaced, settings, walk


class _MatchesParameters(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return role_of(instance) is not None


class Parameter(metaclass=_MatchesParameters):
    """A trainable array, for use as an attribute of a `Module`.

    ``Parameter(data)`` returns an `npgrad.Array` that holds a copy of `data` and requires a
    gradient. ``isinstance(x, Parameter)`` tells whether an array is a parameter.

    Parameters
    ----------
    data : array_like
        The initial values.
    requires_grad : bool, default True
        If False, the parameter is frozen. A module still lists and saves it, but it is not
        trained until you set its ``requires_grad`` to True.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> w = npgrad.nn.Parameter([1.0, 2.0])
    >>> np.sum(w**2).backward()
    >>> print(w.grad)
    [2. 4.]
    """

    def __new__(cls, data: Any, requires_grad: bool = True) -> Array:  # type: ignore[misc]
        data = detached_view(data) if isinstance(data, Array) else data
        parameter = asarray(data, copy=True, requires_grad=True)
        parameter.requires_grad = requires_grad
        return parameter


def _thawed(module: Module, require_gradients: list[bool | None]) -> Module:
    """Restore ``requires_grad`` in a pickle from version 0.1.0, whose arrays did not store it."""
    arrays = [x for _, x in walk(module) if isinstance(x, Array)]
    for x, wanted in zip(arrays, require_gradients, strict=True):
        if wanted is not None:
            x.requires_grad = True
            x.requires_grad = wanted
    return module


class Module(Holder):
    """The base class of layers and models.

    In a subclass, assign parameters and layers to attributes, and define `forward`. Calling the
    module calls its `forward`. There is no need to call ``super().__init__()``.

    A module's parameters are the `Parameter` arrays that it holds, directly or inside other
    modules, containers and closures. Its other arrays are buffers, which are saved but not
    trained. Differentiating with respect to a module, as with `npgrad.grad`, gives a module of
    the same class that holds the gradients in place of the parameters.

    Attributes
    ----------
    training : bool
        True unless `eval` has been called. `forward` can read it, for example to turn off dropout.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> class Scale(npgrad.nn.Module):
    ...     def __init__(self):
    ...         self.gain = npgrad.nn.Parameter(2.0)
    ...
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> model = Scale()
    >>> gradient = npgrad.grad(lambda model: np.sum(model(np.array([1.0, 2.0]))))(model)
    >>> gradient.gain.item()
    3.0
    """

    training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output.

        Define this method in your subclass, with any parameters that it needs. Calling the module
        calls it.

        Parameters
        ----------
        *args : object
            The positional arguments of the call.
        **kwargs : object
            The keyword arguments of the call.

        Returns
        -------
        object
            Whatever the subclass computes. The base class raises ``NotImplementedError``.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> class ReLU(npgrad.nn.Module):
        ...     def forward(self, x):
        ...         return np.maximum(x, 0)
        >>> print(ReLU()(np.array([-1.0, 2.0])))
        [0. 2.]
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def named_parameters(self) -> list[tuple[str, Array]]:
        """Return the parameters with their names.

        Returns
        -------
        list of (str, npgrad.Array)
            Each parameter once, with the path that leads to it, such as ``"layers.0.weight"``.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> [(name, p.shape) for name, p in npgrad.nn.Linear(3, 2).named_parameters()]
        [('weight', (2, 3)), ('bias', (2,))]
        """
        return [(name, x) for name, x in walk(self) if role_of(x)]

    def parameters(self) -> list[Array]:
        """Return the parameters of this module and of all modules inside it.

        Returns
        -------
        list of npgrad.Array
            Each parameter once, frozen ones included, in the order of the attributes.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> model = npgrad.nn.Linear(3, 2)
        >>> sum(p.size for p in model.parameters())
        8
        >>> opt = npgrad.optim.Adam(model.parameters())
        """
        return [x for _, x in self.named_parameters()]

    def zero_grad(self) -> None:
        """Set the ``.grad`` of each parameter to None.

        Each call of ``backward()`` adds to ``.grad``, so clear it once in every training step.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> model = npgrad.nn.Linear(3, 1)
        >>> model(np.ones(3)).sum().backward()
        >>> model.zero_grad()
        >>> print(model.weight.grad)
        None
        """
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        """Set the attribute ``training`` of this module and of all modules inside it.

        The attribute has an effect only where a `forward` method reads it, as in
        ``dropout(x, training=self.training)``.

        Parameters
        ----------
        mode : bool, default True
            True for training, and False for evaluation.

        Returns
        -------
        Module
            This module.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Linear(3, 2).eval().train().training
        True
        """
        for _, module in list(walk(self)):
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        """Set the attribute ``training`` to False in this module and in all modules inside it.

        This is ``train(False)``. Gradients are still recorded; `npgrad.no_grad` turns that off.

        Returns
        -------
        Module
            This module.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Linear(3, 2).eval().training
        False
        """
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move the module to a device, or cast it to another float dtype, in place.

        This changes the parameters, their gradients, and the buffers that are `npgrad.Array`
        objects. Buffers that are NumPy arrays stay as they are. Create the optimiser afterwards.

        Parameters
        ----------
        device : str, optional
            The device, such as ``'cpu'`` or ``'cuda'``. A dtype may also be passed here.
        dtype : dtype, optional
            The float dtype for the real floating-point arrays. The others keep their dtype.

        Returns
        -------
        Module
            This module.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Linear(3, 2).to(dtype=np.float32)
        Linear(weight: float32[2, 3], bias: float32[2])
        """
        if dtype is None and not isinstance(device, str | None):
            device, dtype = None, device
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a module can be cast to a float dtype only, not {np.dtype(dtype)}")
        for x in self._arrays().values():
            if isinstance(x, Array):
                relocate(x, device, dtype if x.dtype.kind == "f" else None)
        return self

    def _arrays(self) -> dict[str, Any]:
        """Return the parameters and then the buffers, by name.

        Private attributes and stored activations do not count as buffers.
        """
        buffers = {
            name: x
            for name, x in walk(self, through=COLLECTIONS)
            if isinstance(x, Array | np.ndarray) and "._" not in f".{name}"
            if not (role_of(x) or is_scalar(x) or node_on(AMBIENT, x))
        }
        return self._held() | buffers

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Return copies of the parameters and the buffers.

        A buffer whose name starts with an underscore is left out.

        Returns
        -------
        dict of str to ndarray
            NumPy arrays under flat names, which ``np.savez(file, **state)`` can store.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> state = npgrad.nn.Linear(3, 2).state_dict()
        >>> {name: x.shape for name, x in state.items()}
        {'weight': (2, 3), 'bias': (2,)}
        """
        return export_state(self._arrays())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Overwrite the parameters and the buffers with saved values, in place.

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
        >>> model = npgrad.nn.Linear(2, 1)
        >>> model.load_state_dict({"weight": [[1.0, 2.0]], "bias": [0.5]})
        >>> model(np.ones(2)).item()
        3.5
        """
        load_state(self._arrays(), state_dict, type(self).__name__)

    def __repr__(self) -> str:
        shapes = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.named_parameters())
        return f"{type(self).__name__}({', '.join(shapes)})"

    def __copy__(self) -> Self:
        return self._holding(self.parameters())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        found, clones = [x for _, x in walk(self)], {}
        for x in found:
            if isinstance(x, Module):
                clones[id(x)] = memo.setdefault(id(x), object.__new__(type(x)))
            elif isinstance(x, Array):
                clones[id(x)] = copy.deepcopy(x, memo)
        clones |= {id(clone): clone for clone in clones.values()}
        for x in found:
            if isinstance(x, Module) and not vars(memo[id(x)]):
                # deepcopy does not copy functions, so closures still hold the original layers.
                vars(memo[id(x)]).update(replaced(copy.deepcopy(vars(x), memo), clones))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle stored activations as constants, since tracked values cannot be pickled."""
        recipe = with_public_class(self, super().__reduce_ex__(protocol))
        found = [x for _, x in walk(self)]
        constants = {id(x): _detached(x) for x in found if _is_activation(x)}
        if not constants:
            return recipe
        # Do not copy modules or parameters, since an optimiser in the pickle may refer to them.
        return replaced(recipe, constants | {id(x): x for x in found if isinstance(x, Module)})

    def _held(self) -> dict[str, Any]:
        return dict(self.named_parameters())

    def _holding(self, arrays: Sequence[Any]) -> Self:
        found = [(name, x) for name, x in walk(self) if isinstance(x, Array)]
        parameters = [x for _, x in found if role_of(x)]
        storages = {link_of(x).storage for x in parameters}
        for name, x in found:
            if not role_of(x) and node_on(AMBIENT, x) and link_of(x).storage in storages:
                raise NonDifferentiableError(
                    f"{type(self).__name__}.{name} is a view of a parameter, so its gradient would "
                    "not reach that parameter. Take the view in forward, or make it a property."
                )
        return replaced(
            self, dict(zip(map(id, parameters), map(in_place_of_parameter, arrays), strict=True))
        )

    def _settings(self) -> list[Any]:
        return settings(self)

    def _take_over(self, clone: Holder) -> None:
        modules = {name: x for name, x in walk(self) if isinstance(x, Module)}
        for path, copied in list(walk(clone)):
            if isinstance(copied, Module) and path in modules:
                mine = vars(modules[path])
                for name, value in vars(copied).items():
                    if value is not mine.get(name, mine) and not _holds_structure(value):
                        mine[name] = value


def _is_activation(x: Any) -> bool:
    return node_on(AMBIENT, x) is not None and not is_leaf(x)


def _detached(x: Any) -> Any:
    return in_place_of_parameter(detached_view(x)) if role_of(x) else detached_view(x)


def _holds_structure(obj: Any) -> bool:
    return any(isinstance(x, Module) or role_of(x) for _, x in walk(obj))
