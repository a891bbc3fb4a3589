"""The adapter for unyt's quantities: that for ndarray subclasses, plus a gradient's unit."""

from __future__ import annotations

from typing import Any

import unyt

from npgrad.adapters.subclasses import Attributes, SubclassAdapter
from npgrad.core.adapters import register, register_constants


def _unit(rest: Attributes) -> Any:
    unit = rest.values["units"]
    is_temperature = unit.base_offset and unit.dimensions == unyt.dimensions.temperature
    return unyt.Unit(f"delta_{unit.expr}", registry=unit.registry) if is_temperature else unit


def _definitions(obj: Any) -> Any:
    registry = obj if isinstance(obj, unyt.UnitRegistry) else getattr(obj, "registry", None)
    return registry.unit_system_id if isinstance(registry, unyt.UnitRegistry) else ""


class UnytAdapter(SubclassAdapter):
    def join_gradient(self, numbers: Any, rest: Attributes, loss: Attributes | None) -> Any:
        unit = _unit(rest) ** -1 if loss is None else _unit(loss) / _unit(rest)
        return self.join(numbers, rest._replace(values={**rest.values, "units": unit}))

    def as_direction(self, obj: Any, like: Any) -> Any:
        return obj.to(like.units)


register(UnytAdapter(), unyt.unyt_array)
register_constants(unyt.Unit, unyt.UnitRegistry, settings=_definitions)
