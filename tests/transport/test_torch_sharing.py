"""cump's shared tensors among torch's own tools, and Hogwild."""

import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import MIB, finish_work, value_of
from tests.transport.common import blocked, in_thread, round_trip

torch = pytest.importorskip("torch")


def shared_ones(device):
    return cump.empty(8, torch.float32, device).fill_(1)


def test_torchs_pickler_keeps_a_shared_tensor_on_its_block(device):
    tensor = shared_ones(device)
    alias = round_trip(tensor)
    pickled = ForkingPickler.loads(ForkingPickler.dumps(tensor[2:]))
    tensor += 1
    assert (value_of(alias), value_of(pickled)) == (2, 2)


def test_share_memory_does_not_move_a_shared_tensor_off_its_block(device):
    tensor = shared_ones(device)
    model = cump.share_(torch.nn.Linear(2, 2, device=device))
    alias, weight = round_trip([tensor, model.weight])
    tensor.share_memory_().add_(1)
    model.share_memory().weight.data.fill_(3)
    assert (value_of(alias), value_of(weight.data)) == (2, 3)


@in_fresh_interpreter
def test_sharing_survives_torch_registering_its_reducers_again():
    tensor = shared_ones("cpu")
    sent = [tensor[:2], torch.nn.Parameter(tensor[2:]), tensor.untyped_storage()]
    alias = round_trip(tensor)
    for _ in range(2):
        torch.multiprocessing.reductions.init_reductions()
        view, parameter, storage = ForkingPickler.loads(ForkingPickler.dumps(sent))
        expected = value_of(tensor.add_(1))
        others = [alias, view, parameter.data, torch.empty(0).set_(storage)]
        assert [value_of(other) for other in others] == [expected] * 4


RIVALS = {
    "a put of a view": lambda tensor: round_trip(tensor[1:], share=True),
    "a put of the storage": lambda tensor: torch.empty(0).set_(
        round_trip(tensor.untyped_storage(), share=True)
    ),
    "share_": lambda tensor: round_trip(cump.share_(tensor)),
    "share_memory_": lambda tensor: round_trip(tensor.share_memory_()),
}


def check_that_racers_all_get_references(rival):
    gate = threading.Barrier(3)

    def race(share, tensor):
        gate.wait()
        return share(tensor)

    for _ in range(20):
        tensor = torch.ones(MIB)
        sharers = [rival, rival, lambda tensor: round_trip(tensor, share=True)]
        racers = [in_thread(race, share, tensor) for share in sharers]
        references = [racer.result(PATIENCE) for racer in racers]
        tensor += 1
        assert [value_of(reference) for reference in references] == [2] * 3


@pytest.mark.parametrize("rival", RIVALS)
def test_threads_that_share_one_tensor_at_once_all_get_references_to_it(rival):
    check_that_racers_all_get_references(RIVALS[rival])


@in_fresh_interpreter  # The standard library keeps a socket for good once it has pickled a descriptor.
def test_a_put_may_race_with_torchs_pickler_to_share_a_tensor():
    check_that_racers_all_get_references(lambda tensor: ForkingPickler.loads(ForkingPickler.dumps(tensor)))


@in_fresh_interpreter
def test_a_pickler_from_before_the_first_put_keeps_a_tensor_on_its_block():
    pickler = ForkingPickler(file := io.BytesIO())
    tensor = torch.ones(4)
    alias = round_trip(tensor, share=True)
    pickler.dump(tensor)
    tensor += 1
    assert [value_of(alias), value_of(pickle.loads(file.getvalue()))] == [2, 2]


@pytest.mark.parametrize("by_pickler", [True, False])
@in_fresh_interpreter
def test_the_first_put_waits_for_a_move_that_torch_has_begun(by_pickler):
    has_begun, may_move = threading.Event(), threading.Event()
    move = torch.UntypedStorage._share_fd_cpu_

    def move_late(storage):
        has_begun.set()
        may_move.wait(PATIENCE)
        return move(storage)

    torch.UntypedStorage._share_fd_cpu_ = move_late
    tensor = torch.ones(4)
    rival = in_thread(ForkingPickler.dumps if by_pickler else torch.Tensor.share_memory_, tensor)
    has_begun.wait(PATIENCE)
    round_trip(torch.ones(1))
    put = blocked(lambda: round_trip(tensor, share=True))
    may_move.set()
    rival.result(PATIENCE)
    alias = put.result(PATIENCE)
    tensor += 1
    assert value_of(alias) == 2


def add_one_to_all(*tensors):
    for tensor in tensors:
        tensor.data += 1


def add_one_from_a_rank(rank, tensor):
    add_one_to_all(tensor)


def test_a_workers_argument_is_shared_with_that_worker_and_is_still_a_snapshot_in_a_message():
    tensors = [torch.nn.Parameter(torch.zeros(4)), torch.zeros(2, 4)[1], torch.zeros(4)]
    worker = cump.Process(target=add_one_to_all, args=tensors[:1], daemon=True)
    worker.start()
    with cump.Pool(1, add_one_to_all, tensors[1:2]) as pool:
        cump.spawn(add_one_from_a_rank, tensors[2:])
        worker.join(PATIENCE)
        pool.apply(add_one_to_all, tensors)
    add_one_to_all(*round_trip(tensors))
    assert [(value_of(tensor.data), cump.is_shared(tensor)) for tensor in tensors] == [(1, False)] * 3


def test_plain_pickle_and_torch_save_store_the_values(device, tmp_path):
    tensors = [shared_ones(device), round_trip(torch.ones(8, device=device))]
    torch.save(tensors, tmp_path / "saved")
    data = pickle.dumps(tensors)
    for tensor in tensors:
        tensor += 1
    assert [value_of(tensor) for tensor in torch.load(tmp_path / "saved") + pickle.loads(data)] == [1] * 4


def add_through_torchs_queue(argument, q):
    shared, received = q.get()
    argument += received
    shared += received
    finish_work(shared.device.type)


def test_shared_and_received_tensors_pass_through_torchs_processes_and_queues(children, device):
    q = torch.multiprocessing.get_context("spawn").SimpleQueue()
    argument, shared = shared_ones(device), shared_ones(device)
    received = round_trip(torch.full((8,), 5.0, device=device))
    finish_work(device)
    q.put((shared, received))
    children.run(add_through_torchs_queue, argument, q)
    q.close()
    assert (value_of(argument), value_of(shared)) == (6, 6)


TRUE_WEIGHTS = [[1.0, -2.0, 3.0, 0.5]]


def train(model, seed):
    device = model.weight.device
    torch.manual_seed(seed)
    truth = torch.tensor(TRUE_WEIGHTS, device=device)
    for _ in range(200):
        inputs = torch.randn(32, 4, device=device)
        model.zero_grad()
        (model(inputs) - inputs @ truth.T).square().mean().backward()
        model.weight.data.sub_(model.weight.grad, alpha=0.05)
    model.steps[seed] = 200
    finish_work(device.type)


@pytest.mark.parametrize("sharing", ["share_ and standard processes", "arguments of cump.Process"])
def test_hogwild_workers_train_one_model(device, sharing):
    model = torch.nn.Linear(4, 1, bias=False)
    model.register_buffer("steps", torch.zeros(2))
    model.to(device)
    process_type = cump.Process
    if sharing.startswith("share_"):
        cump.share_(model)
        process_type = torch.multiprocessing.get_context("spawn").Process
    workers = [process_type(target=train, args=(model, seed), daemon=True) for seed in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(PATIENCE)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert model.steps.tolist() == [200, 200]
    torch.testing.assert_close(model.weight.data.cpu(), torch.tensor(TRUE_WEIGHTS), atol=0.01, rtol=0)
