"""A rank that dies, freezes, fails or leaves early gives the other ranks an error, never a hang."""

import multiprocessing
import os
import queue
import signal
import sys
from unittest import mock

import pytest

import cump
from cump.distributed import Broadcast
from cump.distributed._node import Node
from tests.cluster.jobs import WITHOUT_GPU
from tests.cluster.test_distributed import subscribed
from tests.support.processes import PATIENCE, die, is_gone, wait_until
from tests.support.tensors import MIB, filled, value_of

ROLES = {"src": 0, "beside src": 1, "relay": 2, "beside a relay": 3}


def expect_failure(rank, broadcast, subscription, complaint):
    with pytest.raises(cump.ProducerDied, match=complaint):
        subscription.get()
    assert list(subscription) == []
    if rank == 0:
        with pytest.raises(cump.DomainError, match=complaint):
            broadcast.put(1)
    broadcast.close()


def await_exit(rank):
    pid = int(rank.hear("pid"))
    wait_until(lambda: is_gone(pid), "the rank's exit")


def exchange_one(rank, size, device="cpu"):
    broadcast, subscription = subscribed()
    if rank == 0:
        broadcast.put(filled(1, device))
    received = subscription.get()
    rank.gather("received", range(size))
    return broadcast, subscription, received


def lose_a_rank(rank, victim, device):
    broadcast, subscription, received = exchange_one(rank, 5, device)
    if rank == victim:
        die()
    expect_failure(
        rank, broadcast, subscription, "has died|was killed" if victim % 2 == 0 else f"rank {victim} "
    )
    assert value_of(received) == 1


@pytest.mark.parametrize("role", ROLES)
def test_a_killed_rank_gives_every_other_an_error(job, role):
    job(lose_a_rank, ROLES[role], "cpu", nodes="aabbc", killed=ROLES[role])


@pytest.mark.gpu
def test_cuda_tensors_outlive_the_killed_rank_that_relayed_them(job):
    job(lose_a_rank, 2, "cuda", nodes="aabbc", killed=2)


def subscribe_and_outlive_the_rank(broadcast, subscribed, outcome):
    subscription = broadcast.subscribe()
    subscribed.set()
    with pytest.raises(cump.ProducerDied):
        subscription.get(timeout=PATIENCE / 2)
    outcome.touch()


def die_beside_a_worker(rank, outcome):
    broadcast, subscription = subscribed()
    if rank == 0:
        return expect_failure(rank, broadcast, subscription, "has died")
    arguments = (broadcast, ready := cump.Event(), outcome)
    multiprocessing.get_context("fork").Process(target=subscribe_and_outlive_the_rank, args=arguments).start()
    ready.wait()
    die()


def test_a_worker_that_subscribed_for_itself_hears_that_its_nodes_only_rank_died(job, tmp_path):
    job(die_beside_a_worker, tmp_path / "heard", nodes="ab", killed=1)
    assert (tmp_path / "heard").exists()


def freeze_a_rank(rank, victim):
    broadcast, subscription, _ = exchange_one(rank, 4)
    if rank == victim:
        rank.tell("pid", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
    expect_failure(rank, broadcast, subscription, "stuck")
    others = [other for other in range(4) if other != victim]
    rank.gather("told", others)
    if rank == others[0]:
        os.kill(int(rank.hear("pid")), signal.SIGKILL)


@pytest.mark.parametrize("role", ["relay", "beside src"])
def test_a_frozen_rank_gives_every_other_an_error(job, role):
    job(freeze_a_rank, ROLES[role], timeout=3, killed=ROLES[role])


def die_during_transfers(rank):
    broadcast, subscription = subscribed()
    if rank == 0:
        subscription.close()
        with pytest.raises(cump.DomainError, match="has died"):
            broadcast.put_many(filled(number, "cpu", 8 * MIB) for number in range(10_000))
        with pytest.raises(cump.DomainError, match=r"\d message\(s\) did not reach every node"):
            broadcast.close()
        return
    with pytest.raises(cump.ProducerDied):
        for number, message in enumerate(subscription):
            assert value_of(message) == number
            if rank == 1 and number == 3:
                die()


def test_a_death_in_mid_transfer_tears_no_message_and_src_hears_of_the_loss(job):
    job(die_during_transfers, nodes="abc", killed=1)


def fail_to_deliver_the_last_message(rank):
    def put(*args, **options):
        rank.hear("shut down")
        raise cump.OutOfMemoryError("no room")

    broadcast, subscription = subscribed()
    if rank == 0:
        rank.hear("broken")
        broadcast.put(1)
        broadcast.shutdown()
        rank.tell("shut down")
        with pytest.raises(cump.DomainError, match=r"1 message\(s\) did not reach every node: .*no room"):
            broadcast.close()
    else:
        broadcast._node.channel.put = put
        rank.tell("broken")
        expect_failure(rank, broadcast, subscription, "no room")


def test_src_hears_of_a_message_that_crossed_but_reached_no_subscription(job):
    job(fail_to_deliver_the_last_message, nodes="ab")


def interrupt_a_close(rank):
    broadcast, subscription = subscribed()
    if rank == 0:
        return expect_failure(rank, broadcast, subscription, "rank 1 exited")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        broadcast.close()


def test_a_relay_whose_close_is_interrupted_still_leaves_in_good_order(job):
    job(interrupt_a_close, nodes="ab")


def raise_in_a_rank(rank, victim):
    broadcast, subscription, _ = exchange_one(rank, 4)
    if rank != victim:
        return expect_failure(rank, broadcast, subscription, f"rank {victim} failed with KeyError: 'loss'")
    with pytest.raises(KeyError), broadcast:
        raise KeyError("loss")


@pytest.mark.parametrize("role", ["src", "beside a relay"])
def test_an_exception_in_the_with_block_reaches_the_other_ranks(job, role):
    job(raise_in_a_rank, ROLES[role])


def put_and_exit(rank, closes):
    broadcast, subscription = subscribed(maxsize=1)
    if rank == 0:
        subscription.close()
        broadcast.put_many(range(4))
        if closes:
            broadcast.close()
        rank.tell("pid", os.getpid())
        sys.exit()
    await_exit(rank)
    assert [subscription.get() for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(cump.ShutDown if closes else cump.ProducerDied, match=r"shut down|rank 0 exited"):
        subscription.get()


@pytest.mark.parametrize("closes", [True, False])
def test_messages_outlive_a_src_that_exits_while_the_readers_are_full(job, closes):
    job(put_and_exit, closes, nodes="ab")


def leave_early(rank, leaver):
    broadcast, subscription, _ = exchange_one(rank, 4)
    if rank == leaver:
        rank.tell("pid", os.getpid())
        return
    await_exit(rank)
    if leaver == ROLES["relay"]:
        return expect_failure(rank, broadcast, subscription, "rank 2 exited .* call close")
    if rank == 0:
        with pytest.raises(queue.Empty) as nothing:  # Long enough for the ranks to check on each other.
            subscription.get(timeout=0.5)
        assert nothing.type is queue.Empty
        broadcast.put("more")
    broadcast.close()
    assert list(subscription) == ["more"]


@pytest.mark.parametrize("role", ["relay", "beside a relay"])
def test_a_rank_may_exit_early_unless_it_relays(job, role):
    job(leave_early, ROLES[role])


@pytest.mark.parametrize("cause", ["the cause", None])
def test_a_rank_that_fails_on_seeing_the_end_does_not_take_the_blame(monkeypatch, cause):
    node = Node({"overflow": "block"}, None)

    def react_before_the_end_is_complete():
        monkeypatch.undo()
        node.fail("a consequence")

    monkeypatch.setattr(node.ended, "set", react_before_the_end_is_complete)
    node.fail(cause) if cause else node.end()
    assert (node.failure.read(), node.ended.is_set()) == (cause, True)


def fail_before_the_watcher_looks(rank):
    from cump.distributed._member import Member

    with mock.patch.object(Member, "_watch"):
        broadcast, subscription, _ = exchange_one(rank, 2)
    if rank == 0:
        rank.tell("pid", os.getpid())
        die()
    await_exit(rank)
    failure = broadcast._node.failure
    with pytest.raises(cump.ProducerDied), broadcast:
        subscription.get()
    assert failure.read().startswith("rank 0 (pid")


def test_a_rank_that_fails_on_seeing_a_death_names_the_dead_rank(job):
    job(fail_before_the_watcher_looks, nodes="aa", killed=0)


def stay_away(rank):
    if rank == 0:
        with pytest.raises(cump.DomainError, match="not every rank made the broadcast"):
            Broadcast()
    rank.gather("done", range(2))


def test_a_rank_that_never_makes_the_broadcast_is_reported(job):
    job(stay_away, nodes="ab", timeout=1.5)


def send_cuda_tensors(rank):
    broadcast, subscription = subscribed()
    if rank == 0:
        broadcast.put(filled(1, "cuda"))
        assert value_of(subscription.get()) == 1
    with pytest.raises(cump.ProducerDied, match=r"rank 1 could not relay .* device='cpu'"):
        subscription.get()


@pytest.mark.gpu
def test_a_node_with_no_gpu_says_to_send_to_the_host(job):
    job(send_cuda_tensors, nodes="a" + WITHOUT_GPU)
