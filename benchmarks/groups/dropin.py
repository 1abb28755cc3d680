"""The same programs under `import cump.multiprocessing` and `import torch.multiprocessing`."""

import os
import shutil
from functools import partial

import torch.multiprocessing
from torch.utils.data import DataLoader

import cump.multiprocessing
from benchmarks import tasks, traffic
from benchmarks.crew import Crew
from benchmarks.groups.pool import time_apply
from benchmarks.measure import MIB, Figure, Row, check, latency, steady_state
from benchmarks.payloads import Integer, Record, Tensor

CONTEXTS = {
    "cump": cump.multiprocessing.get_context("spawn"),
    "torch": torch.multiprocessing.get_context("spawn"),
}


def start_and_join(context, options):
    def step(number):
        process = context.Process(target=tasks.add_one, args=(number,))
        process.start()
        process.join()
        check(process.exitcode, 0, "the exit code")

    return Figure(latency(step, options).value)


def load_images(options, **loader_options):
    """Microseconds a batch, and the most of /dev/shm that was seen in use."""
    size, workers = (4, 1) if options.quick else (32, min(4, len(os.sched_getaffinity(0))))
    shm_before = shm_peak = shutil.disk_usage("/dev/shm").used
    loader = DataLoader(tasks.Images(), size, num_workers=workers, **loader_options)
    batches = enumerate(loader)

    def run(count, whole=False):
        nonlocal shm_peak
        for _ in range(count):
            number, (images, labels) = next(batches)
            indices = torch.arange(number * size, (number + 1) * size)
            read = images.flatten(1) if whole else images[:, -1, -1, -1:]
            right = torch.equal(labels, indices) and bool((read == indices[:, None] % 251).all())
            check(right, True, f"batch {number} holds its own images and labels")
            shm_peak = max(shm_peak, shutil.disk_usage("/dev/shm").used)

    run(workers, whole=True)
    # A run must be much longer than the prefetch, or it would time batches that were already waiting.
    prefetched = workers * loader.prefetch_factor
    run(2 * prefetched)
    value = steady_state(run, options, least=4 * prefetched)
    return Figure(value, {"/dev/shm, MiB": (shm_peak - shm_before) / MIB})


def rows(options):
    def both(measure):
        return {name: partial(measure, name) for name in CONTEXTS}

    links = {}
    for name, context in CONTEXTS.items():
        links[name] = traffic.link(context.Queue, traffic.MAXSIZE)
        links[name, "simple"] = (context.SimpleQueue(),)

    with Crew(1, links) as crew:
        for device in options.devices:
            payloads = traffic.tensor_payloads(device, options)
            for title, payload in (payloads | ({"small dict": Record()} if device == "cpu" else {})).items():
                yield traffic.stream_row(f"Queue, {title}", crew, CONTEXTS, payload, options)
            yield traffic.round_trip_row(crew, CONTEXTS, device, options)
            small = Tensor(device)
            simple = {
                name: partial(traffic.stream, crew, (name, "simple"), small, options) for name in CONTEXTS
            }
            yield Row("SimpleQueue, 4 KiB", device, simple)
    if "cpu" not in options.devices:
        return
    yield Row(
        "Pool.apply, an int", "cpu", both(lambda name: time_apply(CONTEXTS[name].Pool, Integer(), options))
    )
    yield Row("start and join, no imports", "cpu", both(lambda name: start_and_join(CONTEXTS[name], options)))
    # torch's workers come from the warm server, which saves time here and changes nothing once they run.
    loaders = {
        "cump": {"multiprocessing_context": CONTEXTS["cump"], "collate_fn": cump.multiprocessing.collate},
        "torch": {"multiprocessing_context": "forkserver"},
    }
    yield Row(
        "DataLoader, a batch of images", "cpu", both(lambda name: load_images(options, **loaders[name]))
    )
