"""cump.connect and named queues, between processes that have no domain in common at their start."""

import os
import pickle
import queue
import uuid

import pytest

import cump
from tests.support.processes import die, in_fresh_interpreter, is_gone, wait_until
from tests.support.tensors import device_of, filled, value_of

ODD_NAMES = [
    "",
    " ",
    "a/b",
    "../a",
    "a\0b",
    "a\0c",
    "a\n",
    "A",
    "a",
    "é",
    "e\u0301",
    "\udc80",
    "\udc81",
    "😀" * 99,
]
ODD_NAMES += ["x" * 10_000, "x" * 10_000 + "y", "%s%n", "123-4"]


@pytest.fixture
def name():
    return f"test {uuid.uuid4()}"


@pytest.fixture
def stranger(children):
    """Starts `target(pipe, *args)` as if from another terminal."""
    return lambda target, *args: children.converse(target, *args, env={"CUMP_DOMAIN": ""})


def write(pipe, name, device):
    cump.connect(name)
    channel = cump.Queue(name="channel")
    channel.put(filled(7, device))
    pipe.send(cump.stats()["keeper_pid"])
    pipe.recv()


def read(pipe, name):
    cump.connect(name)
    channel = cump.Queue(name="channel")
    pipe.send("opened")
    pipe.recv()
    tensor = channel.get()
    pipe.send((value_of(tensor), device_of(tensor)))


@pytest.mark.parametrize("is_reader_first", [True, False])
def test_strangers_meet_in_either_order_and_leave_nothing(children, stranger, name, device, is_reader_first):
    started = {}
    for role in sorted([(read, name), (write, name, device)], key=len, reverse=not is_reader_first):
        process, pipe = stranger(*role)
        started[role[0]] = process, pipe, pipe.recv()
    (reader, to_reader, _), (writer, to_writer, keeper) = started[read], started[write]
    to_writer.send("exit")
    children.join(writer)
    to_reader.send("read")
    assert to_reader.recv() == (7, device)
    children.join(reader)
    wait_until(lambda: is_gone(keeper), "the keeper's end")


def fork_racers(count, race, after_forking=lambda: None):
    """Run `race(index)` in forked children of a process that has joined no domain, all released at once."""
    gate, opener = os.pipe()
    pids = []
    for index in range(count):
        if not (pid := os.fork()):
            try:
                os.close(opener)
                os.read(gate, 1)
                race(index)
                os._exit(0)
            except BaseException as error:
                os.write(2, f"{error!r}\n".encode())
            os._exit(1)
        pids.append(pid)
    after_forking()
    os.close(opener)
    os.close(gate)
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * count


@in_fresh_interpreter
def test_racers_get_one_domain_and_one_queue_even_while_the_last_keeper_is_ending(name):
    def race(index):
        cump.connect(name)
        arrivals, farewell = cump.Queue(name="arrivals"), cump.Queue(name="farewell")
        arrivals.put(index)
        if index == 0:
            assert sorted(arrivals.get(timeout=20) for _ in range(6)) == list(range(6))
            farewell.put_many(range(6))
        farewell.get(timeout=20)

    for _ in range(15):
        fork_racers(6, race)


@in_fresh_interpreter
def test_one_racer_wins_when_options_conflict(name):
    def race(index):
        cump.connect(name)
        outcomes, farewell = cump.Queue(name="outcomes"), cump.Queue(name="farewell")
        try:
            held = cump.Queue(1 + index, name="contested")
        except ValueError:
            held = None
        outcomes.put(held is not None)
        if index == 0:
            assert sum(outcomes.get(timeout=20) for _ in range(4)) == 1
            farewell.put_many(range(4))
        farewell.get(timeout=20)

    for _ in range(5):
        fork_racers(4, race)


@in_fresh_interpreter
def test_any_text_names_a_domain_of_its_own(name):
    everyone_is_in, still_joining = os.pipe()

    def race(index):
        cump.connect(name + ODD_NAMES[index])
        os.close(still_joining)
        os.read(everyone_is_in, 1)
        assert [process["pid"] for process in cump.stats()["processes"]] == [os.getpid()]

    fork_racers(len(ODD_NAMES), race, after_forking=lambda: os.close(still_joining))


def test_any_text_names_a_queue_of_its_own():
    queues = [cump.Queue(name=name) for name in ODD_NAMES]
    for name, channel in zip(ODD_NAMES, queues, strict=True):
        channel.put(name)
    assert [cump.Queue(name=name).get_nowait() for name in reversed(ODD_NAMES)] == ODD_NAMES[::-1]
    assert {"a/b", "é"} <= {entry["name"] for entry in cump.stats()["queues"]}


@pytest.mark.parametrize("make", [cump.connect, lambda name: cump.Queue(name=name)])
@pytest.mark.parametrize("bad", [b"bytes", 3])
def test_a_name_must_be_text(make, bad):
    with pytest.raises(TypeError, match="a name must be a str"):
        make(bad)


@pytest.mark.parametrize(
    "options",
    [{"maxsize": 3}, {"max_bytes": 9}, {"overflow": "drop_oldest"}, {"device": "cpu"}, {"share": True}],
)
def test_conflicting_options_raise_and_spare_the_queue(name, options):
    channel = cump.Queue(name=name)
    channel.put(1)
    ((option, value),) = options.items()
    with pytest.raises(ValueError, match=rf"{name}.* conflicts with .*{option}={value!r}"):
        cump.Queue(name=name, **options)
    assert cump.Queue(name=name).get_nowait() == 1


def test_a_queue_and_a_broadcast_cannot_share_a_name(name):
    channel = cump.Queue(2, share=False, name=name)
    with pytest.raises(ValueError, match=r"taken by Queue.* conflicts with Broadcast"):
        cump.Broadcast(name=name)
    channel.close()


def test_messages_wait_under_a_name_and_it_is_free_once_they_and_its_handles_have_gone(name):
    channel = cump.Queue(name=name)
    channel.put(filled(1, "cpu"))
    channel.shutdown()
    channel.close()
    assert list(map(value_of, cump.Queue(name=name))) == [1]
    again = cump.Queue(5, name=name)
    again.put(2)
    assert again.get_nowait() == 2


def subscribe(pipe, name):
    cump.connect(name)
    subscription = cump.Broadcast(name="weights").subscribe()
    pipe.send("subscribed")
    values = [value_of(subscription.get())]
    with pytest.raises(cump.ProducerDied):
        subscription.get()
    pipe.send(values)
    pipe.send(values + list(map(value_of, subscription)))


def publish(pipe, name, value, is_killed):
    cump.connect(name)
    broadcast = cump.Broadcast(name="weights")
    broadcast.put(filled(value, "cpu"))
    die() if is_killed else broadcast.shutdown()


def test_a_server_hears_that_its_trainer_was_killed_and_goes_on_with_the_next(children, stranger, name):
    server, pipe = stranger(subscribe, name)
    pipe.recv()
    children.join(stranger(publish, name, 1, True)[0], exitcode=-9)
    assert pipe.recv() == [1]
    children.join(stranger(publish, name, 2, False)[0])
    assert pipe.recv() == [1, 2]
    children.join(server)


def greet():
    cump.Queue(name="greetings").put("from a child")


@in_fresh_interpreter
def test_connecting_again_is_harmless_and_children_follow(name):
    cump.connect(name)
    greetings = cump.Queue(name="greetings")
    cump.connect(name)
    with pytest.raises(cump.DomainError, match="already joined another domain"):
        cump.connect(name + " else")
    child = cump.Process(target=greet)
    child.start()
    child.join()
    assert greetings.get_nowait() == "from a child"


def test_connecting_after_making_a_queue_raises_and_loses_nothing(name):
    channel = cump.Queue()
    channel.put(1)
    with pytest.raises(cump.DomainError, match=r"Call cump\.connect before"):
        cump.connect(name)
    assert channel.get_nowait() == 1


def open_in_another_domain(pipe, name, pickled):
    cump.connect(name)
    with pytest.raises(queue.Empty):
        cump.Queue(name=name).get_nowait()
    with pytest.raises(cump.DomainError, match="belongs to another domain"):
        pickle.loads(pickled)


def test_another_domain_sees_neither_the_name_nor_the_handle(children, stranger, name):
    channel = cump.Queue(name=name)
    channel.put(1)
    pickled = pickle.dumps(channel)
    children.join(stranger(open_in_another_domain, name, pickled)[0])
    assert pickle.loads(pickled).get_nowait() == 1
