"""cump.ray on a real Ray instance with two nodes, on loopback.

One driver process keeps the instance and its actors, and runs the body of each test.
"""

import contextlib
import functools
import importlib.util
import os
import traceback
from types import SimpleNamespace

import psutil
import pytest

import cump
from benchmarks.local_ray import local_ray
from tests.support.compare import assert_same
from tests.support.processes import PATIENCE, Children, fresh_environment, run_python, wait_until
from tests.support.tensors import MIB, patterned, value_of

STORE_BYTES = 80 * MIB  # About the least that Ray accepts.

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@contextlib.contextmanager
def second_node(address):
    """As ray.cluster_utils adds one. A head node of that module's making would report to Ray's servers."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports = {
        "min_worker_port": 0,
        "max_worker_port": 0,
        "node_manager_port": 0,
        "dashboard_agent_listen_port": 0,
    }
    means = {"num_cpus": 0, "num_gpus": 0, "resources": {"far": 1}, "object_store_memory": STORE_BYTES}
    node = Node(RayParams(gcs_address=address, include_log_monitor=False, **ports, **means), head=False)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=False)


def start_actors(ray):
    import cump.ray

    cump.ray.register()
    cump.ray.register()

    @ray.remote(num_cpus=0, enable_tensor_transport=True)
    class Actor:
        def __init__(self):
            self.kept = {}

        @ray.method(tensor_transport="cump")
        def make(self, function, *args):
            return function(self.kept, *args)

        def call(self, function, *args):
            return function(self.kept, *args)

    places = {"source": "near", "reader": "near", "far": "far"}
    return {name: Actor.options(resources={place: 0.1}).remote() for name, place in places.items()}


def drive(pipe):
    # As on a cluster that was started first: its workers inherit no domain from the driver.
    del os.environ["CUMP_DOMAIN"]
    with (
        local_ray(num_cpus=0, resources={"near": 1}, object_store_memory=STORE_BYTES) as context,
        second_node(context.address_info["gcs_address"]),
    ):
        import ray

        get = functools.partial(ray.get, timeout=PATIENCE)
        cluster = SimpleNamespace(ray=ray, get=get, **start_actors(ray))
        while name := pipe.recv():
            try:
                pipe.send(globals()[name].body(cluster))
            except BaseException:
                pipe.send(traceback.format_exc())


@pytest.fixture(scope="module")
def driver(torch):
    with Children() as children:
        process, pipe = children.converse(drive, env=fresh_environment({"CUMP_DOMAIN": ""}))
        yield pipe
        started = psutil.Process(process.pid).children(recursive=True)
        pipe.send(None)
        process.join(PATIENCE / 2)
        for leftover in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                leftover.kill()


def in_driver(body):
    def test(driver):
        driver.send(body.__name__)
        if failure := driver.recv():
            pytest.fail(failure, pytrace=False)

    test.body = body
    return test


def assorted(kept):
    import torch

    matrix = patterned((33, 17), torch.float32, "cpu")
    return {
        "step": 3,
        "views": [matrix, matrix.T, matrix[::2], matrix[0, 0], matrix[:0]],
        "half": patterned((MIB,), torch.bfloat16, "cpu"),
    }


def check_assorted(kept, value):
    assert_same(value, assorted(kept))
    assert held_bytes(kept) >= 2 * MIB  # It came through cump's memory.


def held_bytes(kept):
    return sum(
        sum(entry["held_bytes"].values())
        for entry in cump.stats()["processes"]
        if entry["pid"] == os.getpid()
    )


def fill(kept, value):
    import torch

    return kept.setdefault("weights", torch.empty(MIB)).fill_(value)


def read(kept, tensor):
    return value_of(tensor)


@in_driver
def test_registering_in_an_actor_that_has_the_transport_does_nothing(cluster):
    """It comes first, while the actor has yet to join the driver's domain."""

    def register_and_fill(kept):
        import cump.ray

        cump.ray.register()
        return fill({}, 3)

    assert value_of(cluster.get(cluster.source.make.remote(register_and_fill))) == 3


@in_driver
def test_tensors_reach_another_actor_and_the_driver_any_number_of_times(cluster):
    made = cluster.source.make.remote(assorted)
    for _ in range(2):
        cluster.get(cluster.reader.call.remote(check_assorted, made))
        check_assorted(None, cluster.get(made))


@in_driver
def test_a_result_is_a_snapshot(cluster):
    results = [cluster.source.make.remote(fill, number) for number in range(5)]
    cluster.get(cluster.source.call.remote(lambda kept: kept.pop("weights").fill_(-1).sum().item()))
    assert cluster.get([cluster.reader.call.remote(read, result) for result in results]) == list(range(5))


@in_driver
def test_a_result_is_a_snapshot_for_its_own_actor_too(cluster):
    def has_let_go(kept):
        import ray

        ray.experimental.wait_tensor_freed(kept.pop("weights"), PATIENCE)

    made = cluster.source.make.remote(fill, 1)
    cluster.get(cluster.source.call.remote(lambda kept: value_of(fill(kept, 2))))
    assert cluster.get(cluster.source.call.remote(read, made)) == 1
    del made
    cluster.get(cluster.source.call.remote(has_let_go))


@in_driver
def test_a_result_with_no_tensor_or_with_a_graph_arrives(cluster):
    assert cluster.get(cluster.source.make.remote(lambda kept: "plain")) == "plain"
    doubled = cluster.source.make.remote(lambda kept: 2 * fill({}, 4).requires_grad_())
    assert value_of(cluster.get(doubled)) == 8


@in_driver
def test_put_and_target_buffers_work(cluster):
    def store(kept):
        import ray

        return [ray.put(fill({}, 5), _tensor_transport="cump")]

    (stored,) = cluster.get(cluster.source.call.remote(store))
    assert value_of(cluster.get(stored)) == 5
    made, buffer = cluster.source.make.remote(fill, 6), fill({}, 0)
    cluster.ray.experimental.set_target_for_ref(made, [buffer])
    assert cluster.get(made) is buffer
    assert value_of(buffer) == 6


@in_driver
def test_memory_stays_while_a_reader_has_it_and_then_returns(cluster):
    def shelves():
        return sum(queue["kind"] == "broadcast" for queue in cump.stats()["queues"])

    made = cluster.source.make.remote(fill, 7)
    cluster.get(cluster.reader.call.remote(lambda kept, tensor: kept.update(tensor=tensor), made))
    del made
    wait_until(lambda: shelves() == 0, "Ray to free the object")
    assert cluster.get(cluster.reader.call.remote(read, cluster.source.make.remote(fill, 8))) == 8
    assert cluster.get(cluster.reader.call.remote(lambda kept: value_of(kept.pop("tensor")))) == 7
    wait_until(lambda: cump.stats()["blocks"] == 0, "every block's release")


@in_driver
def test_queues_subscriptions_and_events_work_as_arguments_and_results(cluster):
    channel, broadcast, done = cump.Queue(), cump.Broadcast(), cump.Event()

    def forward(kept, subscription, channel, done):
        channel.put(subscription.get() + 1)
        done.set()

    forwarded = cluster.reader.call.remote(forward, broadcast.subscribe(), channel, done)
    cluster.get(cluster.source.call.remote(lambda kept, broadcast: broadcast.put(fill({}, 1)), broadcast))
    cluster.get(forwarded)
    assert done.is_set()
    assert value_of(channel.get_nowait()) == 2
    theirs = cluster.get(cluster.source.call.remote(lambda kept: kept.setdefault("queue", cump.Queue())))
    theirs.put(3)
    assert cluster.get(cluster.source.call.remote(lambda kept: kept.pop("queue").get())) == 3


@in_driver
def test_on_another_node_the_error_says_what_to_use_and_the_actors_live_on(cluster):
    made = cluster.source.make.remote(fill, 1)
    with pytest.raises(Exception, match=r"only within one node.* tensor_transport='nixl'"):
        cluster.get(cluster.far.call.remote(read, made))
    with pytest.raises(Exception, match=r"only within one node.* ray\.util\.queue\.Queue"):
        cluster.get(cluster.far.call.remote(lambda kept, channel: channel.put(1), cump.Queue()))
    assert cluster.get(cluster.far.call.remote(lambda kept: "alive")) == "alive"
    assert cluster.get(cluster.reader.call.remote(read, made)) == 1


@in_driver
def test_a_killed_actors_tensors_stay_with_their_readers_and_later_readers_get_an_error(cluster):
    """It comes last among those that use the actors, since it kills one."""
    made = cluster.source.make.remote(fill, 9)
    received = cluster.get(made)
    cluster.ray.kill(cluster.source)
    wait_until(
        lambda: all(queue["kind"] != "broadcast" for queue in cump.stats()["queues"]), "the actor's end"
    )
    assert value_of(received) == 9
    with pytest.raises(Exception, match="the actor that made these tensors has ended"):
        cluster.get(cluster.reader.call.remote(read, made))


def test_without_ray_the_import_names_the_extra():
    result = run_python("-c", "import sys; sys.modules['ray'] = None; import cump.ray", check=False)
    assert "pip install 'cump[ray]'" in result.stderr
