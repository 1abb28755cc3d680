"""A GPU learner sends its state_dict to actors that compute on the CPU."""

import pytest

import cump
from tests.support.gpu import card_used_bytes, devices_with_context
from tests.support.processes import PATIENCE
from tests.support.tensors import MIB

torch = pytest.importorskip("torch")

VERSIONS = 3


def act(pipe, weights):
    """Loads each version into a model on the CPU, and reports what it saw."""
    model = torch.nn.Linear(4, 1)
    outputs, devices = [], set()
    for _ in range(VERSIONS):
        state = weights.get(timeout=PATIENCE)
        devices |= {tensor.device.type for tensor in state.values()}
        model.load_state_dict(state)
        outputs.append(model(torch.ones(4)).item())
    pipe.send({"outputs": outputs, "devices": devices, "contexts": devices_with_context()})
    pipe.recv()


def learn(weights, device):
    model = torch.nn.Linear(4, 1, device=device)
    for version in range(VERSIONS):
        for parameter in model.parameters():
            parameter.data.fill_(version)
        weights.put(model.state_dict())


def learn_and_stay(pipe, weights):
    learn(weights, "cuda")
    pipe.recv()


@pytest.mark.gpu
def test_with_torch_an_actor_opens_a_cuda_context(children):
    weights = torch.multiprocessing.get_context("spawn").Queue()
    children.converse(learn_and_stay, weights)
    _, pipe = children.converse(act, weights)
    assert pipe.recv()["contexts"] == [0]


def run_actors_with_cump(children, count, device):
    weights = cump.Broadcast(device="cpu")
    pipes = [children.converse(act, weights.subscribe())[1] for _ in range(count)]
    learn(weights, device)
    expected = {"outputs": [0, 5, 10], "devices": {"cpu"}, "contexts": []}
    assert [pipe.recv() for pipe in pipes] == [expected] * count


def test_with_cump_actors_get_each_version_as_cpu_tensors_and_open_no_context(children, device):
    run_actors_with_cump(children, 2, device)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_with_cump_the_driver_shows_no_memory_for_ten_actors(children):
    run_actors_with_cump(children, 0, "cuda")  # The learner's own context and kernels.
    before = card_used_bytes()
    run_actors_with_cump(children, 10, "cuda")
    assert card_used_bytes() - before < 100 * MIB
