"""The adapter for pint's quantities, which wrap their numbers."""

from __future__ import annotations

from typing import Any

from pint.facets.plain import GenericPlainRegistry, PlainQuantity, PlainUnit
from pint.util import UnitsContainer

from npgrad.core.adapters import Adapter, register, register_constants
from npgrad.core.parts import split


def _difference_unit(unit: Any) -> Any:
    """Return the unit of a difference of two values, such as delta_degC for degC."""
    return (unit._REGISTRY.Quantity(1.0, unit) - unit._REGISTRY.Quantity(0.0, unit)).units


def _settings(obj: Any) -> Any:
    registry = obj if isinstance(obj, GenericPlainRegistry) else getattr(obj, "_REGISTRY", None)
    attributes = getattr(registry, "__dict__", {})
    contexts = attributes["_active_ctx"].hashable() if "_active_ctx" in attributes else None
    return id(registry), contexts, *[x for x in attributes.values() if type(x) in (bool, str)]


class PintAdapter(Adapter):
    def split(self, obj: Any) -> tuple[Any, Any]:
        return split(obj.magnitude), obj.units  # The magnitude may be a masked array.

    def join(self, numbers: Any, rest: Any) -> Any:
        return rest._REGISTRY.Quantity(numbers, rest)

    def join_gradient(self, numbers: Any, rest: Any, loss: Any) -> Any:
        inverse = _difference_unit(rest) ** -1
        return self.join(numbers, inverse if loss is None else _difference_unit(loss) * inverse)

    def is_same(self, rest: Any, other: Any) -> bool:
        return rest._REGISTRY is other._REGISTRY and bool(rest == other)

    def as_direction(self, obj: Any, like: Any) -> Any:
        return self.join(obj.magnitude, _difference_unit(obj.units)).to(
            _difference_unit(like.units)
        )


register(PintAdapter(), PlainQuantity)
register_constants(PlainUnit, GenericPlainRegistry, UnitsContainer, settings=_settings)
