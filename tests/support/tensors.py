"""Payloads for tests that run on both kinds of memory.

On the host they are NumPy arrays, which spares each child process the import of torch.
"""

import math

import numpy as np

KIB = 1 << 10
MIB = 1 << 20


def filled(value, device, nbytes=4 * KIB):
    """A float32 vector of `nbytes` with `value` in every element."""
    if device == "cpu":
        return np.full(nbytes // 4, value, np.float32)
    import torch

    return torch.full((nbytes // 4,), value, dtype=torch.float32, device=device)


def value_of(tensor):
    """The one value in every element of `tensor`."""
    low, high = float(tensor.min()), float(tensor.max())
    assert low == high, f"a torn tensor: its values run from {low} to {high}"
    return low


def device_of(tensor):
    return "cpu" if isinstance(tensor, np.ndarray) else tensor.device.type


def address_of(tensor):
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


def finish_work(device):
    """Wait for this process's queued work, so that what it has put is ready and what it wrote is visible."""
    if device != "cpu":
        import torch

        torch.cuda.synchronize()


def patterned(shape, dtype, device, seed=0):
    """A torch tensor of any dtype with arbitrary bytes, none of which make a NaN."""
    import torch

    count = math.prod(shape)
    limit = 2 if dtype == torch.bool else 64
    data = np.random.default_rng(seed).integers(limit, size=(count + 1) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).to(device).view(dtype)[:count].view(shape)
