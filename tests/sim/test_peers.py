"""Other GPUs and network cards reach cump's memory as they reach a framework's own."""

import pytest

import cump
from tests.sim import arrays, control
from tests.sim.machine import Peer, simulated
from tests.sim.messages import assert_numbered, numbered, put_numbered, take, take_numbered

PEERS = "peers"


def copy_to_the_other_gpu(array, number):
    other = 1 - array.device.id
    arrays.enable_peer_access(other, array.device.id)
    copy = array.to(other)
    copy.read()
    assert_numbered(copy, number)


@pytest.mark.parametrize("device", [0, 1])
@simulated(SIM_PLATFORM=PEERS)
def test_a_peer_reads_the_senders_own_mapping(device):
    q = cump.Queue()
    put_numbered(q, 1, device=device)
    copy_to_the_other_gpu(take(q), 1)


@pytest.mark.parametrize("visible", ["0,1", "1,0"])
@simulated(SIM_PLATFORM=PEERS)
def test_a_peer_reads_a_readers_mapping_that_was_made_before_it_had_a_context(visible):
    def read(q):
        array = take(q)
        assert control.contexts_ever() == [0]
        copy_to_the_other_gpu(array, 1)

    q = cump.Queue()
    put_numbered(q, 1)
    Peer(read, q, env={"CUDA_VISIBLE_DEVICES": visible}).join()
    assert control.contexts_ever() == [0]


@simulated(SIM_PLATFORM=PEERS)
def test_a_peer_reads_a_lent_array():
    q = cump.Queue()
    q.put(numbered(1), share=True)
    Peer(lambda q: copy_to_the_other_gpu(take(q), 1), q).join()


@simulated(SIM_PLATFORM="peers-refused")
def test_a_peer_that_refuses_access_does_no_harm():
    q = cump.Queue()
    put_numbered(q, 1, 2)
    take_numbered(q, 1)
    Peer(take_numbered, q, 2).join()
    assert control.calls()["cuMemSetAccess"] > control.calls()["cuMemMap"], "no peer was asked"


@pytest.mark.parametrize("platform", ["rdma", ""], ids=["supported", "unsupported"])
@simulated
def test_memory_is_fit_for_rdma_where_the_gpu_supports_that(platform):
    def read(q):
        array = take(q)
        assert_numbered(array, 1)
        return control.library().sim_is_rdma_capable(array.data.ptr)

    q = cump.Queue()
    env = {"SIM_PLATFORM": platform}
    Peer(put_numbered, q, 1, env=env).join()
    assert Peer(read, q, env=env).join() == bool(platform)


def copies():
    return {name for name in control.calls() if name.startswith(("cuMemcpy", "cuLaunch"))}


@pytest.mark.parametrize(
    ("platform", "written_by", "read_by"),
    [
        (PEERS, "cuLaunchKernel", set()),
        ("peers-refused", "cuMemcpyDtoHAsync", {"cuMemcpyHtoDAsync"}),
        ("", "cuMemcpyDtoHAsync", {"cuMemcpyHtoDAsync"}),
    ],
)
@simulated
def test_a_sender_writes_straight_to_a_peer_and_otherwise_to_locked_host_memory(
    platform, written_by, read_by
):
    def send(q):
        message = [numbered(number) for number in range(4)]
        arrays.current_stream().synchronize()
        q.put(message)
        q.join_thread()
        assert control.contexts_ever() == [0]
        return copies()

    def read(q):
        for number, array in enumerate(take(q)):
            assert_numbered(array, number)
            assert array.gpu == 1
        assert control.contexts_ever() == [1]
        return copies()

    q, env = cump.Queue(device="cuda:1"), {"SIM_PLATFORM": platform}
    assert Peer(send, q, env=env).join() == {written_by}
    assert Peer(read, q, env=env).join() == read_by


@simulated(SIM_PLATFORM=PEERS)
def test_a_reader_copies_from_a_peer_with_no_context_there():
    q = cump.Queue()
    Peer(put_numbered, q, 1).join()
    array = take(q, device="cuda:1")
    assert_numbered(array, 1)
    assert (array.gpu, control.contexts_ever(), copies()) == (1, [1], {"cuMemcpyDtoDAsync"})


@pytest.mark.parametrize("platform", ["peers-refused", ""])
@simulated
def test_a_reader_that_is_no_peer_makes_one_context_for_a_run_of_messages(platform):
    def read(q):
        for number in range(5):
            array = take(q, device="cuda:1")
            assert_numbered(array, number)
            assert array.gpu == 1
        assert (control.library().sim_contexts_created(0), copies()) == (1, {"cuMemcpyPeerAsync"})
        cump.empty_cache()
        assert control.contexts() == [1]

    q = cump.Queue()
    put_numbered(q, *range(5))
    Peer(read, q, env={"SIM_PLATFORM": platform}).join()
