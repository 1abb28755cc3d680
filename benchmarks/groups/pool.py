"""cump.Pool against other pools: one task at a time, the cost of idling, and the time to start."""

import contextlib
import multiprocessing
import os
import time
from functools import partial

import psutil
import torch.multiprocessing

import cump
from benchmarks import tasks, traffic
from benchmarks.crew import Crew
from benchmarks.measure import Figure, Row, check, idle_percent
from benchmarks.payloads import Integer, Tensor

SPAWN = multiprocessing.get_context("spawn")

# Pools share a warm process only if their workers' environments match, thread counts included.
PRELOAD = {"preload": ["torch"], "threads": 1}


# Each of these opens a pool and gives a function that runs `add_one` in it.
@contextlib.contextmanager
def applying(make_pool, workers):
    with make_pool(workers) as pool:
        yield lambda value: pool.apply(tasks.add_one, (value,))
        pool.close()
        pool.join()


@contextlib.contextmanager
def with_loky(workers):
    import loky

    with loky.ProcessPoolExecutor(workers) as pool:
        yield lambda value: pool.submit(tasks.add_one, value).result()


@contextlib.contextmanager
def with_pebble(workers):
    import pebble

    with pebble.ProcessPool(workers, context=SPAWN) as pool:
        yield lambda value: pool.schedule(tasks.add_one, (value,)).result()


@contextlib.contextmanager
def with_mpire(workers):
    import mpire

    with mpire.WorkerPool(workers, start_method="spawn", keep_alive=True) as pool:
        yield lambda value: pool.apply(tasks.add_one, (value,))
        pool.stop_and_join(keep_alive=False)


POOLS = {
    "cump": partial(applying, cump.Pool),
    "stdlib": partial(applying, SPAWN.Pool),
    "loky": with_loky,
    "pebble": with_pebble,
    "mpire": with_mpire,
}


def apply_then_idle(links, name, workers, options):
    """Runs in a fresh process, so that the idle figure counts this pool's threads and processes alone."""
    try:
        with POOLS[name](workers) as call:
            call(0)
            time.sleep(0 if options.quick else 0.3)  # The other workers finish starting.
            figure = traffic.exchanges(call, Integer(), options)
            pids = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
            if name == "cump":
                pids.add(cump.stats()["keeper_pid"])
            figure.extra["idle CPU, %"] = idle_percent(pids, options)
    except ModuleNotFoundError as error:
        return error
    return figure


def apply_int(*setting):
    with Crew(1, {}) as crew:
        (result,) = crew.call(apply_then_idle, *setting)
    if isinstance(result, Exception):
        raise result
    return result


def time_apply(make_pool, payload, options):
    with applying(make_pool, 1) as call:
        return traffic.exchanges(call, payload, options)


def check_works(pool, device):
    payload = Tensor(device)
    check(payload.verify(pool.apply(tasks.add_one, (payload.make(1),))), 2, "the pool's first result")


def start_cump(workers, device, **settings):
    began = time.perf_counter()
    with cump.Pool(workers, tasks.open_device, (device,), **settings) as pool:
        pool.ready()
        figure = Figure(time.perf_counter() - began)
        check_works(pool, device)
    return figure


def start_cump_warm(workers, device):
    with cump.Pool(1, **PRELOAD) as first:
        first.ready()
        return start_cump(workers, device, **PRELOAD)


def start_torch(workers, device):
    context = torch.multiprocessing.get_context("spawn")
    barrier = context.Barrier(workers + 1)
    began = time.perf_counter()
    with context.Pool(workers, tasks.open_device, (device, barrier)) as pool:
        barrier.wait()
        figure = Figure(time.perf_counter() - began)
        check_works(pool, device)
    return figure


def rows(options):
    workers = 1 if options.quick else 4
    if "cpu" in options.devices:
        contenders = {name: partial(apply_int, name, workers, options) for name in POOLS}
        floor = partial(traffic.exchange_floor, Integer(), options)
        yield Row("apply, an int", "cpu", contenders | {"floor": floor})
    # Both fork their worker from a warm process, which saves time here and changes nothing once it runs.
    pools = {
        "cump": partial(cump.Pool, **PRELOAD),
        "torch": torch.multiprocessing.get_context("forkserver").Pool,
    }
    for device in options.devices:
        payload = Tensor(device)
        contenders = {name: partial(time_apply, pool, payload, options) for name, pool in pools.items()}
        floor = partial(traffic.exchange_floor, payload, options)
        yield Row("apply, 4 KiB", device, contenders | {"floor": floor})
    device = options.devices[0]
    starts = {"cump": start_cump_warm, "cump, spawn": start_cump, "torch": start_torch}
    contenders = {name: partial(start, workers, device) for name, start in starts.items()}
    yield Row(f"{workers} ready, warm preload", device, contenders, unit="s")
