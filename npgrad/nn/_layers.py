"""Layers, with PyTorch's arguments, shapes and initial distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.array import asarray
from npgrad.core.operands import as_array
from npgrad.memory.index_checks import lies_within
from npgrad.nn._functions import generator, sigmoid
from npgrad.nn._images import Pair, as_pair, conv2d
from npgrad.nn._module import Module


def _parameter(values: Any, device: str | None, dtype: Any) -> Any:
    return asarray(values, dtype, device=device, copy=True, requires_grad=True)


def _uniform(fan_in: int, rng: Any, device: str | None, dtype: Any) -> Callable[..., Any]:
    """Return a function that makes parameters of any shape, uniform in ``±1 / sqrt(fan_in)``."""
    rng, bound = generator(rng), 1 / math.sqrt(max(fan_in, 1))
    return lambda *shape: _parameter(rng.uniform(-bound, bound, shape), device, dtype)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = as_array(x)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"the layer takes {weight.shape[1]} features, but got shape {x.shape}")
    if x.ndim > 2:  # One large product is quicker than a stack of small ones.
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return _affine(rows, weight, bias).reshape(*x.shape[:-1], len(weight))
    return x @ weight.T if bias is None else x @ weight.T + bias


class Linear(Module):
    """A fully connected layer, which computes ``x @ weight.T + bias``.

    The parameter ``weight`` has shape ``(out_features, in_features)``, and ``bias`` has shape
    ``(out_features,)``. Both start uniformly distributed within ``±1 / sqrt(in_features)``.

    Parameters
    ----------
    in_features : int
        The length of the last axis of the input.
    out_features : int
        The length of the last axis of the output.
    bias : bool, default True
        Whether the layer adds a trainable bias.
    device : str, optional
        Where the parameters are stored, such as ``'cuda'``. The default is the CPU.
    dtype : dtype, optional
        The dtype of the parameters. The default is float64.
    rng : numpy.random.Generator or int, optional
        The generator or the seed for the initial values. The default is NumPy's global generator,
        which ``np.random.seed`` seeds.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> layer = npgrad.nn.Linear(3, 2, rng=0)
    >>> layer
    Linear(weight: float64[2, 3], bias: float64[2])
    >>> layer(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: Any = None,
        rng: Any = None,
    ) -> None:
        make = _uniform(in_features, rng, device, dtype)
        self.weight = make(out_features, in_features)
        self.bias = make(out_features) if bias else None

    def forward(self, x: Any) -> Any:
        """Apply the layer to the last axis of `x`.

        Parameters
        ----------
        x : array_like
            The input, with shape ``(..., in_features)``.

        Returns
        -------
        array
            The output, with shape ``(..., out_features)``.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Linear(3, 2)(np.ones((4, 5, 3))).shape
        (4, 5, 2)
        """
        return _affine(x, self.weight, self.bias)


class Conv2d(Module):
    """A convolutional layer, which applies trainable two-dimensional filters to images.

    The parameter ``weight`` has shape ``(out_channels, in_channels, height, width)``, and ``bias``
    has shape ``(out_channels,)``. Both start uniformly distributed within
    ``±1 / sqrt(in_channels * height * width)``, where the height and width are the filters'.

    Parameters
    ----------
    in_channels : int
        The number of channels of the input.
    out_channels : int
        The number of filters, which is the number of channels of the output.
    kernel_size : int or pair of ints
        The height and the width of the filters.
    stride : int or pair of ints, default 1
        The step between positions of the filter. A pair is for the height and the width.
    padding : int, pair of ints, 'valid' or 'same', default 0
        The number of zeros to add on each side. ``'valid'`` adds none. ``'same'`` keeps the size
        of the images, and needs a stride of 1.
    dilation : int or pair of ints, default 1
        The spacing between the pixels that a filter reads.
    bias : bool, default True
        Whether the layer adds a trainable bias.
    device : str, optional
        Where the parameters are stored, such as ``'cuda'``. The default is the CPU.
    dtype : dtype, optional
        The dtype of the parameters. The default is float64.
    rng : numpy.random.Generator or int, optional
        The generator or the seed for the initial values. The default is NumPy's global generator,
        which ``np.random.seed`` seeds.

    See Also
    --------
    conv2d : The function that this layer calls.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> layer = npgrad.nn.Conv2d(3, 8, kernel_size=3, padding="same", rng=0)
    >>> layer(np.ones((2, 3, 10, 10))).shape
    (2, 8, 10, 10)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        *,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
        rng: Any = None,
    ) -> None:
        size = as_pair(kernel_size, "kernel_size")
        make = _uniform(in_channels * math.prod(size), rng, device, dtype)
        self.weight = make(out_channels, in_channels, *size)
        self.bias = make(out_channels) if bias else None
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, x: Any) -> Any:
        """Apply the filters to images.

        Parameters
        ----------
        x : array_like
            Images of shape ``(batch, in_channels, height, width)``, or one without the batch axis.

        Returns
        -------
        array
            Images with ``out_channels`` channels.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Conv2d(1, 4, kernel_size=3)(np.ones((1, 8, 8))).shape
        (4, 6, 6)
        """
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


class GRUCell(Module):
    """One time step of a gated recurrent unit (GRU).

    ``cell(x, h)`` computes the next hidden state from an input and the current hidden state. Call
    it in a loop to process a sequence.

    Parameters
    ----------
    input_size : int
        The length of the last axis of the input.
    hidden_size : int
        The length of the last axis of the hidden state.
    bias : bool, default True
        Whether the layer adds a trainable bias.
    device : str, optional
        Where the parameters are stored, such as ``'cuda'``. The default is the CPU.
    dtype : dtype, optional
        The dtype of the parameters. The default is float64.
    rng : numpy.random.Generator or int, optional
        The generator or the seed for the initial values. The default is NumPy's global generator,
        which ``np.random.seed`` seeds.

    Notes
    -----
    The parameters ``weight_ih``, ``weight_hh``, ``bias_ih`` and ``bias_hh`` each stack three blocks
    of `hidden_size` rows: for the reset gate ``r``, the update gate ``z`` and the candidate ``n``.
    All start uniformly distributed within ``±1 / sqrt(hidden_size)``. A step computes::

        x_r, x_z, x_n = np.split(x @ weight_ih.T + bias_ih, 3, axis=-1)
        h_r, h_z, h_n = np.split(h @ weight_hh.T + bias_hh, 3, axis=-1)
        r = sigmoid(x_r + h_r)
        z = sigmoid(x_z + h_z)
        n = tanh(x_n + r * h_n)
        h = (1 - z) * n + z * h

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> cell = npgrad.nn.GRUCell(3, 4, rng=0)
    >>> h = None
    >>> for x in np.ones((10, 2, 3)):  # Ten time steps of a batch of two.
    ...     h = cell(x, h)
    >>> h.shape
    (2, 4)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: Any = None,
        rng: Any = None,
    ) -> None:
        make = _uniform(hidden_size, rng, device, dtype)
        self.weight_ih = make(3 * hidden_size, input_size)
        self.weight_hh = make(3 * hidden_size, hidden_size)
        self.bias_ih = make(3 * hidden_size) if bias else None
        self.bias_hh = make(3 * hidden_size) if bias else None

    def forward(self, x: Any, h: Any = None) -> Any:
        """Compute the next hidden state.

        Parameters
        ----------
        x : array_like
            The input at this time step, with shape ``(..., input_size)``.
        h : array_like, optional
            The current hidden state, with shape ``(..., hidden_size)``. The default is zeros.

        Returns
        -------
        array
            The next hidden state, with shape ``(..., hidden_size)``.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> cell = npgrad.nn.GRUCell(3, 4)
        >>> cell(np.ones(3), np.zeros(4)).shape
        (4,)
        """
        n = self.weight_hh.shape[1]
        given = _affine(x, self.weight_ih, self.bias_ih)
        h = np.zeros_like(given, shape=(*given.shape[:-1], n)) if h is None else as_array(h)
        kept = _affine(h, self.weight_hh, self.bias_hh)
        gates = sigmoid(given[..., : 2 * n] + kept[..., : 2 * n])
        candidate = np.tanh(given[..., 2 * n :] + gates[..., :n] * kept[..., 2 * n :])
        return candidate + gates[..., n:] * (h - candidate)


class Embedding(Module):
    """A lookup table with one trainable vector for each integer, such as the index of a word.

    The parameter ``weight`` has shape ``(num_embeddings, embedding_dim)``. Its initial values are
    drawn from the standard normal distribution.

    Parameters
    ----------
    num_embeddings : int
        The number of vectors in the table.
    embedding_dim : int
        The length of each vector.
    device : str, optional
        Where the parameters are stored, such as ``'cuda'``. The default is the CPU.
    dtype : dtype, optional
        The dtype of the parameters. The default is float64.
    rng : numpy.random.Generator or int, optional
        The generator or the seed for the initial values. The default is NumPy's global generator,
        which ``np.random.seed`` seeds.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> table = npgrad.nn.Embedding(100, 8, rng=0)
    >>> table(np.array([[3, 14, 15], [92, 65, 35]])).shape
    (2, 3, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        device: str | None = None,
        dtype: Any = None,
        rng: Any = None,
    ) -> None:
        values = generator(rng).standard_normal((num_embeddings, embedding_dim))
        self.weight = _parameter(values, device, dtype)

    def forward(self, indices: Any) -> Any:
        """Look up the vector of each index.

        Parameters
        ----------
        indices : array_like of int
            Integers from 0 to ``num_embeddings - 1``, in any shape.

        Returns
        -------
        array
            The vectors, with shape ``(*indices.shape, embedding_dim)``.

        Raises
        ------
        IndexError
            If an index is negative or too large.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.nn.Embedding(10, 4)([1, 1, 7]).shape
        (3, 4)
        """
        indices = as_array(indices)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"an embedding takes integers, not {indices.dtype}")
        if not lies_within(indices, 0, len(self.weight)):
            raise IndexError(f"this embedding takes integers from 0 to {len(self.weight) - 1}")
        return self.weight[indices]
