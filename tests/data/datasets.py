"""Datasets for the loader's tests."""

import collections
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from tests.support.processes import sleep_forever

Pair = collections.namedtuple("Pair", "left right")

LARGE = 1 << 15  # Floats. Even a batch of one is collated into a block.


def draws():
    """From each generator that a worker seeds, and what it knows of itself."""
    info = data.get_worker_info()
    who = (info.id, info.num_workers, info.seed, type(info.dataset).__name__) if info else (-1, 0, 0, "")
    return {"random": random.random(), "numpy": np.random.rand(2), "torch": torch.rand(2), "who": who}


class Numbers(data.Dataset):
    def __init__(self, length=24, width=LARGE):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.width,), float(index)), index


def indices_of(batches):
    """Of batches of Numbers, once every value has been checked."""
    found = []
    for values, indices in batches:
        assert (values.numpy() == indices.numpy()[:, None]).all()
        found += indices.tolist()
    return found


class Drawn(Numbers):
    mark = "none"

    def __init__(self, length=23):
        super().__init__(length)

    def __getitem__(self, index):
        return Pair(*super().__getitem__(index)), draws(), self.mark


class DrawnTogether(Drawn):
    def __getitems__(self, indices):
        return [(self[index], len(indices)) for index in indices]


class Stream(data.IterableDataset):
    """The workers' parts differ in length, and the second worker's is empty."""

    mark = "none"

    def __iter__(self):
        info = data.get_worker_info()
        for number in range((11, 0, 4)[info.id if info else 0]):
            yield torch.full((LARGE,), float(number)), draws(), self.mark


def mark_worker(index):
    data.get_worker_info().dataset.mark = f"worker {index} drew {random.random()}"


class Troubled(Numbers):
    """Sample `index` does `what`. With a folder to count in, it does that only the first `times` times."""

    def __init__(self, what, index=9, folder=None, times=1):
        super().__init__()
        self.what, self.index, self.folder, self.times = what, index, folder, times

    def __getitem__(self, index):
        if index == self.index and self.is_due():
            self.what()
        return super().__getitem__(index)

    def is_due(self):
        if not self.folder:
            return True
        count = len(os.listdir(self.folder))
        Path(self.folder, str(count)).touch()
        return count < self.times


class TroubledStream(data.IterableDataset):
    def __init__(self, what):
        self.samples = Troubled(what)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def hang_deafly():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleep_forever()
