"""torch's DataLoader on cump's contexts. Each program has its own interpreter, for the loader's handlers."""

import collections
import gc
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import cump
import cump.multiprocessing as mp
from tests.support.compare import assert_same
from tests.support.processes import in_fresh_interpreter, run_function
from tests.support.usage import Usage

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

BATCH, BATCHES, WORKERS = 4, 24, 2
SHAPE = (3, 64, 64)

Pair = collections.namedtuple("Pair", "left right")


class Images(torch.utils.data.Dataset):
    def __init__(self, device="cpu"):
        self.device = device

    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        return torch.full(SHAPE, float(index), device=self.device), index


def loader_of(dataset, method, **options):
    return DataLoader(
        dataset, BATCH, num_workers=WORKERS, multiprocessing_context=mp.get_context(method), **options
    )


def check(batches, device="cpu"):
    """Return how many batches there were. All are read after the last has come."""
    batches = list(batches)
    for number, (images, labels) in enumerate(batches):
        assert labels.tolist() == list(range(number * BATCH, (number + 1) * BATCH))
        assert images.device.type == device
        assert torch.equal(images.cpu(), labels.float().view(-1, 1, 1, 1).expand(-1, *SHAPE))
    return len(batches)


def three_epochs(device, uses_collate):
    usage = Usage()
    options = {"collate_fn": mp.collate} if uses_collate else {}
    loader = loader_of(Images(device), "spawn", persistent_workers=True, **options)
    for count in (BATCHES, 3, BATCHES):
        assert check(itertools.islice(loader, count), device) == count
        if count == BATCHES:
            usage.wait_until_released()
    next(iter(loader))  # The program ends with batches on their way.


@pytest.mark.parametrize(
    ("device", "uses_collate"),
    [("cpu", True), *(pytest.param("cuda", uses, marks=pytest.mark.gpu) for uses in (True, False))],
)
def test_persistent_workers_survive_an_early_break_keep_no_memory_and_exit_quietly(device, uses_collate):
    assert (
        run_function(
            three_epochs, device, uses_collate, env={"PYTHONWARNINGS": "ignore:This DataLoader"}
        ).stderr
        == ""
    )


@pytest.mark.gpu
@in_fresh_interpreter
def test_cuda_batches_outlive_their_workers():
    assert check(loader_of(Images("cuda"), "spawn", collate_fn=mp.collate), "cuda") == BATCHES


@pytest.mark.gpu
@in_fresh_interpreter
def test_batches_arrive_pinned():
    loader = loader_of(Images(), "spawn", collate_fn=mp.collate, pin_memory=True, persistent_workers=True)
    for count in (3, BATCHES):
        batches = list(itertools.islice(loader, count))
        assert check(batches) == count
        assert all(images.is_pinned() for images, _ in batches)


@in_fresh_interpreter
def test_torchs_own_collate_works_through_an_early_break():
    loader = loader_of(Images(), "fork")
    assert check(itertools.islice(loader, 3)) == 3
    assert check(loader) == BATCHES


class Fatal(Images):
    def __getitem__(self, index):
        if index == 5 * BATCH:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@in_fresh_interpreter
def test_a_killed_worker_is_reported_and_its_memory_returns():
    usage = Usage()
    with pytest.raises(
        RuntimeError, match=r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
    ):
        check(loader_of(Fatal(), "spawn", collate_fn=mp.collate))
    gc.collect()
    usage.wait_until_released()


class Tagged(torch.Tensor):
    pass


class Records(Images):
    def __getitem__(self, index):
        return {
            "tensors": Pair(torch.full((2, 3 << 10), index).t(), torch.tensor(index, dtype=torch.bfloat16)),
            "empty": torch.ones(0, 2),
            "subclass": torch.ones(2).as_subclass(Tagged),
            "arrays": [np.full(2, index, np.uint8), np.float32(index)],
            "plain": (index, index / 2, str(index), True),
        }


def collate_and_look(batch):
    collated = mp.collate(batch)
    return collated, cump.is_shared(collated["tensors"].left), torchs_files()


def torchs_files():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/torch" in line]


@in_fresh_interpreter
def test_collate_gives_torchs_batches_and_errors_and_nothing_passes_through_dev_shm():
    loader = loader_of(Records(), "fork", collate_fn=collate_and_look)
    for (batch, was_shared, files), expected in zip(loader, DataLoader(Records(), BATCH), strict=True):
        assert_same(batch, expected)
        assert was_shared
        assert files == torchs_files() == []

    for samples, message in [
        ([torch.ones(1), torch.ones(2)] * 2, "stack expects each tensor to be equal size"),
        ([torch.ones(1).to_sparse()] * 4, "sparse tensors are not currently supported"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            list(loader_of(samples, "fork", collate_fn=mp.collate))


def test_outside_a_worker_collate_shares_nothing():
    batch = mp.collate([torch.ones(2)] * 3)
    assert batch.shape == (3, 2)
    assert not cump.is_shared(batch)
