"""The devices that arrays can live on: ``"cpu"``, and ``"cuda"`` or ``"cuda:1"`` for a GPU."""

from npgrad.device.registry import is_available

__all__ = ["is_available"]
