"""A new process gets a model: by attaching to a resident one, or from a safetensors file in memory."""

import ctypes
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import torch

import cump
from benchmarks import patterns, traffic
from benchmarks.measure import MIB, Figure, check

NAME = "benchmark"


def used_bytes(device):
    """The whole card's memory by the driver's count, or the host's shared memory by the kernel's."""
    if device == "cpu":
        return psutil.virtual_memory().shared
    free, total = torch.cuda.mem_get_info()
    return total - free


def warm_up(links, device):
    """Opens a context, and loads the kernels that a check needs."""
    patterns.verify(patterns.weights({"a": (64, 64), "b": (64, 64), "c": (8,)}, device).values(), 0)
    traffic.release_memory()


def get_resident(links, shapes, device):
    start = time.perf_counter()
    model = links["model"] = cump.resident(NAME, partial(patterns.weights, shapes, device), device=device)
    traffic.synchronize()
    seconds = time.perf_counter() - start
    check([(name, tuple(tensor.shape)) for name, tensor in model.items()], list(shapes.items()), "the shapes")
    patterns.verify(model.values(), 0)
    if device == "cuda":
        torch.cuda.empty_cache()
    return seconds


def write_safetensors(fd, shapes):
    """As safetensors' own writer would, but with no second copy and from several threads."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    first = os.write(fd, len(text).to_bytes(8, "little") + text)
    os.ftruncate(fd, first + end)
    longest = patterns.ramp(max(map(math.prod, shapes.values())) + patterns.PERIOD, "cpu").numpy()
    chunk = patterns.PERIOD * 1024

    def write(number, entry):
        start, stop = entry["data_offsets"]
        data = (longest[: min(chunk, (stop - start) // 2)] + number % patterns.PERIOD).data.cast("B")
        for at in range(start, stop, len(data)):
            part = data[: stop - at]
            check(os.pwrite(fd, part, first + at), len(part), "the bytes written")

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write, range(len(header)), header.values()))


def write_file(links, shapes):
    links["file"] = ctypes.CDLL(None).memfd_create(
        b"weights", 0
    )  # Some builds of Python lack os.memfd_create.
    write_safetensors(links["file"], shapes)


def load_file(links, shapes, device):
    import safetensors.torch

    start = time.perf_counter()
    model = safetensors.torch.load_file(f"/proc/self/fd/{links['file']}", device=device)
    if device == "cpu":  # It has only mapped the file, and a load would copy that into a module.
        model = {name: tensor.clone() for name, tensor in model.items()}
    traffic.synchronize()
    seconds = time.perf_counter() - start
    patterns.verify([model[name] for name in shapes], 0)
    return seconds


class Residents:
    """The crew's first process loads the model, and the others, which have never seen it, attach."""

    def __init__(self, crew, replicas, shapes, device):
        self.crew, self.replicas, self.model, self.device = crew, replicas, (shapes, device), device
        self.figures, self.is_writing = None, False

    def call(self, index, function, *args):
        self.crew.pipes[index].send((function, *args))
        return self.crew.pipes[index].recv()

    def begin_file(self):
        if not self.is_writing:
            self.is_writing = True
            self.crew.pipes[-1].send((write_file, self.model[0]))

    def run(self):
        if self.figures is None:
            self.crew.call(warm_up, self.device)
            traffic.release_memory()
            bare = used_bytes(self.device)
            self.crew.call(warm_up, self.device, size=self.replicas)
            before = used_bytes(self.device)
            load, *attach = (self.call(index, get_resident, *self.model) for index in range(self.replicas))
            self.figures = load, sorted(attach), used_bytes(self.device) - before, before - bare
            cump.evict(NAME)
        return self.figures

    def attach(self):
        load, attach, _, _ = self.run()
        return Figure(
            1e3 * attach[len(attach) // 2], {"slowest": 1e3 * attach[-1], "the first load": 1e3 * load}
        )

    def memory(self):
        *_, grown, contexts = self.run()
        extra = (
            {"besides, each context": contexts / (self.replicas - 1) / MIB} if self.device == "cuda" else {}
        )
        return Figure(grown / MIB, extra)

    def from_safetensors(self):
        import safetensors  # noqa: F401 - The row says so if it is missing.

        self.begin_file()
        self.crew.pipes[-1].recv()
        self.call(-1, warm_up, self.device)
        return Figure(1e3 * self.call(-1, load_file, *self.model))
