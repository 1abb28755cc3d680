"""What a WeightStream carries, and between which devices."""

import time

import pytest

import cump
from tests.support.gpu import devices_with_context, stall_stream
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.usage import Usage

torch = pytest.importorskip("torch")

from tests.weights.common import (  # noqa: E402
    BUCKET,
    assert_values,
    awkward,
    in_thread,
    numbered,
    sending,
    transfer,
    way_to_start,
)

ON_GPU = [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
routes = pytest.mark.parametrize(
    ("source", "target"), [("cpu", "cpu"), *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in ON_GPU)]
)
either_form = pytest.mark.parametrize(
    "form", [dict, lambda state: iter(state.items())], ids=["dict", "pairs"]
)


@routes
@either_form
@pytest.mark.parametrize("bucket", [256, BUCKET, 1 << 20])
def test_any_dtype_and_stride_arrives_in_the_targets_own_memory(source, target, form, bucket):
    stream, own = cump.WeightStream(bucket), awkward(0, target)
    places = [(tensor.data_ptr(), tensor.stride()) for tensor in own.values()]
    with stream.subscribe() as receiver:
        for seed in (1, 2):
            with sending(stream, form(sent := awkward(seed, source))):
                receiver.load(own, PATIENCE)
            assert_values(own, sent)
    assert [(tensor.data_ptr(), tensor.stride()) for tensor in own.values()] == places


@routes
def test_a_target_may_differ_in_order_dtype_and_strides(source, target):
    stream, sent = cump.WeightStream(BUCKET), {"a": torch.rand(50, 70), "b": torch.rand(3000)}
    own = {
        "b": torch.zeros(3000, dtype=torch.float16, device=target),
        "a": torch.zeros(70, 50, device=target).T,
    }
    with stream.subscribe() as receiver, sending(stream, {name: t.to(source) for name, t in sent.items()}):
        receiver.load(own, PATIENCE)
    assert_values(own, {"b": sent["b"].half(), "a": sent["a"]})


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", [None, "cpu", "cuda"])
def test_both_sides_may_be_partly_on_the_gpu(buckets):
    stream = cump.WeightStream(BUCKET, device=buckets)
    sent = {name: t.cuda() if n % 2 else t for n, (name, t) in enumerate(numbered(1).items())}
    own = {name: t.cuda() if n > 2 else t for n, (name, t) in enumerate(numbered(0).items())}
    with stream.subscribe() as receiver, sending(stream, sent):
        receiver.load(own, PATIENCE)
    assert_values(own, sent)


@either_form
def test_tensors_yields_the_callers_own_in_order(device, form):
    stream, sent = cump.WeightStream(BUCKET), awkward(1, device)
    with stream.subscribe() as receiver:
        with sending(stream, form(sent)):
            got = dict(receiver.tensors(PATIENCE))
        with sending(stream, form(awkward(2, device))):
            assert len(list(receiver.tensors(PATIENCE))) == len(sent)
    assert_values(got, sent)
    assert {tensor.device.type for tensor in got.values()} == {device}


def test_a_generator_may_use_one_buffer_for_every_tensor(device):
    def pairs():
        buffer = torch.empty(1800, dtype=torch.int64, device=device)
        for name, tensor in numbered(1, device).items():
            yield name, buffer[: len(tensor)].copy_(tensor)

    stream, own = cump.WeightStream(BUCKET), numbered(0, device)
    with stream.subscribe() as receiver, sending(stream, pairs()):
        receiver.load(own, PATIENCE)
    assert_values(own, numbered(1))


def test_it_takes_two_buckets_whatever_the_model_the_receivers_and_the_versions(device):
    bucket, seen = 1 << 20, []

    def pairs(version):
        for number in range(4):
            yield number, torch.full((3 * bucket // 4,), version + number, dtype=torch.int32, device=device)
            seen.append(usage.used(device))

    def follow(receiver):
        own = {number: torch.zeros(3 * bucket // 4, dtype=torch.int32, device=device) for number in range(4)}
        with receiver:
            for version in range(4):
                receiver.load(own, PATIENCE)
                assert all(bool((tensor == version + number).all()) for number, tensor in own.items())

    usage, stream = Usage(), cump.WeightStream(bucket)
    with in_thread(follow, stream.subscribe()), in_thread(follow, stream.subscribe()):
        for version in range(4):
            stream.send(pairs(version), PATIENCE)
    assert 2 * bucket <= max(seen) < 2.1 * bucket
    usage.wait_until_released()


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 30), torch.nn.Linear(30, 50))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("form", [lambda model: model, torch.nn.Module.named_parameters])
def test_tied_weights_stay_tied_however_they_are_named(form):
    stream, sent, own = cump.WeightStream(BUCKET), tied_model(1), tied_model(2)
    with stream.subscribe() as receiver:
        with sending(stream, form(sent)):
            receiver.load(own, PATIENCE)
        assert own[1].weight is own[0].weight
        assert_values(own.state_dict(), sent.state_dict())
        with sending(stream, sent := tied_model(3)):
            receiver.load(dict(own.named_parameters()), PATIENCE)
        assert_values(own.state_dict(), sent.state_dict())


@either_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [10, 5000])
def test_a_tied_target_gets_the_last_of_its_names(device, form, dtype, size):
    sent = {
        "first": torch.ones(size, dtype=dtype, device=device),
        "last": torch.full((size,), 2.0, device=device),
    }
    stream, tied = cump.WeightStream(BUCKET), torch.zeros(size, device=device)
    with stream.subscribe() as receiver, sending(stream, form(sent)):
        receiver.load({"first": tied, "last": tied}, PATIENCE)
    assert torch.equal(tied, sent["last"])


def test_a_backward_pass_that_needs_the_old_weights_raises():
    stream, own = cump.WeightStream(BUCKET), tied_model(1)
    loss = own(torch.tensor([1])).sum()
    with stream.subscribe() as receiver, sending(stream, tied_model(2)):
        receiver.load(own, PATIENCE)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_made_in_inference_mode_is_a_target_outside_it():
    with torch.inference_mode():
        own = awkward(0, "cpu")
    stream = cump.WeightStream(BUCKET)
    with stream.subscribe() as receiver, sending(stream, sent := awkward(1, "cpu")):
        receiver.load(own, PATIENCE)
    assert_values(own, sent)


def serve(pipe, receiver, device):
    own = numbered(0, device)
    for version in (1, 2):
        receiver.load(own, PATIENCE)
        assert_values(own, numbered(version))
    assert_values(dict(receiver.tensors(PATIENCE)), numbered(3))
    pipe.send(devices_with_context())


def test_other_processes_follow_and_one_on_the_host_opens_no_context(device, children):
    stream, method = cump.WeightStream(BUCKET), way_to_start(device)
    served = [children.converse(serve, stream.subscribe(), own, method=method) for own in (device, "cpu")]
    for version in (1, 2, 3):
        stream.send(numbered(version, device), PATIENCE)
    contexts = [pipe.recv() for _, pipe in served]
    assert device == "cpu" or contexts == [[0], []]
    children.join(*(process for process, _ in served))


@pytest.mark.gpu
@in_fresh_interpreter
def test_weights_on_the_host_open_no_context_at_either_end():
    torch.cuda.init()  # As importing a library can.
    own = cump.resident("model", lambda: torch.nn.Linear(99, 99), device="cpu")
    cump.evict("model")
    assert_values(transfer(own, torch.nn.Linear(99, 99), 1 << 12).state_dict(), own.state_dict())
    stream = cump.WeightStream(BUCKET)
    with stream.subscribe() as receiver, sending(stream, own.state_dict().items()):
        assert_values(dict(receiver.tensors(PATIENCE)), own.state_dict())
    assert devices_with_context() == []


def large(version):
    """Large and small tensors take different ways through the GPU."""
    sizes = [5_000_000, *[3000] * 600, 20_000_000]
    return {
        n: torch.arange(size, device="cuda", dtype=torch.int32) + n + version for n, size in enumerate(sizes)
    }


def serve_slowly(receiver):
    own = large(0)
    torch.cuda.synchronize()
    for version in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_stream(0.2 * (version == 2))
            receiver.load(own, PATIENCE)
        assert all(map(torch.equal, own.values(), large(version).values()))
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_each_side_waits_for_the_others_stream(children):
    stream, state = cump.WeightStream(32 << 20), large(0)
    torch.cuda.synchronize()
    server = children.start(serve_slowly, stream.subscribe())
    for version in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_stream(0.2 * (version == 3))
            torch._foreach_add_(list(state.values()), 1)
            stream.send(state, PATIENCE)
    children.join(server)


@pytest.mark.gpu
def test_a_generator_may_change_streams():
    sent, own = numbered(1, "cuda"), numbered(0, "cuda")
    torch.cuda.synchronize()

    def pairs():
        for number, pair in enumerate(sent.items()):
            with torch.cuda.stream(torch.cuda.Stream()):
                stall_stream(0.4 * (number == 1))
                yield pair

    stream = cump.WeightStream(1 << 20)
    with stream.subscribe() as receiver, sending(stream, pairs()):
        receiver.load(own, PATIENCE)
        assert_values(own, sent)


def test_a_receiver_gets_the_versions_from_its_subscription_on():
    stream, own = cump.WeightStream(BUCKET, name="policy"), numbered(0)
    stream.send(numbered(1), PATIENCE)
    with cump.WeightStream(name="policy").subscribe() as receiver:
        with pytest.raises(TimeoutError, match="no version"):
            receiver.load(own, 0)
        with sending(stream, numbered(2)):
            receiver.load(own, PATIENCE)
    stream.send(numbered(3), PATIENCE)
    assert_values(own, numbered(2))


def test_a_receiver_that_joins_part_way_gets_the_next_version_whole():
    stream, own, receivers = cump.WeightStream(BUCKET), numbered(0), []

    def pairs():
        for number, pair in enumerate(numbered(1).items()):
            if number == 3:
                receivers.append(stream.subscribe())
            yield pair

    stream.send(pairs(), PATIENCE)
    with receivers.pop() as receiver, sending(stream, numbered(2)):
        receiver.load(own, PATIENCE)
    assert_values(own, numbered(2))


def test_two_senders_never_mix_their_versions():
    stream, own, seen = cump.WeightStream(BUCKET), numbered(0), []

    def send(versions):
        for version in versions:
            stream.send(numbered(version), PATIENCE)

    with stream.subscribe() as receiver, in_thread(send, range(10)), in_thread(send, range(10, 20)):
        for _ in range(20):
            receiver.load(own, PATIENCE)
            seen.append(int(own["w0"][0]) // 1_000_000)
            assert_values(own, numbered(seen[-1]))
    assert sorted(seen) == list(range(20))


@either_form
def test_a_version_may_have_no_tensors(form):
    stream = cump.WeightStream()
    with stream.subscribe() as receiver, sending(stream, form({})):
        assert list(receiver.tensors(PATIENCE)) == []


def test_closing_a_receiver_ends_another_threads_wait():
    receiver = cump.WeightStream().subscribe()

    def wait(action):
        with pytest.raises((ValueError, cump.ShutDown)):
            action()

    with in_thread(wait, lambda: list(receiver.tensors(PATIENCE))):
        time.sleep(0.05)  # It may or may not be waiting yet, and either must do.
        receiver.close()
