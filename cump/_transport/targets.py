"""Copying a message into tensors that its reader already has, where that takes more than C's one scatter."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from cump._transport import frameworks

_NAMES_SHOWN = 5


def _is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    return frameworks.adapter_for(type(value)) is not None and hasattr(value, "shape")


def unfold(target: Any) -> Any:
    """A module's own tensors by name, and any other target as it is."""
    return target.state_dict(keep_vars=True) if _is_module(target) else target


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value := unfold(value), Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def arrays_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if is_array(value):
        yield path, value
    for key, item in (_items(value) or {}).items():
        yield from arrays_in(item, (*path, key))


def _name(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the whole"


def list_some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def fault_in(target: Any, shape: tuple[int, ...]) -> str | None:
    """Why values of that shape can't be written to an array, as the end of a sentence."""
    if tuple(target.shape) != shape:
        return f"has the shape {shape}, but its target has {tuple(target.shape)}"
    if not _is_tensor(target):
        is_writable = getattr(getattr(target, "flags", None), "writeable", hasattr(target, "fill"))
        return None if is_writable else "has a target that can't be written to"
    if target.is_meta:
        return "has a target on the meta device, which has no memory"
    torch = sys.modules["torch"]
    if target.layout is torch.strided and any(
        size > 1 and not stride for size, stride in zip(shape, target.stride(), strict=True)
    ):
        return "has a target that is expanded, so that several of its elements are one"
    return None


def _check(sources: dict[Any, Any], targets: dict[Any, Any]) -> None:
    problems = []
    if missing := [_name(path) for path in sources if path not in targets]:
        problems.append(f"the target has no tensor for {list_some(missing)}")
    if extra := [_name(path) for path in targets if path not in sources]:
        problems.append(f"the message has no tensor for {list_some(extra)}")
    for path in [] if problems else sources:
        source, target = sources[path], targets[path]
        fault = fault_in(target, tuple(source.shape))
        if _is_tensor(source) != _is_tensor(target) or getattr(source, "layout", 0) != getattr(
            target, "layout", 0
        ):
            fault = f"is a {type(source).__name__}, and its target is another kind of array"
        if fault:
            problems.append(f"{_name(path)} {fault}")
    if problems:
        raise ValueError(f"into= does not match the message, which stays in the queue: {list_some(problems)}")


def write(target: Any, source: Any) -> None:
    if not _is_tensor(target):
        target[...] = source
        return
    torch = sys.modules["torch"]
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(source)


def _replace(value: Any, path: tuple[Any, ...], targets: dict[Any, Any]) -> Any:
    if path in targets:
        return targets[path]
    if (items := _items(value)) is None:
        return value
    new = {key: _replace(item, (*path, key), targets) for key, item in items.items()}
    if _is_module(value):
        return new
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
    if not hasattr(value, "__setitem__"):
        return new
    value = copy.copy(value)  # It may stand at another place too, with other targets.
    for key, item in new.items():
        value[key] = item
    return value


def fill(message: Any, target: Any) -> Any:
    """Copy, once all is known to match, and return the message with the target's tensors in place."""
    try:
        sources, targets = dict(arrays_in(message)), dict(arrays_in(target))
    except RecursionError:
        raise ValueError("into= can't follow a container that holds itself; the message stays") from None
    _check(sources, targets)
    for path, source in sources.items():
        write(targets[path], source)
    return _replace(message, (), targets)
