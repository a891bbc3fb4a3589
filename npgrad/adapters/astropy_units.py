"""The adapter for astropy's quantities: that for ndarray subclasses, plus a gradient's unit."""

from __future__ import annotations

from typing import Any

from astropy import units

from npgrad.adapters.subclasses import Attributes, SubclassAdapter
from npgrad.core.adapters import register, register_constants


def _unit(rest: Attributes | None) -> Any:
    unit = None if rest is None else rest.values.get("_unit")
    # A difference of magnitudes or decibels has no physical unit.
    return units.one if unit is None else getattr(unit, "function_unit", unit)


def _enabled(unit: Any) -> Any:
    registry = units.get_current_unit_registry()
    return registry, len(registry.registry), len(registry.equivalencies), len(registry.aliases)


class QuantityAdapter(SubclassAdapter):
    def join_gradient(self, numbers: Any, rest: Attributes, loss: Attributes | None) -> Any:
        return self.join(numbers, Attributes(units.Quantity, {"_unit": _unit(loss) / _unit(rest)}))

    def as_direction(self, obj: Any, like: Any) -> Any:
        return obj.to(like.unit)


register(QuantityAdapter(), units.Quantity)
register_constants(units.UnitBase, settings=_enabled)
