"""What runs in a worker, around the C runner."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cump import _core
from cump._errors import ShutDown
from cump._process import gpu, output, remote, tree


@contextlib.contextmanager
def until_dismissed() -> Iterator[None]:
    try:
        yield
    except ShutDown:
        pass
    except SystemExit as leaving:  # Its task fails only once the process has ended.
        tree.exit_soon(leaving.code or 0 if isinstance(leaving.code, int | None) else 1)
        raise


def serve(
    runner: _core.Runner, args: tuple[Any, ...], initializer: Callable[..., object] | None, most: int | None
) -> None:
    if initializer:
        initializer(*args)
    runner.become_ready()
    with until_dismissed():
        runner.run(most)


_core.configure(
    flush_output=output.flush,
    pack_error=remote.pack,
    may_have_kernels=gpu.may_have_kernels,
    await_poison=functools.partial(gpu.poison, wait=True),
)
