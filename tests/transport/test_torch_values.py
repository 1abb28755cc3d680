"""Torch tensors of every dtype, layout and type, on the host and the GPU."""

import copyreg
import gc
from multiprocessing.reduction import ForkingPickler

import pytest

import cump
from tests.support.compare import assert_same
from tests.support.processes import PATIENCE
from tests.support.tensors import KIB, MIB, patterned
from tests.transport.common import round_trip

torch = pytest.importorskip("torch")

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)

DENSE_LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, 3),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
}

LAYOUTS = DENSE_LAYOUTS | {
    "offset": lambda t: t[1:],
    "strided": lambda t: t[:, ::2, 1:, ::3],
    "diagonal": lambda t: t.diagonal(dim1=2, dim2=3),
    "expanded": lambda t: t[:, :1].expand(7, 2, 3, 4, 5),
    "overlapping": lambda t: t.unfold(3, 3, 1),
    "conjugate": lambda t: t.conj(),
    "strided conjugate": lambda t: t.conj()[..., ::2],
    "lazily negated": lambda t: t.conj().imag,
    "empty": lambda t: t[:, :0],
    "0-d": lambda t: t[1, 2, 3, 4],
    "20 dimensions": lambda t: t.view((1,) * 16 + t.shape),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_arrives_exactly(device):
    for dtype in DTYPES:
        tensor = patterned((4, 6), dtype, device)
        for sent in (tensor, tensor.t(), tensor[1:, ::2]):
            assert_same(round_trip(sent), sent)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_arrives_exactly(device, layout):
    sent = LAYOUTS[layout](patterned((2, 3, 4, 5), torch.complex64, device))
    got = round_trip(sent)
    assert_same(got, sent)
    if layout in DENSE_LAYOUTS:
        assert got.stride() == sent.stride()


def test_only_the_elements_in_view_are_copied(device, usage):
    large = torch.zeros(2 * KIB, 2 * KIB, device=device)
    row, column, expanded = round_trip([large[3], large[:, 5], large[0].expand(MIB, -1)])
    assert usage.used(device) < 100 * KIB
    assert (row.shape, column.shape, expanded.stride()) == ((2 * KIB,), (2 * KIB,), (0, 1))


def test_lazy_signs_are_kept_among_plain_tensors(device):
    plain = torch.full((2000,), 1 + 2j, device=device)
    message = [plain, plain.clone().conj(), plain.clone(), torch._neg_view(plain.clone()), plain.clone()]
    q = cump.Queue()
    for into in (None, [torch.zeros_like(plain) for _ in message], [plain.clone().conj() for _ in message]):
        q.put(message)
        assert [tensor[-1].item() for tensor in q.get(into=into)] == [1 + 2j, 1 - 2j, 1 + 2j, -1 - 2j, 1 + 2j]


def test_a_put_leaves_the_garbage_collector_no_object_for_each_tensor(device):
    def storages():
        return sum(type(item) is torch.UntypedStorage for item in gc.get_objects())

    q, message = cump.Queue(), [torch.ones(2000, device=device) for _ in range(50)]
    q.put(message[0])  # The first on a GPU goes through Python.
    q.get()
    before = storages()
    q.put(message[1:])
    assert storages() <= before and len(q.get()) == 49


def test_a_leaf_keeps_requires_grad_and_can_be_trained(device):
    got = round_trip(torch.ones(3, device=device, requires_grad=True))
    assert got.requires_grad and got.is_leaf
    (got * 2).sum().backward()
    assert got.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_parameter_stays_a_parameter(device, requires_grad):
    sent = torch.nn.Parameter(torch.ones(3, device=device), requires_grad)
    assert_same(round_trip(sent), sent)


def test_a_non_leaf_that_needs_grad_is_refused_and_the_queue_goes_on(device, usage):
    q = cump.Queue(1)
    result = torch.ones(3, device=device, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match="detach"):
        q.put([torch.ones(3, device=device), result])
    usage.wait_until_released()
    q.put_nowait(result.detach())
    assert q.get(timeout=PATIENCE).tolist() == [2, 2, 2]


def test_a_tensor_made_in_inference_mode_travels(device):
    with torch.inference_mode():
        sent = torch.ones(3, device=device)
    assert round_trip(sent).tolist() == [1, 1, 1]


def tied_model(device):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model.to(device).eval()


def test_a_module_arrives_working_with_its_weights_still_tied(device):
    sent = tied_model(device)
    got = round_trip(sent)
    assert got[2].weight is got[0].weight
    assert_same(got.state_dict(), sent.state_dict())
    tokens = torch.arange(9, device=device)
    torch.testing.assert_close(got(tokens), sent(tokens))


def test_a_state_dict_keeps_tied_weights_tied_and_its_metadata(device):
    sent = tied_model(device).state_dict()
    got = round_trip(sent)
    assert_same(got, sent)
    assert got["0.weight"].data_ptr() == got["2.weight"].data_ptr()
    assert got._metadata == sent._metadata


def storages_of(tensors):
    return {tensor.untyped_storage()._cdata for tensor in tensors}


@pytest.mark.parametrize("share", [None, True])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset"])
def test_tensors_over_the_same_bytes_arrive_on_one_storage_and_equal_ones_do_not(device, layout, share):
    tensor = LAYOUTS[layout](patterned((2, 3, 4, 5), torch.float32, device).clone())
    labelled = tensor.as_subclass(Labelled)
    sent = [tensor, tensor.detach(), torch.nn.Parameter(tensor), labelled, tensor.clone()]
    got = round_trip(sent, share=share)
    assert_same(got, sent)
    assert (len(storages_of(got[:4])), len(storages_of(got))) == (1, 2)


def test_a_received_state_dict_is_still_tied_after_it_is_forwarded_saved_and_loaded(device, tmp_path):
    torch.save(round_trip(round_trip(tied_model(device).state_dict())), tmp_path / "saved")
    loaded = torch.load(tmp_path / "saved")
    assert len(storages_of([loaded["0.weight"], loaded["2.weight"]])) == 1


@pytest.mark.parametrize("source", ["a private mapping", "a shared mapping", "a mapped checkpoint"])
def test_a_tensor_that_maps_a_file_arrives_as_a_snapshot(tmp_path, source):
    path, values = tmp_path / "file", torch.arange(64.0)
    if source == "a mapped checkpoint":
        torch.save(values, path)
        mapped = torch.load(str(path), mmap=True)
    else:
        path.write_bytes(values.numpy().tobytes())
        mapped = torch.from_file(str(path), shared=source == "a shared mapping", size=64)
    got = round_trip([mapped, mapped[3::2], torch.nn.Parameter(mapped)])
    mapped.zero_()
    assert_same(got, [values, values[3::2], torch.nn.Parameter(values)])
    assert not cump.is_shared(mapped)


@pytest.mark.parametrize("share", [None, True])
def test_empty_tensors_can_grow_after_their_trip_each_by_itself(device, share):
    sent = [torch.empty(shape, device=device) for shape in [(0,), (0,), (3, 0), (0, 2, 2)]]
    sent.append(torch.nn.Parameter(sent[0].clone(), requires_grad=False))
    sent.append(torch.empty(0, dtype=torch.float8_e5m2, device=device))
    *got, neighbour = round_trip([*sent, torch.ones(4, device=device)], share=share)
    assert_same(got, sent)
    for value, tensor in enumerate(got):
        tensor.resize_(4).view(torch.uint8).fill_(value)
    assert [set(tensor.view(torch.uint8).tolist()) for tensor in got] == [{value} for value in range(6)]
    assert neighbour.tolist() == [1] * 4


def test_different_views_from_one_address_are_not_mistaken_for_each_other(device):
    square = patterned((4, 4), torch.complex64, device)
    sent = [square, square.t(), square[0], square[:2], square.conj(), square.view(torch.int64), square.real]
    assert_same(round_trip(sent), sent)


def test_writing_to_one_tensor_of_a_message_leaves_its_neighbours_alone(device):
    got = round_trip([torch.zeros(size, dtype=torch.uint8, device=device) for size in (3, 1, 257, 5)])
    for value, tensor in enumerate(got):
        tensor.fill_(value)
    assert [set(tensor.tolist()) for tensor in got] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("count", [2, 37, 300, 5000])
def test_many_tensors_of_odd_sizes_and_alignments_arrive_exactly_in_few_blocks(device, count, usage):
    source = patterned((4 * MIB,), torch.uint8, device)
    sizes = [0, 1, 2, 3, 7, 15, 16, 17, 31, 255, 256, 257, 4095, 4097, 65537]
    sent = [source[start * 13 :][: sizes[(start + 1) % len(sizes)]] for start in range(count - 1)]
    sent.append(source[5:-2])
    got = round_trip(sent)
    assert [len(tensor) for tensor in got] == [len(tensor) for tensor in sent]
    assert torch.equal(torch.cat(got), torch.cat(sent))
    tiers = {(len(tensor) > 4096) + (len(tensor) > MIB // 4) for tensor in sent}
    assert usage.blocks(device) == len(tiers)


@pytest.mark.gpu
def test_one_message_mixes_host_and_gpu_tensors():
    sent = [patterned((5, 3), torch.float16, device, seed) for seed, device in enumerate(["cuda", "cpu"] * 2)]
    sent += [sent[1].numpy(), sent[3].pin_memory()]
    assert_same(round_trip(sent), sent)


@pytest.mark.gpu
def test_a_tensor_beyond_four_gibibytes_arrives_whole():
    sent = torch.ones(4096 * MIB + 3, dtype=torch.uint8, device="cuda")
    sent[-3:] = 7
    got, small = round_trip([sent, sent[-5:]])
    assert torch.equal(got, sent)
    assert small.tolist() == [1, 1, 7, 7, 7]
    del sent
    torch.cuda.empty_cache()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_sparse_tensors_keep_their_layout(device, layout):
    dense = torch.eye(4, device=device) * 3
    blocksize = (2, 2) if layout == "bsr" else None
    sent = dense.cpu().to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocksize).to(device)
    got = round_trip(sent)
    assert (got.layout, got.device) == (sent.layout, sent.device)
    assert torch.equal(got.cpu().to_dense(), dense.cpu())


def test_an_uncoalesced_sparse_tensor_keeps_its_meaning(device):
    sent = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), device=device, check_invariants=True)
    assert round_trip(sent).to_dense().tolist() == [0, 5, 0]


@pytest.mark.filterwarnings("ignore:.*quantize", "ignore:TypedStorage")
def test_a_quantized_tensor_keeps_its_scale():
    sent = torch.quantize_per_tensor(torch.tensor([0.5, 1.0]), 0.5, 3, torch.quint8)
    assert round_trip(sent).dequantize().tolist() == [0.5, 1.0]


def test_a_meta_tensor_travels_without_data():
    got = round_trip(torch.empty(MIB, MIB, dtype=torch.bfloat16, device="meta"))
    assert (got.device.type, got.shape, got.dtype) == ("meta", (MIB, MIB), torch.bfloat16)


class Labelled(torch.Tensor):
    pass


class LabelledParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Labelled, LabelledParameter])
def test_a_tensor_keeps_its_class_and_attributes(device, kind):
    sent = torch.arange(3.0, device=device).as_subclass(kind)
    sent.label = "cat"
    got = round_trip(sent)
    assert_same(got, sent)
    assert got.label == "cat"


def test_the_readers_default_device_does_not_change_what_arrives(device):
    sent = [torch.ones(3, device=device), torch.ones(0, device=device)]
    q = cump.Queue()
    q.put(sent)
    with torch.device("meta"):
        got = q.get(timeout=PATIENCE)
    assert_same(got, sent)


def test_a_subclass_goes_by_the_reducer_that_is_registered_for_it(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Labelled, lambda tensor: (list, (tensor.tolist(),)))
    not_a_leaf = torch.arange(3.0, requires_grad=True).as_subclass(Labelled)
    assert_same(round_trip(not_a_leaf), [0.0, 1.0, 2.0])


@pytest.mark.parametrize("whose", ["torch's", "the installed"])
def test_a_subclass_that_is_registered_like_a_plain_tensor_travels_like_one(device, monkeypatch, whose):
    shared = cump.empty(2, torch.float32, device).zero_().as_subclass(Labelled)
    private = torch.zeros(1000, device=device)[:2].as_subclass(Labelled)
    reducers = ForkingPickler._extra_reducers
    reducer = torch.multiprocessing.reductions.reduce_tensor if whose == "torch's" else reducers[torch.Tensor]
    monkeypatch.setitem(reducers, Labelled, reducer)
    reference, snapshot = round_trip([shared, private])
    shared += 1
    private += 1
    assert (type(reference), reference.tolist()) == (Labelled, [1, 1])
    assert (type(snapshot), snapshot.tolist(), snapshot.untyped_storage().nbytes()) == (Labelled, [0, 0], 8)
