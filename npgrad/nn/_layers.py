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
    """What makes a parameter of some shape, with values within ``±1 / sqrt(fan_in)``."""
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
    """``x @ weight.T + bias``, on the last axis of ``x``.

    Args:
        dtype: That of the parameters; float64 by default.
        rng: A generator or a seed for their first values; by default NumPy's global generator.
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
        return _affine(x, self.weight, self.bias)


class Conv2d(Module):
    """``conv2d`` with its own weights. See ``Linear`` for the keywords."""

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
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


class GRUCell(Module):
    """One step of a gated recurrent unit: ``cell(x, h)`` is the next ``h``, which starts at 0.

    The weights stack those of the reset gate, the update gate and the candidate. See ``Linear``.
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
        n = self.weight_hh.shape[1]
        given = _affine(x, self.weight_ih, self.bias_ih)
        h = np.zeros_like(given, shape=(*given.shape[:-1], n)) if h is None else as_array(h)
        kept = _affine(h, self.weight_hh, self.bias_hh)
        gates = sigmoid(given[..., : 2 * n] + kept[..., : 2 * n])
        candidate = np.tanh(given[..., 2 * n :] + gates[..., :n] * kept[..., 2 * n :])
        return candidate + gates[..., n:] * (h - candidate)


class Embedding(Module):
    """A table with one vector for each integer. See ``Linear`` for the keywords."""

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
        indices = as_array(indices)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"an embedding takes integers, not {indices.dtype}")
        if not lies_within(indices, 0, len(self.weight)):
            raise IndexError(f"this embedding takes integers from 0 to {len(self.weight) - 1}")
        return self.weight[indices]
