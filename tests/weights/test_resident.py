"""Resident models: loaded once, the same everywhere, and beyond any other process's reach."""

import copy
import gc
import os
import subprocess
import sys
import threading

import psutil
import pytest

import cump
import cump.multiprocessing
from tests.support.gpu import card_used_bytes
from tests.support.processes import PATIENCE, fresh_environment, run_script, wait_until
from tests.support.usage import Usage

torch = pytest.importorskip("torch")

from tests.weights.common import assert_values, awkward, in_thread, numbered, shrunk, way_to_start  # noqa: E402

NAME = "model"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _evicted(_nothing_leaks):
    yield
    cump.evict(NAME)


def never():
    raise AssertionError("the model was loaded again")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = (
            torch.nn.Linear(64, 64),
            torch.nn.BatchNorm1d(64),
            torch.nn.Linear(64, 64),
        )
        self.last.weight = self.first.weight
        self.register_buffer("scale", torch.rand(64), persistent=False)
        self.table = torch.rand(7)
        self.itself = [self]

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu()) * self.scale


def batch(device):
    return torch.linspace(-1, 1, 8 * 64, device=device).view(8, 64)


def test_nested_tensors_keep_their_values_strides_and_ties(device):
    def load():
        tensors = awkward(1, device)
        return {"all": tensors, "more": [tensors["large"], tensors["large"][3:], "text"]}

    cump.resident(NAME, load)
    got, expected = cump.resident(NAME, never), awkward(1, device)
    assert_values(got["all"], expected)
    for name, tensor in got["all"].items():
        assert (type(tensor), tensor.stride()) == (type(expected[name]), expected[name].stride())
        assert tensor.device.type == device
    assert got["more"][0] is got["all"]["large"]
    assert (got["more"][1].data_ptr(), got["more"][2]) == (got["all"]["large"][3:].data_ptr(), "text")


def test_a_module_moves_as_by_to_and_its_buffers_are_each_callers_own(device):
    model, other = cump.resident(NAME, Net, device=device), cump.resident(NAME, never, device=device)
    plain = Net().to(device)
    assert model.last.weight is model.first.weight
    assert (model.first.weight.data_ptr() == other.first.weight.data_ptr()) == (device == "cuda")
    assert (model.itself[0], model.table.device.type) == (model, "cpu")
    assert torch.equal(model.table, plain.table)
    for net in (model, plain):
        net(batch(device)).sum().backward()
    torch.testing.assert_close(model.first.weight.grad, plain.first.weight.grad)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert_values(other.state_dict(), Net().state_dict())
    with torch.no_grad():
        copy.deepcopy(model).first.weight.zero_()
    assert torch.equal(model.first.weight, plain.first.weight)


def write_to_it(pipe, device):
    state = cump.resident(NAME, lambda: numbered(1, device))
    assert_values(state, numbered(1))
    try:
        state["w2"].zero_()
        pipe.send("wrote" if not state["w2"].any() else "had no effect")
    except RuntimeError as error:
        pipe.send(str(error))
    os._exit(0)


@pytest.mark.parametrize("writer", ["loader", "another"])
def test_a_write_changes_nothing_for_another_process(device, children, writer):
    state = cump.resident(NAME, lambda: numbered(1, device)) if writer == "another" else None
    child, pipe = children.converse(write_to_it, device, method=way_to_start(device))
    assert ("wrote" if device == "cpu" else "illegal memory access") in pipe.recv()
    children.join(child)
    assert_values(state or cump.resident(NAME, never), numbered(1))


def test_a_process_that_has_let_go_of_its_writes_finds_the_original():
    cump.resident(NAME, lambda: numbered(1))["w0"].zero_()
    gc.collect()
    assert_values(cump.resident(NAME, never), numbered(1))


def check_what_comes(pipe, queue):
    pipe.send([part.tolist() for part in queue.get(timeout=PATIENCE)])


@pytest.mark.parametrize("how", ["snapshot", "share=True", "drop-in", "share_", "share_memory_", "array"])
def test_a_tensor_that_was_written_to_travels_with_those_writes(children, how):
    queue = (
        cump.multiprocessing.Queue()
        if how == "drop-in"
        else cump.Queue(share=how in ("share=True", "array") or None)
    )
    child, pipe = children.converse(check_what_comes, queue, method="fork")
    tensor = cump.resident(NAME, lambda: torch.ones(4)).add_(1)
    assert not cump.is_shared(tensor)
    if how.startswith("share_"):
        assert cump.is_shared(cump.share_(tensor) if how == "share_" else tensor.share_memory_())
    queue.put([tensor.numpy() if how == "array" else tensor])
    assert pipe.recv() == [[2.0] * 4]
    children.join(child)


@pytest.mark.gpu
def test_a_stream_refuses_to_write_to_a_resident_model():
    own = numbered(0, "cuda", 40) | {"w7": cump.resident(NAME, lambda: torch.ones(3), device="cuda")}
    with cump.WeightStream().subscribe() as receiver, pytest.raises(ValueError, match="'w7' is resident"):
        receiver.load(own, 0)


@pytest.mark.gpu
def test_it_can_be_sent_and_streamed_from_a_gpu():
    state, queue = cump.resident(NAME, lambda: numbered(1), device="cuda"), cump.Queue()
    queue.put(state)
    assert_values({name: tensor.add_(1_000_000) for name, tensor in queue.get().items()}, numbered(2))
    stream, own = cump.WeightStream(), numbered(0, "cuda")
    with stream.subscribe() as receiver, in_thread(stream.send, state, PATIENCE):
        receiver.load(own, PATIENCE)
    assert_values(own, numbered(1))


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph():
    model, x = cump.resident(NAME, lambda: Net().eval(), device="cuda"), batch("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.mul_(2)
        graph.replay()
        torch.testing.assert_close(y, Net().eval().cuda()(x))


def run_compiled(device):
    model, plain = cump.resident(NAME, lambda: Net().eval(), device=device), Net().eval().to(device)
    options = {"backend": "aot_eager"} if device == "cpu" else {"mode": "reduce-overhead"}
    compiled = torch.compile(model, fullgraph=True, **options)
    with torch.no_grad():
        for step in range(4):
            x = batch(device) + step
            torch.testing.assert_close(compiled(x), plain(x), atol=1e-3, rtol=1e-3)


def test_it_runs_under_torch_compile(device, children):
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # Given a GPU, the compiler reads its generator, which a fork can't.
    children.run(run_compiled, device, method="spawn", env=env)


def load_and_measure(pipe, source, device):
    """Reports the most memory seen during the load, as a share of the model."""
    count, nbytes = (24, 128 * MIB) if device == "cuda" else (24, 4 * MIB)

    def used():
        if device == "cuda":
            free, total = torch.cuda.mem_get_info()
            return total - free
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared + usage.reserved("cpu")

    def watch():
        while not done.wait(0.001):
            seen.append(used())

    from cump._weights import sealing

    if device == "cpu":
        sealing._LEAST_BLOCK = MIB
    torch.ones(1, device=device)
    usage, done, watcher = Usage(), threading.Event(), threading.Thread(target=watch)
    seen = [used()]
    watcher.start()
    model = cump.resident(
        NAME,
        lambda: [torch.full((nbytes // 4,), float(n), device=source) for n in range(count)],
        device=device,
    )
    done.set()
    watcher.join()
    seen.append(used())
    assert [tuple(map(float, tensor.aminmax())) for tensor in model] == [(n, n) for n in range(count)]
    pipe.send((max(seen) - seen[0]) / (count * nbytes))


def test_loading_on_the_host_takes_little_more_than_one_model(children):
    child, pipe = children.converse(load_and_measure, "cpu", "cpu", env={"MALLOC_MMAP_THRESHOLD_": str(MIB)})
    assert 0.95 < pipe.recv() < 1.3
    children.join(child)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_gpu_holds_little_more_than_one_model_and_no_context_once_its_loader_has_gone(children):
    before = card_used_bytes()
    child, pipe = children.converse(load_and_measure, "cuda", "cuda")
    assert 0.95 < pipe.recv() < 1.2
    children.join(child)
    model = 24 * 128 * MIB
    wait_until(lambda: abs(card_used_bytes() - before - model) < 100 * MIB, "only the model to be left", 10)
    assert cump.stats()["resident"][0]["bytes"] >= model
    assert cump.evict(NAME)
    wait_until(lambda: card_used_bytes() - before < 100 * MIB, "the model to go", 10)


def test_stats_lists_it_and_an_evicted_model_stays_valid(device):
    usage, state = Usage(), cump.resident(NAME, lambda: numbered(1), device=device)
    (listed,) = cump.stats()["resident"]
    assert listed["name"] == NAME
    assert listed["bytes"] >= sum(tensor.nbytes for tensor in state.values())
    assert (cump.evict(NAME), cump.evict(NAME), cump.stats()["resident"]) == (True, False, [])
    cump.empty_cache()
    assert_values(cump.resident(NAME, lambda: numbered(2), device=device), numbered(2))
    assert_values(state, numbered(1))
    del state
    cump.evict(NAME)
    usage.wait_until_released()


def test_another_key_raises_and_names_both():
    cump.resident(NAME, lambda: numbered(1), key=("a.pt", torch.float16))
    with pytest.raises(ValueError, match=r"'a\.pt'.*not 'b\.pt'"):
        cump.resident(NAME, never, key="b.pt")
    assert_values(cump.resident(NAME, never, key=("a.pt", torch.float16)), numbered(1))


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module_answers_as_a_plain_one(device, name):
    def load():
        return seeded(lambda: getattr(torch.nn.utils.parametrizations, name)(torch.nn.Linear(64, 64)))

    model = cump.resident(NAME, load, device=device)
    assert torch.nn.utils.parametrize.is_parametrized(model, "weight")
    torch.testing.assert_close(model(batch(device)), load().to(device)(batch(device)))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_sparse_buffer_moves_with_its_module(device, layout):
    def load():
        model = torch.nn.Linear(2, 2)
        model.register_buffer("edges", torch.eye(5).to_sparse(layout=layout))
        return model

    edges = cump.resident(NAME, load, device=device).edges
    assert (edges.layout, edges.device.type) == (layout, device)
    assert torch.equal(edges.to_dense().cpu(), torch.eye(5))


@pytest.mark.filterwarnings("error:.*contiguous chunk")
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@torch.no_grad()
def test_an_rnn_is_as_flat_as_a_plain_one(device, kind):
    def count_storages(model):
        return len({weight.untyped_storage().data_ptr() for weight in model.parameters()})

    model = cump.resident(NAME, lambda: seeded(lambda: kind(64, 16, 2)), device=device)
    plain = seeded(lambda: kind(64, 16, 2)).to(device)
    torch.testing.assert_close(model(batch(device)), plain(batch(device)))
    assert count_storages(model) == count_storages(plain)


@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
@torch.no_grad()
def test_an_embedding_that_writes_to_its_weights_has_its_own(device, kind):
    def load():
        return seeded(lambda: kind(20, 64, max_norm=1.0))

    ids = torch.arange(5, device=device)[None]
    torch.testing.assert_close(cump.resident(NAME, load, device=device)(ids), load().to(device)(ids))
    assert_values(cump.resident(NAME, never).state_dict(), load().state_dict())


@torch.no_grad()
def test_private_tensors_may_be_written_and_keep_their_ties(device):
    model = cump.resident(NAME, Net, device=device, private=["last.*"])
    other = cump.resident(NAME, never)
    model.last.weight.zero_()
    assert not model.first.weight.any()
    assert_values(other.state_dict(), Net().state_dict())
    assert (model.norm.weight.data_ptr() == other.norm.weight.data_ptr()) == (device == "cuda")
    with pytest.raises(ValueError, match=r"'head\.\*', which matches none of .*first\.weight"):
        cump.resident(NAME, never, private=["head.*"])
    with pytest.raises(TypeError, match="private must be patterns"):
        cump.resident(NAME, never, private=[3])


def test_a_class_whose_code_has_changed_is_refused_until_it_is_evicted(monkeypatch):
    cump.resident(NAME, Net)
    monkeypatch.setattr(Net, "forward", lambda self, x: x)
    with pytest.raises(ValueError, match=r"the code of Net is not what it was.*evict"):
        cump.resident(NAME, never)
    cump.evict(NAME)
    assert cump.resident(NAME, Net)(3) == 3


def test_a_lazy_layer_stays_lazy():
    model = cump.resident(NAME, lambda: torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LazyLinear(4)))
    assert model(torch.ones(2)).shape == (4,)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_another_device_raises(first, second):
    cump.resident(NAME, lambda: numbered(1), device=first)
    with pytest.raises(ValueError, match="one name for each device"):
        cump.resident(NAME, never, device=second)


@pytest.mark.parametrize(
    ("load", "error", "complaint"),
    [
        (torch.nn.ReLU(), TypeError, "must be a function"),
        (lambda: None, TypeError, "NoneType has none"),
        (
            lambda: [torch.ones(1), threading.Lock()],
            TypeError,
            "(?s)can't be pickled.*Return the plain module",
        ),
        (lambda: [torch.ones(1), torch.ones(1, device="meta")], TypeError, "meta"),
        (lambda: [torch.ones(1), shrunk(torch.ones(9))], ValueError, "storage was freed"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: cump.resident(NAME, never), RuntimeError, "wait for itself"),
    ],
)
def test_a_load_that_fails_leaves_the_name_free_even_while_its_traceback_is_kept(load, error, complaint):
    with pytest.raises(error, match=complaint) as kept:
        cump.resident(NAME, load)
    with in_thread(cump.resident, NAME, lambda: numbered(1)) as loaded:
        assert_values(loaded.result(PATIENCE), numbered(1))
    del kept


def test_of_many_threads_one_loads():
    loads, barrier = [], threading.Barrier(4)

    def get():
        barrier.wait(PATIENCE)
        assert_values(cump.resident(NAME, lambda: loads.append(1) or numbered(1)), numbered(1))

    with in_thread(get), in_thread(get), in_thread(get):
        get()
    assert loads == [1]


def load_when_told(pipe, version):
    def load():
        pipe.send("loading")
        pipe.recv()
        return numbered(version)

    pipe.send(int(cump.resident(NAME, load)["w0"][0]) // 1_000_000)


def test_one_waiter_takes_over_from_a_killed_loader_and_a_killed_waiter_matters_to_nobody(children):
    loader, pipe = children.converse(load_when_told, 1, method="fork")
    assert pipe.recv() == "loading"
    waiters = [children.converse(load_when_told, version, method="fork") for version in (2, 3, 4)]
    children.kill(waiters.pop()[0])
    children.kill(loader)
    pipes = [pipe for _, pipe in waiters]
    (heir,) = cump.wait(pipes, PATIENCE)
    assert heir.recv() == "loading"
    heir.send("go on")
    assert [pipe.recv() for pipe in pipes] == [2 + pipes.index(heir)] * 2


def test_a_child_that_the_loader_forks_does_not_keep_its_claim(children):
    def load():
        children.start(threading.Event().wait, method="fork")
        raise OSError("no such checkpoint")

    with pytest.raises(OSError, match="checkpoint"):
        cump.resident(NAME, load)
    assert_values(cump.resident(NAME, lambda: numbered(1)), numbered(1))


class Server:
    def __init__(self):
        self.state = cump.resident(NAME, lambda: {"pid": torch.tensor(os.getpid())})

    def loader(self):
        return int(self.state["pid"])


def ask_server():
    return Server().loader()


def test_an_actors_replicas_and_a_pools_workers_share_one_load():
    with cump.Actor(Server, replicas=2) as actor:
        (loader,) = {future.result(PATIENCE) for future in actor.each.loader()}
    with cump.Pool(1) as pool:
        assert pool.submit(ask_server).result(PATIENCE) == loader


PROGRAM = """
    import sys, torch, cump

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def load():
        print("loaded")
        model = Scaled(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, 3)
        return model

    cump.connect(sys.argv[1])
    model = cump.resident("scaled", load)
    print(isinstance(model, Scaled), model(torch.ones(2)).item())
"""


def test_hold_keeps_a_model_between_two_runs_of_a_script():
    name = f"held-{os.getpid()}"
    command = [sys.executable, "-m", "cump", "hold", name]
    with subprocess.Popen(command, env=fresh_environment(), stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert name in holder.stdout.readline()
            assert run_script(PROGRAM, name).stdout == "loaded\nTrue 12.0\n"
            assert run_script(PROGRAM, name).stdout == "True 12.0\n"
            assert not any("libtorch" in region.path for region in psutil.Process(holder.pid).memory_maps())
        finally:
            holder.kill()
