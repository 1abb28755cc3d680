"""Real transfers between processes, with every element checked. `demo` and `doctor` are built on them."""

import contextlib
import importlib
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cump
from cump import _core
from cump._cli.common import CommandError

# Seconds to wait for a worker. Its first import of torch from a network disk can take most of this.
PATIENCE = 120.0


@dataclass(frozen=True)
class Arrays:
    """Vectors of int32 from one library: NumPy on the host, torch or CuPy on a GPU."""

    library: str = "numpy"
    gpu: int | None = None

    def __str__(self) -> str:
        return f"{self.library}, " + ("host memory" if self.gpu is None else f"GPU {self.gpu}")

    def full(self, nbytes: int, value: int) -> Any:
        module = importlib.import_module(self.library)
        shape = (nbytes // 4,)
        if self.library == "torch":
            return module.full(shape, value, dtype=module.int32, device=f"cuda:{self.gpu}")
        if self.library == "cupy":
            module.cuda.Device(self.gpu).use()
        return module.full(shape, value, module.int32)

    def verify(self, received: Iterable[tuple[Any, int]], nbytes: int) -> None:
        """Check every element of each (array, value), waiting for the GPU only once."""
        wrong: Any = False
        for array, value in received:
            library = type(array).__module__.partition(".")[0]
            if (library, array.nbytes) != (self.library, nbytes):
                raise CommandError(f"sent {nbytes} bytes ({self}) and received {array.nbytes} ({library})")
            if library == "cupy":
                array.device.use()
            wrong = (array != value).any() | wrong
        if wrong:
            raise CommandError(f"arrays of {nbytes} bytes ({self}) arrived with wrong values: a bug in cump")


def driver() -> dict[str, Any]:
    """What the driver offers, or why there is none."""
    try:
        return {**_core.driver_info(), "error": None}
    except cump.DeviceError as error:
        return {"version": None, "fence": None, "gpus": [], "error": str(error)}
    except ValueError as error:  # A misspelt environment variable.
        raise CommandError(error) from None


def gpu_library() -> str | None:
    """The first of torch and CuPy that can use a GPU here. With no driver, neither is imported."""
    if not driver()["gpus"]:
        return None
    for name in ("torch", "cupy"):
        # An installed library may still be unusable: built for the CPU, or for another CUDA.
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            if importlib.import_module(name).cuda.is_available():
                return name
    return None


class Workers:
    """Spawned processes that put into one queue, and the reader's end of it."""

    def __init__(self, messages: Any, processes: Sequence[cump.Process]) -> None:
        self._messages = messages
        self._processes = processes

    def get(self) -> Any:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                return self._messages.get(timeout=0.25)
            except queue.Empty:
                self._check_exit_codes()
        raise CommandError(f"no message came from the workers in {PATIENCE:.0f} s")

    def join(self) -> None:
        for process in self._processes:
            process.join(PATIENCE)
            self._check_exit_codes()
            if process.is_alive():
                raise CommandError(f"worker {process.pid} was still running after {PATIENCE:.0f} s")

    def _check_exit_codes(self) -> None:
        for process in self._processes:
            if process.exitcode:
                raise CommandError(f"worker {process.pid} failed with exit code {process.exitcode}")


@contextlib.contextmanager
def workers(count: int, target: Callable[..., None], messages: Any, *args: object) -> Iterator[Workers]:
    """Run `target(messages, index, *args)` in `count` processes, none of which outlives the block."""
    started: list[cump.Process] = []
    try:
        for index in range(count):
            process = cump.Process(target=target, args=(messages, index, *args))
            process.start()
            started.append(process)
        yield Workers(messages, started)
    finally:
        for worker in started:
            worker.kill()
            worker.join()
