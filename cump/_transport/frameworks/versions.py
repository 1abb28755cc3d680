"""The oldest release of each framework that cump's adapters are written for."""

from __future__ import annotations

import functools
import re
import sys
import warnings

OLDEST = {"numpy": "1.24", "torch": "2.4", "cupy": "13.0", "jax": "0.4.30"}


def complaint(name: str, version: str) -> str | None:
    """What to tell the user if `version` is too old."""
    if name not in OLDEST or not _numbers(version) or _numbers(version) >= _numbers(OLDEST[name]):
        return None
    return f"cump needs {name} {OLDEST[name]} or later, but this is {version}; upgrade it"


@functools.cache
def warn_if_old(name: str) -> None:
    if text := complaint(name, str(getattr(sys.modules.get(name), "__version__", ""))):
        warnings.warn(text, RuntimeWarning, stacklevel=2)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
