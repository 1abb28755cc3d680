"""CUDA graph captures for the soak. A broken one raises, or gives a graph that counts wrongly."""

import contextlib
import random
import threading
import time

LONG_CAPTURE = 0.4  # Seconds: time for cump's own thread to act on what was released meanwhile.


class Captures:
    """A process makes one capture at a time, on a stream that has no other work."""

    def __init__(self, seed):
        import torch

        self._torch = torch
        self._random = random.Random(seed)
        self._stream = torch.cuda.Stream()
        self.count = 0
        with torch.cuda.stream(self._stream):
            self._counter = torch.zeros(1, dtype=torch.int32, device="cuda").add_(0)

    @contextlib.contextmanager
    def one(self, mode):
        """Unlike `torch.cuda.graph`, this doesn't first wait for the GPU, which would hide early reuse."""
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode=mode)
            self._counter.add_(1)
            yield
            time.sleep(LONG_CAPTURE if self._random.random() < 0.02 else self._random.uniform(0, 0.02))
            self._counter.add_(1)
            graph.capture_end()
            graph.replay()
            self.count += 1
            assert self._counter.item() == 2 * self.count, "a captured graph did not run both its kernels"

    @contextlib.contextmanager
    def meanwhile(self, report_fault):
        """Capture again and again on another thread, in the mode that lets this one use CUDA."""
        stop = threading.Event()

        def repeat():
            try:
                while not stop.wait(self._random.uniform(0, 0.02)):
                    with self.one("thread_local"):
                        pass
            except BaseException:
                report_fault()

        with self.one("thread_local"):  # The first sets up torch's own state.
            pass
        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        yield
        stop.set()
        thread.join()


def meanwhile(device, seed, report_fault):
    return Captures(seed).meanwhile(report_fault) if device == "cuda" else contextlib.nullcontext()
