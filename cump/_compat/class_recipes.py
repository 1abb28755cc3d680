"""The private shape of cloudpickle's recipe for a class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cloudpickle import cloudpickle


class Recipe(NamedTuple):
    """`make(*arguments)` gives an empty class, or the one it made before; `fill(cls, state)` the rest."""

    make: Callable[..., type]
    arguments: tuple[Any, ...]
    state: Any
    fill: Callable[[type, Any], object]


def recipe(reduced: Any) -> Recipe | None:
    """From what cloudpickle's `reducer_override` gave. None for a class that doesn't go by value."""
    if reduced is NotImplemented or len(reduced) < 6:
        return None
    make, arguments, state, _, _, fill = reduced
    return Recipe(make, arguments, state, fill)


def by_value(cls: type) -> Any:
    """What `reducer_override` gives for a class that can't be imported, whatever it takes this one for."""
    return cloudpickle._dynamic_class_reduce(cls)
