"""Lets one compiled loop work with a class that a function defines anew at each call.

The methods of such a class are looked up through an instance. A loop that needs the class itself,
to create an instance or to test a type, works only with the class that it was translated for.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from npgrad.capture.known_callees import is_python_class
from npgrad.compiler.loops.sources import Source, fixed
from npgrad.compiler.loops.translation import Translation


def is_local(cls: type) -> bool:
    return "<locals>" in cls.__qualname__ and is_python_class(cls) and not issubclass(cls, tuple)


def _outline(cls: type) -> Any:
    members = [(name, type(x)) for name, x in vars(cls).items()]
    return cls.__qualname__, type(cls), cls.__bases__, members


def require_instance(t: Translation, source: Source, cls: type) -> None:
    of_class = source.then("class")
    if cls in t.local_classes:
        t.require_both(of_class, t.local_classes[cls], operator.is_)
    else:
        t.local_classes[cls], outline = of_class, _outline(cls)
        t.require(of_class, lambda found: found is cls or _outline(found) == outline)


def source_of(t: Translation, cls: type) -> Source:
    """Return the source through which to look up the attributes of a class."""
    return t.local_classes.get(cls) or fixed(cls)


def require_those_in_use(t: Translation) -> None:
    for cls in t.local_classes.keys() & t.classes_in_use:
        t.require(t.local_classes[cls], partial(operator.is_, cls))
