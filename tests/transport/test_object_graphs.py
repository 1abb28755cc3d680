"""Seeded property tests: cump.Queue delivers what pickle would, and the drop-in what torch would."""

import itertools
import pickle

import numpy as np
import pytest

import cump
import cump.multiprocessing
from tests.support.processes import PATIENCE, Children

torch = pytest.importorskip("torch")

from tests.transport import object_graphs  # noqa: E402
from tests.transport.object_graphs import EXACT_TENSORS, Graph, align, observe  # noqa: E402

SEEDS = range(150)


@pytest.fixture(scope="module")
def under_torch():
    """From a process without cump, which changes torch's reducers. The host's results hold for a GPU too."""
    with Children() as children:
        process, pipe = children.converse(object_graphs.observe_torch, SEEDS)
        observed = pipe.recv()
        children.join(process)
    return observed


def send(q, graph):
    q.put(graph.root)
    return q.get(timeout=PATIENCE)


def assert_alike(observed, expected, seed):
    assert list(observed) == list(expected), f"seed {seed}"
    for path, facts in observed.items():
        assert facts == expected[path], f"seed {seed}, at {path}"


def pairs_of(kind, graph, got):
    """What arrived and what was sent, wherever the graph has a `kind`."""
    return [
        (node, sent) for _, node, sent, _ in align(got, graph.root, graph.for_torch) if isinstance(sent, kind)
    ]


def window_of(tensor):
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def kept_apart(graph):
    """Ids of what a reducer copies, and of tensors' attributes, which `device=` leaves on the host."""
    return {
        id(node)
        for path, node, _, _ in align(graph.root, graph.root, for_torch=False)
        if path.endswith("/copied") or "/extra" in path
    }


def test_a_queue_delivers_what_pickle_would(device):
    q = cump.Queue()
    for seed in SEEDS:
        model, graph = Graph(seed, "cpu", for_torch=False), Graph(seed, device, for_torch=False)
        expected = observe(model, pickle.loads(pickle.dumps(model.root, 5)))
        assert_alike(observe(graph, send(q, graph)), expected, seed)


def test_a_snapshot_keeps_the_types_and_ties_that_pickle_loses(device):
    q, ties = cump.Queue(), 0
    for seed in SEEDS:
        graph = Graph(seed, device, for_torch=False)
        got = send(q, graph)
        for node, sent in pairs_of(torch.Tensor | np.ndarray, graph, got):
            assert type(node) is type(sent), f"seed {seed}"
        apart = kept_apart(graph)
        tensors = [pair for pair in pairs_of(torch.Tensor, graph, got) if pair[1].numel()]
        for (one, one_sent), (other, other_sent) in itertools.combinations(tensors, 2):
            are_tied = one.untyped_storage()._cdata == other.untyped_storage()._cdata
            if one_sent.untyped_storage()._cdata != other_sent.untyped_storage()._cdata:
                assert not are_tied, f"seed {seed}"
            elif window_of(one_sent) == window_of(other_sent) and object_graphs.is_dense(one_sent):
                assert are_tied or apart & {id(one_sent), id(other_sent)}, f"seed {seed}"
                ties += are_tied and one is not other
    assert ties > 10


def test_the_drop_in_delivers_what_torch_would(under_torch, device):
    q = cump.multiprocessing.Queue()
    for seed in SEEDS:
        graph = Graph(seed, device, for_torch=True)
        assert_alike(observe(graph, send(q, graph)), under_torch[seed], seed)


def test_the_drop_in_keeps_only_the_plain_attributes_of_a_tensor(device):
    q, notes, extras = cump.multiprocessing.Queue(), 0, 0
    for seed in SEEDS:
        graph = Graph(seed, device, for_torch=True)
        for node, sent in pairs_of(torch.Tensor, graph, send(q, graph)):
            if type(sent) in EXACT_TENSORS:
                plain = dict(vars(sent))
                extra = plain.pop("extra", None)
                assert vars(node) == plain, f"seed {seed}"
                assert not isinstance(extra, list) or not extra[0].is_shared(), f"seed {seed}"
                notes, extras = notes + bool(plain), extras + bool(extra)
    assert notes > 10 and extras > 10
