"""Each rank starts a helper process that uses its device, then builds a DDP model, which may raise.

The CPU form has two ranks on gloo. The GPU form has a rank on NCCL for each of up to two cards.
"""

import multiprocessing
import os

import pytest

import cump
from tests.support.processes import PATIENCE, is_gone, wait_until

torch = pytest.importorskip("torch")

DDP_ERROR = "doesn't have any parameter that requires a gradient"


def assist(device, rank_pipe, release):
    rank_pipe.send(str(torch.ones(1, device=device).device))
    release.wait(10 * PATIENCE)


def train(rank, ranks, device, store, process_class, is_broken, release, reports):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    helper = process_class(target=assist, args=(device, theirs, release))
    helper.start()
    theirs.close()
    reports.send({"rank": rank, "helper": helper.pid, "helper's device": ours.recv()})

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    model = torch.nn.Linear(1, 1, bias=False, device=device).requires_grad_(not is_broken)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
    reports.send(model.weight.grad.item())

    torch.distributed.destroy_process_group()
    release.set()
    helper.join()


class Job:
    def __init__(self, device, folder):
        self.devices = ["cpu"] * 2
        if device == "cuda":
            self.devices = [f"cuda:{ordinal}" for ordinal in range(min(2, torch.cuda.device_count()))]
        self.release = multiprocessing.get_context("spawn").Event()
        self.reports, self.their_reports = multiprocessing.Pipe(duplex=False)
        self._place = (device, str(folder / "store"))

    def arguments(self, ranks, process_class, *, is_broken):
        return ranks, *self._place, process_class, is_broken, self.release, self.their_reports

    def spawn_with_cump(self, *, is_broken):
        ranks = len(self.devices)
        cump.spawn(
            train, self.arguments(ranks, cump.Process, is_broken=is_broken), ranks, devices=self.devices
        )

    def read(self):
        """The reports on helpers, and the gradients."""
        received = []
        while self.reports.poll():
            received.append(self.reports.recv())
        return [[item for item in received if isinstance(item, kind)] for kind in (dict, float)]


@pytest.fixture
def job(device, tmp_path):
    made = Job(device, tmp_path)
    with made.reports, made.their_reports:
        yield made


def test_with_torch_the_error_waits_for_the_helper(job):
    arguments = job.arguments(1, torch.multiprocessing.get_context("spawn").Process, is_broken=True)
    context = torch.multiprocessing.spawn(train, arguments, join=False)
    (error_file,) = context.error_files
    try:
        wait_until(lambda: os.path.exists(error_file), "the rank's error")
        assert context.join(timeout=1) is False
    finally:
        job.release.set()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=DDP_ERROR):
        context.join()
    os.remove(error_file)


def test_with_cump_the_error_shows_and_the_whole_tree_ends(job):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=DDP_ERROR):
        job.spawn_with_cump(is_broken=True)
    helpers, _ = job.read()
    assert len(helpers) == len(job.devices)
    wait_until(lambda: all(is_gone(report["helper"]) for report in helpers), "the helpers' end", timeout=10)


def test_with_cump_a_correct_model_trains_and_each_helper_is_on_its_ranks_device(job):
    job.spawn_with_cump(is_broken=False)
    helpers, gradients = job.read()
    ranks = len(job.devices)
    assert {report["rank"]: report["helper's device"] for report in helpers} == dict(enumerate(job.devices))
    assert gradients == [(ranks + 1) / 2] * ranks
