"""Stream checked tensors from workers that exit early, and print what was measured."""

import argparse
import time
from typing import Any

import cump
from cump._cli import transfer
from cump._cli.common import CommandError, positive, size, table
from cump._cli.transfer import Arrays, Workers

# Bytes in a message, and the messages that each worker sends.
_STAGES = [(4 << 10, 2000), (1 << 20, 200), (16 << 20, 20)]
_FAREWELL = (1 << 20, 4)
_MAXSIZE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if torch or CuPy has one")
    parser.add_argument("--workers", type=positive(int), default=2, help="sending processes (default: 2)")


def _value(worker: int, number: int) -> int:
    return 10_000 * worker + number + 1


def _put(messages: Any, worker: int, arrays: Arrays, nbytes: int, count: int) -> None:
    for number in range(count):
        messages.put((worker, arrays.full(nbytes, _value(worker, number))))


def _work(messages: Any, worker: int, arrays: Arrays, orders: Any) -> None:
    _put(messages, worker, arrays, 4, 1)  # Says that the imports are done and the device is open.
    for nbytes, count in orders[worker]:
        _put(messages, worker, arrays, nbytes, count)


def _read(source: Workers, workers: int, arrays: Arrays, nbytes: int, count: int) -> None:
    """Check each message, and that each worker's come in order."""
    received = [0] * workers

    def next_with_value() -> tuple[Any, int]:
        worker, array = source.get()
        received[worker] += 1
        return array, _value(worker, received[worker] - 1)

    arrays.verify((next_with_value() for _ in range(workers * count)), nbytes)


def _choose_arrays(device: str | None) -> Arrays:
    library = None if device == "cpu" else transfer.gpu_library()
    if device == "cuda" and library is None:
        raise CommandError("--device cuda needs a GPU, and torch or CuPy built for it")
    return Arrays(library, 0) if library else Arrays()


def run(args: argparse.Namespace) -> int:
    arrays = _choose_arrays(args.device)
    count = args.workers
    print(f"{count} worker(s) send to this process ({arrays}), which checks every element.\n", flush=True)
    # The farewells must all fit, as nobody reads them until their senders have gone.
    messages = cump.Queue(max(_MAXSIZE, count * _FAREWELL[1]))
    orders = [cump.Queue() for _ in range(count)]

    def order(stage: tuple[int, int]) -> None:
        for inbox in orders:
            inbox.put(stage)

    with transfer.workers(count, _work, messages, arrays, orders) as source:
        _read(source, count, arrays, 4, 1)
        rows = []
        for nbytes, each in _STAGES:
            for _ in range(2):  # The first pass grows the arena, and the second is timed.
                began = time.perf_counter()
                order((nbytes, each))
                _read(source, count, arrays, nbytes, each)
                seconds = (time.perf_counter() - began) / (count * each)
            rows.append([size(nbytes), count * each, f"{seconds * 1e6:,.1f}", f"{size(nbytes / seconds)}/s"])
        print(table(["message", "count", "us each", "made, sent and checked"], rows, left=0), flush=True)
        order(_FAREWELL)
        for inbox in orders:
            inbox.shutdown()
        source.join()
        _read(source, count, arrays, *_FAREWELL)
    print(f"\nThe last {count * _FAREWELL[1]} messages were read after their senders had exited.")
    print("Every value was right.")
    return 0
