"""cump.distributed.Broadcast with GPU arrays, between two nodes of one rank each."""

import os
from datetime import timedelta

import numpy as np
import pytest

import cump
from tests.sim import arrays, control
from tests.sim.machine import PATIENCE, Peer, simulated
from tests.sim.messages import assert_numbered, assert_numbered_on_host, numbered, pattern, take


def join_job(rank):
    """The job says that it uses NCCL, of which this machine has none."""
    import torch.distributed as dist

    import cump.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    machine = os.environ["SIM_MACHINE"]
    cump.connect(f"{machine} {rank}")
    store = dist.FileStore(f"{machine}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=PATIENCE))
    dist.get_backend_config = lambda group=None: "cuda:nccl"
    return cump.distributed.Broadcast()


def send():
    broadcast = join_job(0)
    yield
    side = arrays.Stream()
    arrays.current_stream().hold("collective")
    with side:
        message = [numbered(1), pattern(2), numbered(3, device=1), numbered(4)]
        side.synchronize()
        broadcast.put(message)
    with side.capture():
        yield
    yield
    broadcast.put(numbered(5))
    with pytest.raises(cump.DomainError, match=r"1 message\(s\) did not reach .* cuMemcpyHtoDAsync"):
        yield
        broadcast.close()


def receive():
    broadcast = join_job(1)
    subscription = broadcast.subscribe()
    arrays.current_stream().hold("collective")
    with arrays.Stream().capture():
        yield
        first, on_host, from_the_other_gpu, last = take(subscription)
    for array, number in [(first, 1), (from_the_other_gpu, 3), (last, 4)]:
        assert_numbered(array, number)
    assert_numbered_on_host(np.array(on_host), 2)
    assert control.contexts_ever() == [0]
    with control.failing("cuMemcpyHtoDAsync"):
        yield
        with pytest.raises(cump.ProducerDied, match="rank 1 could not relay"):
            take(subscription)
    yield
    broadcast.close()


@pytest.mark.usefixtures("torch", "no_cuda_in_torch")
@simulated
def test_relays_keep_out_of_the_ranks_gpu_work_and_report_a_failed_upload():
    sender, receiver = Peer(send), Peer(receive)
    for rank in (sender, receiver):
        rank.begin_step()
    for rank in (sender, receiver):
        rank.finish_step()
    sender.step()
    receiver.step()
    control.open_gate("collective")
    sender.step()
    sender.step()
    receiver.step()
    receiver.join()
    sender.join()
